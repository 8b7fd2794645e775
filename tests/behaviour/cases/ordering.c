/* The order in which requests take effect, and streams that keep many in flight. */
#include "end.h"

#include <sched.h>

CASE(fence_waits_for_earlier_reads, EVERYWHERE)
{
    const size_t size = 512 * KiB;
    struct end *e = connect_ends(s, OPTIONS(.size = 2 * size));
    for (unsigned round = 0; round < 4; round++) {
        fill(e->exposed, size, round);
        meet(s);
        if (s->requester) {
            struct request echo = request(e, IBV_WR_RDMA_WRITE, 2, size);
            echo.wr.send_flags |= IBV_SEND_FENCE;
            aim(&echo, e->peer.address + size, e->peer.rkey);
            POST(e, unsignaled(request(e, IBV_WR_RDMA_READ, 1, size)));
            POST(e, echo);
            EXPECT(e->send_cq, 2, SUCCESS);
        }
        meet(s);
        if (s->responder)
            CHECK_FILLED(e->exposed + size, size, round);
    }
}

CASE(read_sees_the_write_before_it, EVERYWHERE)
{
    const size_t half = 256 * KiB;
    struct end *e = connect_ends(s, OPTIONS(.size = 2 * half));
    for (unsigned round = 0; s->requester && round < 12; round++) {
        size_t size = half >> 5 * (round % 4);
        struct request read = request(e, IBV_WR_RDMA_READ, round, size);
        read.sge[0].addr += half;
        fill(e->local, size, round);
        POST(e, unsignaled(request(e, IBV_WR_RDMA_WRITE, 0, size)));
        POST(e, read);
        EXPECT(e->send_cq, round, SUCCESS);
        CHECK_FILLED(e->local + half, size, round);
    }
}

CASE(receive_shows_that_earlier_writes_have_landed, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS(.size = MiB));
    for (unsigned round = 0; round < 12; round++) {
        size_t size = MiB >> 5 * (round % 4);
        if (s->responder)
            CHECK_EQ(try_receive(e, round, NULL, 0), 0);
        meet(s);
        if (s->requester) {
            fill(e->local, size, round);
            POST(e, unsignaled(request(e, IBV_WR_RDMA_WRITE, 0, size)));
            POST(e, request(e, IBV_WR_SEND, round, 0));
        }
        if (s->responder) {
            EXPECT(e->recv_cq, round, SUCCESS);
            CHECK_FILLED(e->exposed, size, round);
        }
        if (s->requester)
            EXPECT(e->send_cq, round, SUCCESS);
    }
}

CASE(write_does_not_pass_a_stalled_send, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS());
    warm_up(e, IBV_WR_RDMA_WRITE, 8 * KiB);
    if (s->requester) {
        fill(e->local, 8 * KiB, 1);
        POST(e, request(e, IBV_WR_SEND, 1, 0));
        POST(e, request(e, IBV_WR_RDMA_WRITE, 2, 8 * KiB));
        CHECK(stays_empty(e->send_cq));
    }
    meet(s);
    if (s->responder) {
        CHECK(is_zero(e->exposed, 8 * KiB));
        CHECK_EQ(try_receive(e, 1, NULL, 0), 0);
    }
    for (int id = 1; s->requester && id <= 2; id++)
        EXPECT(e->send_cq, id, SUCCESS);
}

/* Programs spin on a message's last byte, and call nothing while they wait. */
CASE(last_byte_of_a_write_lands_last, PAIRS)
{
    struct end *e = connect_ends(s, OPTIONS(.size = 256 * KiB));
    for (unsigned round = 1; round <= 200; round++) {
        size_t size = (256 * KiB >> 3 * (round % 5)) - 3;
        meet(s);
        if (s->requester) {
            memset(e->local, round, size);
            POST(e, request(e, IBV_WR_RDMA_WRITE, round, size));
            EXPECT(e->send_cq, round, SUCCESS);
            continue;
        }
        double deadline = now_ms() + PATIENCE_MS;
        for (unsigned spins = 1; __atomic_load_n(&e->exposed[size - 1], __ATOMIC_ACQUIRE) != round;
             spins++) {
            if (spins % 4096 == 0) {
                CHECK(now_ms() < deadline);
                sched_yield();
            }
        }
        for (size_t i = size; i-- > 0;)
            CHECK_EQ(e->exposed[i], round);
    }
}

#define WINDOW 16
#define SLOT (128 * KiB)

static size_t size_of_message(unsigned n) { return (n * 2654435761u >> 8) % (n % 7 ? 600 : SLOT); }

/* Keeps a window of SENDs of mixed sizes in flight, sending, receiving or both. */
static void stream(struct end *e, unsigned to_send, unsigned to_receive)
{
    unsigned posted = 0, sent = 0, received = 0;
    for (unsigned n = 0; to_receive && n < WINDOW; n++)
        RECEIVE(e, n, n * SLOT, SLOT);
    for (double deadline = now_ms() + 2 * PATIENCE_MS; sent < to_send || received < to_receive;
         sched_yield()) {
        struct ibv_wc wc;
        CHECK(now_ms() < deadline);
        for (; posted < to_send && posted < sent + WINDOW; posted++) {
            struct request r = request(e, IBV_WR_SEND, posted, size_of_message(posted));
            r.sge[0].addr += posted % WINDOW * SLOT;
            fill(e->local + posted % WINDOW * SLOT, size_of_message(posted), posted);
            POST(e, r);
        }
        for (; ibv_poll_cq(e->send_cq, 1, &wc) > 0; sent++) {
            CHECK_EQ(wc.status, IBV_WC_SUCCESS);
            CHECK_EQ(wc.wr_id, sent);
        }
        for (; ibv_poll_cq(e->recv_cq, 1, &wc) > 0; received++) {
            CHECK_EQ(wc.status, IBV_WC_SUCCESS);
            CHECK_EQ(wc.wr_id, received);
            CHECK_EQ(wc.byte_len, size_of_message(received));
            CHECK_FILLED(e->exposed + received % WINDOW * SLOT, wc.byte_len, received);
            RECEIVE(e, received + WINDOW, received % WINDOW * SLOT, SLOT);
        }
    }
}

CASE(stream_arrives_whole_and_in_order, PAIRS)
{
    struct end *e = connect_ends(s, OPTIONS(.size = WINDOW * SLOT, .min_rnr_timer = 5));
    stream(e, s->requester ? 1500 : 0, s->responder ? 1500 : 0);
}

CASE(streams_cross, EVERYWHERE)
{
    stream(connect_ends(s, OPTIONS(.size = WINDOW * SLOT, .min_rnr_timer = 5)), 1000, 1000);
}

static int stream_both_ways(void *e)
{
    stream(e, 300, 300);
    return 0;
}

CASE(threads_share_a_context, EVERYWHERE)
{
    struct ibv_context *context = open_end(s, OPTIONS())->context;
    struct end *ends[3];
    struct background *threads[COUNT(ends)];
    for (size_t i = 0; i < COUNT(ends); i++)
        ends[i] =
            connect_ends(s, OPTIONS(.context = context, .size = WINDOW * SLOT, .min_rnr_timer = 5));
    for (size_t i = 0; i < COUNT(ends); i++)
        threads[i] = start_background(stream_both_ways, ends[i]);
    for (size_t i = 0; i < COUNT(ends); i++)
        finish_background(threads[i]);
}

CASE(stalled_qp_does_not_hold_up_another, EVERYWHERE)
{
    struct end *stalled = connect_ends(s, OPTIONS(.size = MiB));
    for (int id = 0; s->requester && id < 16; id++)
        POST(stalled, request(stalled, IBV_WR_SEND, id, MiB));
    check_traffic(connect_ends(s, OPTIONS(.context = stalled->context)));
}

CASE(both_sides_read_and_write_at_once, PAIRS)
{
    const size_t size = 2 * MiB;
    struct end *e = connect_ends(s, OPTIONS(.size = 2 * size));
    fill(e->exposed, size, s->requester);
    fill(e->local + size, size, 2 + s->requester);
    meet(s);
    for (int id = 0; id < 8; id++) {
        size_t offset = id % 2 * size;
        struct request r = request(e, offset ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, id, size);
        r.sge[0].addr += offset;
        aim(&r, e->peer.address + offset, e->peer.rkey);
        POST(e, r);
    }
    for (int id = 0; id < 8; id++)
        EXPECT(e->send_cq, id, SUCCESS);
    meet(s);
    CHECK_FILLED(e->local, size, !s->requester);
    CHECK_FILLED(e->exposed + size, size, 2 + !s->requester);
}

#define BURST 1000

/*
 * Posts short WRITEs without a pause, of which a late one has those bits of its keys flipped and
 * must end with `status`. All before it land, and none after it.
 */
static void burst_of_writes(struct side *s, uint32_t lkey_xor, uint32_t rkey_xor,
                            enum ibv_wc_status status)
{
    const unsigned bad = BURST - 50, size = 24;
    struct end *e = connect_ends(s, OPTIONS(.depth = BURST, .cqe = BURST));
    warm_up(e, IBV_WR_RDMA_WRITE, 8);
    memset(e->exposed, 0, BURST * size);
    fill(e->local, BURST * size, 7);
    meet(s);
    for (unsigned n = 0; s->requester && n < BURST; n++) {
        struct request r = request(e, IBV_WR_RDMA_WRITE, n, size);
        r.sge[0].addr += n * size;
        r.sge[0].lkey ^= n == bad ? lkey_xor : 0;
        aim(&r, e->peer.address + n * size, e->peer.rkey ^ (n == bad ? rkey_xor : 0));
        POST(e, r);
    }
    for (unsigned n = 0; s->requester && n < BURST; n++) {
        struct ibv_wc wc = NEXT_COMPLETION(e->send_cq);
        CHECK_EQ(wc.wr_id, n);
        CHECK_EQ(wc.status, n < bad ? IBV_WC_SUCCESS : n == bad ? status : IBV_WC_WR_FLUSH_ERR);
        CHECK(n >= bad || wc.opcode == IBV_WC_RDMA_WRITE);
    }
    meet(s);
    if (s->responder) {
        CHECK_FILLED(e->exposed, bad * size, 7);
        CHECK(is_zero(e->exposed + bad * size, (BURST - bad) * size));
    }
}

CASE(burst_of_writes_ends_at_a_bad_lkey, PAIRS) { burst_of_writes(s, 1, 0, IBV_WC_LOC_PROT_ERR); }
CASE(burst_of_writes_ends_at_a_bad_rkey, PAIRS) { burst_of_writes(s, 0, 1, IBV_WC_REM_ACCESS_ERR); }
