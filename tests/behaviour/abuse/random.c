/* Random calls, right and wrong, on two QPs. Each link must print the same outcomes. */
#include "end.h"

#include <stdio.h>
#include <stdlib.h>

#define SEEDS 150
#define STEPS 40
#define LONGEST_LIST 3
/* The requests of one list use different parts of the buffers, since no order holds among them. */
#define PART (96 * KiB)
#define PICK(...) ((long[]){__VA_ARGS__}[random() % COUNT(((long[]){__VA_ARGS__}))])

static bool rarely(void) { return random() % 24 == 0; }

static void reconnect(struct end *ends[2])
{
    for (int i = 0; i < 2; i++) {
        move_to(ends[i], IBV_QPS_RESET);
        /* What a failed request has left in memory depends on how it was cut up. */
        fill(ends[i]->local, ends[i]->options.size, i);
        memset(ends[i]->exposed, 0, ends[i]->options.size);
        ends[i]->mine.psn = ends[!i]->peer.psn = random() % (1 << 24);
    }
    bring_to(ends[0], IBV_QPS_RTS);
    bring_to(ends[1], IBV_QPS_RTS);
}

static void show(const char *queue, struct ibv_wc wc)
{
    dprintf(1, "> %s %lu: %s", queue, wc.wr_id, ibv_wc_status_str(wc.status));
    int has_length = wc.opcode != IBV_WC_SEND && wc.opcode != IBV_WC_RDMA_WRITE;
    if (!wc.status)
        dprintf(1, ", opcode %d, %u bytes, flags %x %x", wc.opcode, has_length ? wc.byte_len : 0,
                wc.wc_flags, wc.wc_flags & IBV_WC_WITH_IMM ? wc.imm_data : 0);
    dprintf(1, "\n");
}

static struct request random_request(struct end *e, int part)
{
    int opcode = PICK(IBV_WR_SEND, IBV_WR_SEND_WITH_IMM);
    if (e->qp->qp_type == IBV_QPT_UC)
        opcode = PICK(opcode, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM);
    if (e->qp->qp_type == IBV_QPT_RC || rarely())
        opcode = PICK(opcode, opcode, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
                      IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP);
    bool is_atomic = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
    size_t longest = e->qp->qp_type == IBV_QPT_RC ? PICK(1, 100, 3000, 40000) : PICK(1, 100, 1030);
    /* How much is placed of a longer one that then finds no receive is not defined. */
    if (e->qp->qp_type == IBV_QPT_UC && opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
        longest = 256;
    size_t length = is_atomic && !rarely() ? 8 : random() % longest;
    struct request r = request(e, opcode, random() % 1000, length);
    r.sge[0].addr += part * PART;
    if (!is_atomic && length > 1 && random() % 2) {
        r.sge[1] = r.sge[0];
        r.sge[1].addr += length;
        r.sge[1].length -= r.sge[0].length = 1 + random() % (length - 1);
        r.wr.num_sge = 2;
    }
    r.sge[random() % 2].lkey += rarely();
    r.wr.imm_data = random();
    r.wr.send_flags |= PICK(0, 0, IBV_SEND_FENCE, IBV_SEND_SOLICITED);
    if (rarely() || (length <= 128 && opcode == IBV_WR_SEND))
        r.wr.send_flags |= IBV_SEND_INLINE;
    if (e->qp->qp_type == IBV_QPT_UD) {
        r.wr.wr.ud.remote_qkey += rarely();
        return r;
    }
    size_t offset = rarely() ? PICK(LONGEST_LIST * PART - 4, 3) + PART : (part + 1) * PART;
    aim(&r, e->peer.address + offset, e->peer.rkey + rarely());
    if (is_atomic)
        r.wr.wr.atomic.compare_add = r.wr.wr.atomic.swap = random() % 2;
    return r;
}

static void post_list(struct end *e)
{
    struct request list[LONGEST_LIST];
    struct ibv_send_wr *bad = NULL;
    int count = 1 + random() % LONGEST_LIST;
    for (int i = 0; i < count; i++) {
        list[i] = random_request(e, i);
        list[i].wr.sg_list = list[i].sge;
        list[i].wr.next = i + 1 < count ? &list[i + 1].wr : NULL;
    }
    int error = ibv_post_send(e->qp, &list[0].wr, &bad);
    int posted = error ? (struct request *)bad - list : count;
    dprintf(1, "> posted %d of %d: %d\n", posted, count, error);
    while (posted--)
        show("send", NEXT_COMPLETION(e->send_cq));
}

static void post_receives(struct end *e)
{
    for (int i = random() % 6; i; i--) {
        struct ibv_sge sge = exposed_sge(e, 0, rarely() ? 50 : PART);
        sge.lkey += random() % 100 == 0;
        dprintf(1, "> receive: %d\n", try_receive(e, random() % 1000, &sge, 1));
    }
}

/* Returns whether the QP is still in RTS. */
static bool settle(struct end *e)
{
    /* The query takes in what has arrived. */
    enum ibv_qp_state state = state_of(e->qp);
    struct ibv_async_event event;
    for (struct ibv_wc wc; ibv_poll_cq(e->recv_cq, 1, &wc) == 1;)
        show("receive", wc);
    for (; !ibv_get_async_event(e->context, &event); ibv_ack_async_event(&event))
        dprintf(1, "> event: %s\n", ibv_event_type_str(event.event_type));
    dprintf(1, "> state %d\n", state);
    return state == IBV_QPS_RTS;
}

static uint64_t digest(const uint8_t *bytes, size_t size)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < size / 8; i++)
        sum = sum * 31 + ((const uint64_t *)bytes)[i];
    return sum;
}

static void one_seed(struct side *s)
{
    struct options options = OPTIONS(.type = PICK(IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD),
                                     .size = (LONGEST_LIST + 1) * PART, .srq = random() % 4 == 0,
                                     .path_mtu = PICK(IBV_MTU_256, IBV_MTU_1024), .depth = 8,
                                     .rnr_retry = random() % 2, .min_rnr_timer = 1);
    options.srq &= options.type != IBV_QPT_UC;
    options.qp_access &= rarely() ? IBV_ACCESS_REMOTE_READ : ~0u;
    struct end *ends[] = {open_end(s, options), open_end(s, options)};
    for (int i = 0; i < 2; i++) {
        ends[i]->peer = ends[!i]->mine;
        set_nonblocking(ends[i]->context->async_fd);
    }
    reconnect(ends);
    for (int step = 0; step < STEPS; step++) {
        int from = random() % 2;
        post_receives(ends[!from]);
        if (rarely())
            move_to(ends[from], IBV_QPS_ERR);
        post_list(ends[from]);
        if (!(settle(ends[!from]) & settle(ends[from]))) {
            reconnect(ends);
            continue;
        }
        /* A datagram's header has the hop limit and checksum of its link. */
        dprintf(1, "> memory %lx %lx\n", digest(ends[from]->local, options.size),
                digest(ends[!from]->exposed + GRH_SIZE, options.size - GRH_SIZE));
    }
}

CASE(outcomes, ALONE)
{
    for (int seed = 1; seed <= SEEDS; seed++) {
        dprintf(1, "> seed %d\n", seed);
        srandom(seed);
        play(&(struct test_case){.run = one_seed}, s);
    }
}
