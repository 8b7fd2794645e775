/* Streams of long requests, whose bytes both ends may be moving at once. */
#include "end.h"

#include <signal.h>

#define DEPTH 4
#define STRIDE (2 * MiB)
#define ROUNDS 12

static bool takes_receive(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_SEND || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static struct end *warm_ends(struct side *s)
{
    struct end *e = connect_ends(s, OPTIONS(.size = DEPTH * STRIDE, .min_rnr_timer = 1));
    warm_up(e, IBV_WR_RDMA_WRITE, 8);
    return e;
}

/* Request `id` has a buffer of its own at each end. */
static void post_list(struct end *e, enum ibv_wr_opcode opcode, size_t lead, size_t size)
{
    struct request list[DEPTH];
    struct ibv_send_wr *bad;
    for (int id = 0; id < DEPTH; id++) {
        list[id] = request(e, opcode, id, size);
        list[id].sge[0].addr += id * STRIDE + lead;
        aim(&list[id], e->peer.address + id * STRIDE + lead, e->peer.rkey);
        list[id].wr.sg_list = list[id].sge;
        list[id].wr.next = id + 1 < DEPTH ? &list[id + 1].wr : NULL;
    }
    CHECK_EQ(ibv_post_send(e->qp, &list[0].wr, &bad), 0);
}

/* All of a message is there once its last byte is, and nothing around it has changed. */
static void stream(struct side *s, enum ibv_wr_opcode opcode, unsigned rounds)
{
    static const size_t sizes[] = {64 * KiB, 512 * KiB + 3, MiB, MiB + 8, MiB + 32 * KiB + 9};
    struct end *e = warm_ends(s);
    bool read = opcode == IBV_WR_RDMA_READ, takes = read ? s->requester : s->responder;
    uint8_t *buffer = s->requester ? e->local : e->exposed;
    for (unsigned round = 0; round < rounds; round++) {
        size_t size = sizes[round % COUNT(sizes)], lead = round % 3 * 5;
        note("round %u, of %zu bytes at %zu", round, size, lead);
        memset(buffer, 0, DEPTH * STRIDE);
        for (int id = 0; id < DEPTH && !takes; id++) {
            fill(buffer + id * STRIDE + lead, size - 1, round + id);
            buffer[id * STRIDE + lead + size - 1] = 1;
        }
        /* In some rounds the receives come late, so that the messages meet RNR. */
        for (int id = 0; id < DEPTH && takes && takes_receive(opcode) && round % 4; id++)
            RECEIVE(e, id, id * STRIDE + lead, size + 64);
        meet(s);
        if (s->requester)
            post_list(e, opcode, lead, size);
        for (int id = 0; id < DEPTH && takes; id++) {
            volatile uint8_t *message = buffer + id * STRIDE + lead;
            if (takes_receive(opcode) && round % 4 == 0) {
                sleep_ms(1);
                RECEIVE(e, id, id * STRIDE + lead, size + 64);
            }
            for (double end = now_ms() + PATIENCE_MS; !message[size - 1];)
                CHECK(now_ms() < end);
            CHECK_FILLED((uint8_t *)message, size - 1, round + id);
            CHECK(is_zero((uint8_t *)message - lead, lead) &&
                  is_zero((uint8_t *)message + size, 64));
            if (takes_receive(opcode))
                CHECK_EQ(EXPECT(e->recv_cq, id, SUCCESS).byte_len, size);
        }
        for (int id = 0; id < DEPTH && s->requester; id++)
            EXPECT(e->send_cq, id, SUCCESS);
        meet(s);
    }
}

CASE(stream_of_sends, PROCESSES) { stream(s, IBV_WR_SEND, ROUNDS); }
CASE(stream_of_writes, PROCESSES) { stream(s, IBV_WR_RDMA_WRITE, ROUNDS); }
CASE(stream_of_writes_with_immediate, PROCESSES) { stream(s, IBV_WR_RDMA_WRITE_WITH_IMM, ROUNDS); }
CASE(stream_of_reads, PROCESSES) { stream(s, IBV_WR_RDMA_READ, ROUNDS); }

/* It goes on until the link has tried both a direct copy and the ring for them. */
CASE(longer_stream_of_sends, PROCESSES, .not_on_wire = "packets are the only way")
{
    stream(s, IBV_WR_SEND, 4 * ROUNDS);
}

/* With relaxed ordering only a completion says that the bytes are there. */
CASE(streams_into_relaxed_regions, PROCESSES)
{
    struct end *e = open_end(s, OPTIONS(.size = DEPTH * STRIDE));
    uint8_t *buffer = s->requester ? e->local : e->exposed;
    struct ibv_mr **mr = s->requester ? &e->local_mr : &e->exposed_mr;
    CHECK(!ibv_dereg_mr(*mr));
    CHECK(*mr =
              ibv_reg_mr(e->pd, buffer, DEPTH * STRIDE, FULL_ACCESS | IBV_ACCESS_RELAXED_ORDERING));
    e->mine.rkey = e->exposed_mr->rkey;
    introduce(e);
    bring_to(e, IBV_QPS_RTS);
    meet(s);
    for (unsigned round = 0; round < ROUNDS; round++) {
        bool read = round % 2, takes = read == s->requester;
        size_t size = (round % 4 < 2 ? 64 * KiB : MiB) + (round % 3 ? 0 : 3);
        for (int id = 0; id < DEPTH && !takes; id++)
            fill(buffer + id * STRIDE, size, round + id);
        meet(s);
        for (int again = 0; again < 4 && s->requester; again++) {
            post_list(e, read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, 0, size);
            for (int id = 0; id < DEPTH; id++)
                EXPECT(e->send_cq, id, SUCCESS);
        }
        meet(s);
        for (int id = 0; id < DEPTH && takes; id++)
            CHECK_FILLED(buffer + id * STRIDE, size, round + id);
    }
}

CASE(a_long_send_stays_inside_a_short_receive, PROCESSES)
{
    struct end *e = warm_ends(s);
    if (s->responder)
        RECEIVE(e, 1, 0, MiB - 8);
    meet(s);
    if (s->requester) {
        fill(e->local, MiB, 1);
        POST(e, request(e, IBV_WR_SEND, 2, MiB));
        EXPECT(e->send_cq, 2, REM_INV_REQ_ERR);
    } else {
        EXPECT(e->recv_cq, 1, LOC_LEN_ERR);
        CHECK(is_zero(e->exposed + MiB - 8, 64));
    }
}

static int stop_soon(void *pid)
{
    sleep_ms(2);
    stop_process(*(pid_t *)pid);
    return 0;
}

/* The peer is stopped at any point of its work, and goes on once the buffers are the program's
 * again. */
static void flush_beside_stopped_peer(struct side *s, enum ibv_wr_opcode opcode)
{
    const uint8_t reused = 0xee;
    pid_t peer = trade_pids(s);
    for (int round = 0; round < ROUNDS; round++) {
        struct end *e = warm_ends(s);
        memset(s->requester ? e->local : e->exposed, 1, DEPTH * STRIDE);
        meet(s);
        if (s->requester) {
            struct background *stopper = start_background(stop_soon, &peer);
            struct ibv_wc wcs[DEPTH];
            int unfinished = 0;
            for (double end = now_ms() + 5; now_ms() < end;) {
                if (!unfinished)
                    post_list(e, opcode, 0, MiB), unfinished = DEPTH;
                unfinished -= ibv_poll_cq(e->send_cq, DEPTH, wcs);
            }
            finish_background(stopper);
            move_to(e, IBV_QPS_ERR);
            AWAIT(!(unfinished -= ibv_poll_cq(e->send_cq, DEPTH, wcs)));
            memset(e->local, reused, DEPTH * STRIDE);
            CHECK(!kill(peer, SIGCONT));
            sleep_ms(3);
        }
        meet(s);
        CHECK(!memchr(s->requester ? e->local : e->exposed, s->requester ? 1 : reused,
                      DEPTH * STRIDE));
    }
}

CASE(a_flushed_write_is_read_no_further, PROCESSES)
{
    flush_beside_stopped_peer(s, IBV_WR_RDMA_WRITE);
}

CASE(a_flushed_read_is_written_no_further, PROCESSES)
{
    flush_beside_stopped_peer(s, IBV_WR_RDMA_READ);
}
