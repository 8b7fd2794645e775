/* What becomes of posted work in ERR, in RESET and at destroy. */
#include "end.h"
#include "outside.h"

CASE(err_flushes_everything_in_order, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS());
    if (!s->requester)
        return;
    /* The first SEND finds no receive, and holds up the rest. */
    for (int id = 0; id < 9; id++) {
        struct request r = request(e, id % 3 ? IBV_WR_RDMA_WRITE : IBV_WR_SEND, id, 100);
        POST(e, id % 2 ? r : unsignaled(r));
    }
    for (int id = 0; !s->responder && id < 5; id++)
        RECEIVE(e, id, 0, 8);
    move_to(e, IBV_QPS_ERR);
    for (int id = 0; id < 9; id++)
        CHECK_EQ(EXPECT(e->send_cq, id, WR_FLUSH_ERR).qp_num, e->qp->qp_num);
    for (int id = 0; !s->responder && id < 5; id++)
        CHECK_EQ(EXPECT(e->recv_cq, id, WR_FLUSH_ERR).qp_num, e->qp->qp_num);
    move_to(e, IBV_QPS_ERR);
    CHECK(stays_empty(e->send_cq) && stays_empty(e->recv_cq));
}

CASE(drain_markers_posted_in_err_are_flushed, ALONE)
{
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= IBV_QPT_UD; type++) {
        note("QP type %d", type);
        struct end *e = connect_ends(s, OPTIONS(.type = type));
        RECEIVE(e, 1, 0, 64);
        move_to(e, IBV_QPS_ERR);
        /* The usual marker is an empty, unsignaled WRITE, whatever the type of QP. */
        struct request marker = {.wr = {.wr_id = 2, .opcode = IBV_WR_RDMA_WRITE}};
        if (type == IBV_QPT_UD && rxe_differs("its library reads the address handle regardless"))
            marker.wr.wr.ud.ah = e->ah;
        POST(e, marker);
        EXPECT(e->send_cq, 2, WR_FLUSH_ERR);
        EXPECT(e->recv_cq, 1, WR_FLUSH_ERR);
        if (!rxe_differs("its library does not tell the kernel of a new receive")) {
            CHECK_EQ(try_receive(e, 3, NULL, 0), 0);
            EXPECT(e->recv_cq, 3, WR_FLUSH_ERR);
        }
    }
}

CASE(reset_discards_without_completions, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS());
    if (s->requester) {
        POST(e, request(e, IBV_WR_SEND, 1, 8));
        CHECK(stays_empty(e->send_cq));
    }
    if (!s->responder)
        RECEIVE(e, 2, 0, 8);
    meet(s);
    move_to(e, IBV_QPS_RESET);
    CHECK(stays_empty(e->send_cq) && stays_empty(e->recv_cq));
    e->mine.psn = 5000;
    introduce(e);
    bring_to(e, IBV_QPS_RTS);
    check_traffic(e);
}

CASE(destroy_makes_no_completions, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS());
    RECEIVE(e, 1, 0, 8);
    CHECK_EQ(ibv_destroy_qp(e->qp), 0);
    e->qp = NULL;
    CHECK(stays_empty(e->recv_cq));
}

/* A second QP on the same CQs, in INIT. */
static struct end sibling_of(struct end *e)
{
    struct end sibling = *e;
    sibling.qp = create_qp(e);
    move_to(&sibling, IBV_QPS_INIT);
    return sibling;
}

CASE(reset_and_destroy_remove_unpolled_completions, ALONE, .rxe_differs = "leaves them in the CQ")
{
    for (int destroy = 0; destroy < 2; destroy++) {
        struct end *e = connect_ends(s, OPTIONS());
        struct end sibling = sibling_of(e);
        for (int id = 0; id < 3; id++) {
            RECEIVE(e, id, 0, 8);
            RECEIVE(&sibling, 100 + id, 0, 8);
        }
        move_to(&sibling, IBV_QPS_ERR);
        move_to(e, IBV_QPS_ERR);
        CHECK(stays_empty(e->send_cq));
        if (destroy)
            CHECK_EQ(ibv_destroy_qp(sibling.qp), 0);
        else
            move_to(&sibling, IBV_QPS_RESET);
        for (int id = 0; id < 3; id++)
            EXPECT(e->recv_cq, id, WR_FLUSH_ERR);
        CHECK(stays_empty(e->recv_cq));
        if (!destroy)
            CHECK_EQ(ibv_destroy_qp(sibling.qp), 0);
    }
}

static bool is_signaled(uint64_t id) { return id % 3 == 0; }

/* Requests of different sizes in the queue: one entry, many entries, and long inline data. */
static struct request varied(struct end *e, enum ibv_wr_opcode opcode, uint64_t id)
{
    struct request r = request(e, opcode, id, 16);
    if (id % 4 == 1) {
        r.wr.num_sge = MAX_SGE;
        for (int i = 1; i < MAX_SGE; i++)
            r.sge[i] = r.sge[0];
    } else if (id % 4 == 2) {
        r.wr.send_flags |= IBV_SEND_INLINE;
        r.sge[0].length = e->cap.max_inline_data;
    }
    return is_signaled(id) ? r : unsignaled(r);
}

/* Checks that requests `next` to `last` end as successes up to some point, then all as flushes. */
static void check_retirement(struct ibv_cq *cq, int batch, uint64_t next, uint64_t stalled,
                             uint64_t last)
{
    bool flushing = false;
    while (next <= last) {
        struct ibv_wc wcs[batch];
        int count;
        AWAIT((count = ibv_poll_cq(cq, batch, wcs)) > 0);
        for (struct ibv_wc *wc = wcs; wc < wcs + count; wc++, next++) {
            while (!flushing && next < wc->wr_id && next < stalled && !is_signaled(next))
                next++;
            CHECK_EQ(wc->wr_id, next);
            flushing |= wc->status != IBV_WC_SUCCESS;
            CHECK_EQ(wc->status,
                     flushing || next >= stalled ? IBV_WC_WR_FLUSH_ERR : IBV_WC_SUCCESS);
            CHECK(flushing || is_signaled(next));
        }
    }
    CHECK(stays_empty(cq));
}

static void fail_qp(struct end *e) { move_to(e, IBV_QPS_ERR); }

static void fail_device(__attribute__((unused)) struct end *e) { inject("fatal"); }

static void check_sends_retire(struct side *s, void (*fail)(struct end *))
{
    for (int batch = 1; batch <= 64; batch *= 8) {
        note("polling %d at a time", batch);
        struct end *e = connect_ends(s, OPTIONS());
        if (!s->requester)
            continue;
        uint64_t id = 1;
        for (; id <= 90 + 3u * batch; id++) {
            POST(e, varied(e, IBV_WR_RDMA_WRITE, id));
            if (is_signaled(id))
                EXPECT(e->send_cq, id, SUCCESS);
        }
        uint64_t first = id, stalled = first + 7, last = first + 15;
        for (; id <= last; id++)
            POST(e, varied(e, id == stalled ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, id));
        EXPECT(e->send_cq, first + 2, SUCCESS);
        fail(e);
        check_retirement(e->send_cq, batch, first + 3, stalled, last);
    }
}

CASE(each_send_retires_once_with_its_own_id, EVERYWHERE) { check_sends_retire(s, fail_qp); }

CASE(each_send_retires_once_when_the_device_fails, PROCESSES | ALONE, NEEDS_FAULTS)
{
    check_sends_retire(s, fail_device);
}

static void check_receives_retire(struct side *s, void (*fail)(struct end *))
{
    struct end *e = connect_ends(s, OPTIONS());
    struct end sibling = sibling_of(e), *ends[] = {e, &sibling};
    sibling.peer.qpn = sibling.qp->qp_num;
    bring_to(&sibling, IBV_QPS_RTS);
    const uint64_t spare = 10, sent = 70, base[] = {0, 1000};
    for (uint64_t n = 0; n < spare + sent; n++) {
        for (int q = 0; q < 2; q++) {
            struct ibv_sge sge = exposed_sge(e, 0, 8), sges[MAX_SGE] = {sge, sge, sge, sge};
            CHECK_EQ(try_receive(ends[q], base[q] + n, sges, 1 + n % MAX_SGE), 0);
            if (n < spare)
                continue;
            POST(ends[q], request(ends[q], IBV_WR_SEND, n, 8));
            EXPECT(e->send_cq, n, SUCCESS);
            EXPECT(e->recv_cq, base[q] + n - spare, SUCCESS);
        }
    }
    fail(e);
    fail(&sibling);
    uint64_t next[] = {sent, sent};
    for (uint64_t n = 0; n < 2 * spare; n++) {
        struct ibv_wc wc = NEXT_COMPLETION(e->recv_cq);
        int q = wc.qp_num == sibling.qp->qp_num;
        CHECK_EQ(wc.status, IBV_WC_WR_FLUSH_ERR);
        CHECK_EQ(wc.wr_id, base[q] + next[q]++);
    }
    CHECK(next[0] == next[1] && stays_empty(e->recv_cq));
    CHECK_EQ(ibv_destroy_qp(sibling.qp), 0);
}

CASE(each_receive_retires_once_with_two_qps_on_a_cq, ALONE) { check_receives_retire(s, fail_qp); }

CASE(each_receive_retires_once_when_the_device_fails, ALONE, NEEDS_FAULTS)
{
    check_receives_retire(s, fail_device);
}
