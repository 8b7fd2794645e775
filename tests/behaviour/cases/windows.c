/* Memory windows: 1000 bytes of the responder's `exposed`, from offset 100. */
#include "end.h"

enum { OFFSET = 100, LENGTH = 1000 };

struct window {
    struct end *e;
    struct ibv_mw *mw;
    uint32_t rkey; /* the responder's */
};

static void free_window(void *mw) { CHECK_EQ(ibv_dealloc_mw(mw), 0); }

static struct ibv_mw_bind_info range(const struct end *e, unsigned access)
{
    return (struct ibv_mw_bind_info){e->exposed_mr, (uintptr_t)e->exposed + OFFSET, LENGTH, access};
}

static void bind_window(struct window *w, struct ibv_mw_bind_info info, enum ibv_wc_status status)
{
    if (w->mw->type == IBV_MW_TYPE_1) {
        CHECK_EQ(ibv_bind_mw(w->e->qp, w->mw, &(struct ibv_mw_bind){50, IBV_SEND_SIGNALED, info}),
                 0);
        w->rkey = w->mw->rkey;
    } else {
        struct request r = request(w->e, IBV_WR_BIND_MW, 50, 0);
        r.wr.bind_mw.mw = w->mw;
        r.wr.bind_mw.rkey = w->rkey = ibv_inc_rkey(w->rkey);
        r.wr.bind_mw.bind_info = info;
        POST(w->e, r);
    }
    struct ibv_wc wc = expect_at(__FILE__, __LINE__, w->e->send_cq, 50, status);
    CHECK(status != IBV_WC_SUCCESS || wc.opcode == IBV_WC_BIND_MW);
}

static void share_key(struct window *w)
{
    uint32_t theirs;
    trade(w->e->side, &w->rkey, &theirs, sizeof theirs);
    if (!w->e->side->responder)
        w->rkey = theirs;
}

static struct window unbound_on(struct end *e, enum ibv_mw_type type, unsigned region_access)
{
    struct window w = {e};
    CHECK_EQ(ibv_dereg_mr(e->exposed_mr), 0);
    CHECK(e->exposed_mr = ibv_reg_mr(e->pd, e->exposed, e->options.size, region_access));
    CHECK(w.mw = ibv_alloc_mw(e->pd, type));
    defer(e->side, free_window, w.mw);
    w.rkey = w.mw->rkey;
    return w;
}

static struct window unbound(struct side *s, enum ibv_mw_type type, unsigned region_access)
{
    return unbound_on(connect_ends(s, OPTIONS()), type, region_access);
}

static struct window bound(struct side *s, enum ibv_mw_type type, unsigned access)
{
    struct window w = unbound(s, type, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    if (s->responder)
        bind_window(&w, range(w.e, access), IBV_WC_SUCCESS);
    share_key(&w);
    return w;
}

static void reach(struct window *w, enum ibv_wr_opcode opcode, uint64_t address, size_t length,
                  enum ibv_wc_status status)
{
    if (w->e->side->requester) {
        struct request r = request(w->e, opcode, 1, length);
        aim(&r, address, w->rkey);
        POST(w->e, r);
        expect_at(__FILE__, __LINE__, w->e->send_cq, 1, status);
    }
    meet(w->e->side);
}

static void write_window(struct window *w, size_t length, enum ibv_wc_status status)
{
    reach(w, IBV_WR_RDMA_WRITE, w->e->peer.address + OFFSET, length, status);
}

CASE(opens_its_range_with_its_rights_and_no_more, PAIRS,
     .rxe_differs = "lets a request that the window forbids succeed")
{
    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        struct window w = bound(s, type, IBV_ACCESS_REMOTE_WRITE);
        fill(w.e->local, LENGTH + 1, type);
        write_window(&w, LENGTH, IBV_WC_SUCCESS);
        write_window(&w, LENGTH + 1, IBV_WC_REM_ACCESS_ERR);
        if (s->responder) {
            CHECK_FILLED(w.e->exposed + OFFSET, LENGTH, type);
            CHECK(is_zero(w.e->exposed + OFFSET + LENGTH, 8));
        }
        w = bound(s, type, IBV_ACCESS_REMOTE_WRITE);
        reach(&w, IBV_WR_RDMA_READ, w.e->peer.address + OFFSET, 8, IBV_WC_REM_ACCESS_ERR);
    }
}

CASE(binding_again_ends_the_old_key, PAIRS)
{
    struct window w = bound(s, IBV_MW_TYPE_1, IBV_ACCESS_REMOTE_WRITE), old = w;
    if (s->responder)
        bind_window(&w, range(w.e, IBV_ACCESS_REMOTE_WRITE), IBV_WC_SUCCESS);
    share_key(&w);
    write_window(&w, 8, IBV_WC_SUCCESS);
    write_window(&old, 8, IBV_WC_REM_ACCESS_ERR);
}

CASE(local_invalidate_closes_it_until_the_next_bind, PAIRS, .rxe_differs = "fails a bind")
{
    struct window w = bound(s, IBV_MW_TYPE_2, IBV_ACCESS_REMOTE_WRITE);
    for (int round = 0; round < 2; round++) {
        write_window(&w, 8, IBV_WC_SUCCESS);
        if (s->responder) {
            struct request r = request(w.e, IBV_WR_LOCAL_INV, 2, 0);
            r.wr.invalidate_rkey = w.rkey;
            POST(w.e, r);
            CHECK_EQ(EXPECT(w.e->send_cq, 2, SUCCESS).opcode, IBV_WC_LOCAL_INV);
            if (round == 0)
                bind_window(&w, range(w.e, IBV_ACCESS_REMOTE_WRITE), IBV_WC_SUCCESS);
        }
        share_key(&w);
    }
    write_window(&w, 8, IBV_WC_REM_ACCESS_ERR);
}

CASE(send_with_invalidate_closes_it, PAIRS)
{
    for (size_t length = 8; length <= 40000; length *= 5000) {
        struct window w = bound(s, IBV_MW_TYPE_2, IBV_ACCESS_REMOTE_WRITE);
        write_window(&w, 8, IBV_WC_SUCCESS);
        if (s->requester) {
            struct request r = request(w.e, IBV_WR_SEND_WITH_INV, 2, length);
            r.wr.invalidate_rkey = w.rkey;
            POST(w.e, r);
            EXPECT(w.e->send_cq, 2, SUCCESS);
        } else {
            RECEIVE(w.e, 3, 0, length);
            struct ibv_wc wc = EXPECT(w.e->recv_cq, 3, SUCCESS);
            if (!rxe_differs("does not report the key"))
                CHECK(wc.wc_flags & IBV_WC_WITH_INV && wc.invalidated_rkey == w.rkey);
        }
        write_window(&w, 8, IBV_WC_REM_ACCESS_ERR);
    }
}

CASE(only_type_2_can_be_invalidated, PAIRS, .rxe_differs = "gives another status")
{
    struct window w = bound(s, IBV_MW_TYPE_1, IBV_ACCESS_REMOTE_WRITE);
    if (s->responder)
        RECEIVE(w.e, 3, 0, 8);
    if (s->requester) {
        struct request r = request(w.e, IBV_WR_SEND_WITH_INV, 2, 8);
        r.wr.invalidate_rkey = w.rkey;
        POST(w.e, r);
        EXPECT(w.e->send_cq, 2, REM_ACCESS_ERR);
    }
}

CASE(zero_based, PAIRS)
{
    struct window w = bound(s, IBV_MW_TYPE_2, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_ZERO_BASED);
    fill(w.e->local, 50, 1);
    reach(&w, IBV_WR_RDMA_WRITE, 10, 50, IBV_WC_SUCCESS);
    if (s->responder)
        CHECK_FILLED(w.e->exposed + OFFSET + 10, 50, 1);
}

CASE(type_2_serves_only_the_qp_that_bound_it, PAIRS, .rxe_differs = "does not check the QP")
{
    struct window w = bound(s, IBV_MW_TYPE_2, IBV_ACCESS_REMOTE_WRITE);
    struct end other = *w.e;
    other.qp = create_qp(&other);
    other.mine.qpn = other.qp->qp_num;
    introduce(&other);
    bring_to(&other, IBV_QPS_RTS);
    meet(s);
    write_window(&(struct window){&other, w.mw, w.rkey}, 8, IBV_WC_REM_ACCESS_ERR);
    CHECK_EQ(ibv_destroy_qp(other.qp), 0);
}

CASE(type_2_is_invalidated_only_on_the_qp_that_bound_it, ALONE,
     .rxe_differs = "does not check the QP")
{
    struct window w = bound(s, IBV_MW_TYPE_2, IBV_ACCESS_REMOTE_WRITE);
    struct end other = *w.e;
    other.qp = create_qp(&other);
    other.peer.qpn = other.qp->qp_num;
    bring_to(&other, IBV_QPS_RTS);
    struct request r = request(&other, IBV_WR_LOCAL_INV, 2, 0);
    r.wr.invalidate_rkey = w.rkey;
    POST(&other, r);
    EXPECT(other.send_cq, 2, MW_BIND_ERR);
    write_window(&w, 8, IBV_WC_SUCCESS);
    CHECK_EQ(ibv_destroy_qp(other.qp), 0);
}

CASE(uc_can_send_with_invalidate, PAIRS, .rxe_differs = "has it only on RC")
{
    uint64_t send_ops = IBV_QP_EX_WITH_SEND_WITH_INV | IBV_QP_EX_WITH_BIND_MW;
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UC, .send_ops = send_ops));
    struct window w = unbound_on(e, IBV_MW_TYPE_2, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    /* Each bind needs the round before it to have invalidated the window. */
    for (size_t length = 8; length <= 8000; length *= 10) {
        if (s->responder) {
            bind_window(&w, range(e, IBV_ACCESS_REMOTE_WRITE), IBV_WC_SUCCESS);
            RECEIVE(e, 3, 0, length);
        }
        share_key(&w);
        if (s->requester) {
            struct request r = request(e, IBV_WR_SEND_WITH_INV, 2, length);
            r.wr.invalidate_rkey = w.rkey;
            POST(e, r);
            EXPECT(e->send_cq, 2, SUCCESS);
        } else {
            struct ibv_wc wc = EXPECT(e->recv_cq, 3, SUCCESS);
            CHECK(wc.wc_flags & IBV_WC_WITH_INV && wc.invalidated_rkey == w.rkey);
        }
    }
}

CASE(bad_binds_fail, ALONE, .rxe_differs = "flushes the culprit")
{
    unsigned good = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND;
    for (int flaw = 0; flaw < 4; flaw++) {
        note("flaw %d", flaw);
        unsigned access[] = {IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_MW_BIND, good, good};
        struct window w = unbound(s, IBV_MW_TYPE_2, access[flaw]);
        struct ibv_mw_bind_info info = range(w.e, IBV_ACCESS_REMOTE_WRITE);
        if (flaw == 2)
            info.length = w.e->options.size;
        if (flaw == 3)
            bind_window(&w, info, IBV_WC_SUCCESS);
        bind_window(&w, info, IBV_WC_MW_BIND_ERR);
        CHECK_EQ(state_of(w.e->qp), IBV_QPS_ERR);
    }
}

CASE(keeps_its_region_busy_while_it_is_bound, ALONE, .rxe_differs = "gives EINVAL")
{
    struct window w = bound(s, IBV_MW_TYPE_1, IBV_ACCESS_REMOTE_READ);
    CHECK_EQ(ibv_dereg_mr(w.e->exposed_mr), EBUSY);
    bind_window(&w, (struct ibv_mw_bind_info){0}, IBV_WC_SUCCESS);
    CHECK_EQ(ibv_dereg_mr(w.e->exposed_mr), 0);
    w.e->exposed_mr = NULL;
}
