/* Extended CQs, resizing, and parent domains. */
#include "end.h"

#include <time.h>

/* Makes `attr` the receive CQ of an end that is connected to itself. */
static struct ibv_cq_ex *receive_into(struct end *e, struct ibv_cq_init_attr_ex attr)
{
    struct ibv_cq_ex *cq = ibv_create_cq_ex(e->context, &attr);
    CHECK(cq);
    CHECK_EQ(ibv_destroy_qp(e->qp), 0);
    CHECK_EQ(ibv_destroy_cq(e->recv_cq), 0);
    e->recv_cq = ibv_cq_ex_to_cq(cq);
    e->qp = create_qp(e);
    e->peer.qpn = e->qp->qp_num;
    bring_to(e, IBV_QPS_RTS);
    return cq;
}

static void deliver(struct end *e, uint64_t id)
{
    struct request r = request(e, IBV_WR_SEND_WITH_IMM, id, 10 + id);
    r.wr.imm_data = 100 + id;
    RECEIVE(e, id, 0, 100);
    POST(e, r);
    EXPECT(e->send_cq, id, SUCCESS);
}

static int start_poll(struct ibv_cq_ex *cq)
{
    return ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0});
}

CASE(completions_are_read_field_by_field, ALONE)
{
    struct end *e = open_end(s, OPTIONS());
    struct ibv_cq_ex *cq =
        receive_into(e, (struct ibv_cq_init_attr_ex){8, .wc_flags = IBV_WC_STANDARD_FLAGS});
    CHECK_EQ(start_poll(cq), ENOENT);
    for (int id = 1; id <= 3; id++)
        deliver(e, id);
    for (int id = 1; id <= 2; id++) {
        CHECK_EQ(id == 1 ? start_poll(cq) : ibv_next_poll(cq), 0);
        CHECK(cq->wr_id == (uint64_t)id && cq->status == IBV_WC_SUCCESS);
        CHECK_EQ(ibv_wc_read_opcode(cq), IBV_WC_RECV);
        CHECK_EQ(ibv_wc_read_byte_len(cq), 10 + id);
        CHECK_EQ(ibv_wc_read_imm_data(cq), 100 + id);
        CHECK_EQ(ibv_wc_read_qp_num(cq), e->qp->qp_num);
        CHECK(ibv_wc_read_wc_flags(cq) & IBV_WC_WITH_IMM);
    }
    ibv_end_poll(cq);
    EXPECT(e->recv_cq, 3, SUCCESS);
}

static uint64_t device_clock(struct end *e)
{
    struct ibv_values_ex values = {IBV_VALUES_MASK_RAW_CLOCK};
    CHECK_EQ(ibv_query_rt_values_ex(e->context, &values), 0);
    return values.raw_clock.tv_nsec;
}

CASE(a_timestamp_is_of_the_completion_and_not_of_the_poll, ALONE, .rxe_differs = "has no clock")
{
    struct end *e = open_end(s, OPTIONS());
    uint64_t stamps =
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
    struct ibv_cq_ex *cq = receive_into(e, (struct ibv_cq_init_attr_ex){8, .wc_flags = stamps});
    uint64_t before = device_clock(e), first_second = time(NULL);
    deliver(e, 1);
    CHECK_EQ(state_of(e->qp), IBV_QPS_RTS);
    uint64_t after = device_clock(e);
    CHECK_EQ(start_poll(cq), 0);
    uint64_t stamp = ibv_wc_read_completion_ts(cq);
    uint64_t second = ibv_wc_read_completion_wallclock_ns(cq) / 1000000000;
    ibv_end_poll(cq);
    CHECK(before < stamp && stamp < after);
    CHECK(first_second - 1 <= second && second <= (uint64_t)time(NULL) + 1);
}

CASE(an_ignored_overrun_loses_the_oldest, ALONE, .rxe_differs = "cannot ignore overruns")
{
    struct end *e = open_end(s, OPTIONS());
    receive_into(e, (struct ibv_cq_init_attr_ex){3, .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
                                                 .flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN});
    for (int id = 0; id < 5; id++)
        deliver(e, id);
    CHECK(no_event_comes(e));
    for (int id = 2; id < 5; id++)
        EXPECT(e->recv_cq, id, SUCCESS);
}

CASE(a_resized_cq_keeps_its_completions, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.cqe = 3));
    for (int id = 0; id < 12; id++) {
        if (id == 3) {
            CHECK_EQ(ibv_resize_cq(e->recv_cq, 1), EINVAL);
            CHECK_EQ(ibv_resize_cq(e->recv_cq, 12), 0);
            CHECK(e->recv_cq->cqe >= 12);
        }
        deliver(e, id);
    }
    for (int id = 0; id < 12; id++)
        EXPECT(e->recv_cq, id, SUCCESS);
}

CASE(a_resized_srq_keeps_its_receives, ALONE, .rxe_differs = "rounds the size up")
{
    struct end *e = connect_ends(s, OPTIONS(.srq = true, .depth = 4));
    for (int id = 0; id < 3; id++) {
        deliver(e, id);
        EXPECT(e->recv_cq, id, SUCCESS);
    }
    for (int id = 0; id < 9; id++) {
        struct ibv_sge halves[] = {exposed_sge(e, 100 * id, 40), exposed_sge(e, 100 * id + 40, 60)};
        if (id == 4) {
            CHECK_EQ(try_receive(e, id, halves, 2), ENOMEM);
            CHECK_EQ(ibv_modify_srq(e->srq, &(struct ibv_srq_attr){3}, IBV_SRQ_MAX_WR), EINVAL);
            CHECK_EQ(ibv_modify_srq(e->srq, &(struct ibv_srq_attr){9}, IBV_SRQ_MAX_WR), 0);
        }
        CHECK_EQ(try_receive(e, id, halves, 2), 0);
    }
    for (int id = 0; id < 9; id++) {
        fill(e->local, 100, id);
        POST(e, request(e, IBV_WR_SEND, id, 100));
        EXPECT(e->send_cq, id, SUCCESS);
        EXPECT(e->recv_cq, id, SUCCESS);
        CHECK_FILLED(e->exposed + 100 * id, 100, id);
    }
}

CASE(a_parent_domain_may_allow_unprotected_memory, ALONE, .rxe_differs = "has no parent domains")
{
    /* Release 44's header lacks the flag. */
    enum { ALLOW_CC_UNPROTECTED_ALLOC = 1 << 2 };
    struct end *e = open_end(s, OPTIONS());
    struct ibv_parent_domain_init_attr attr = {e->pd, .comp_mask = ALLOW_CC_UNPROTECTED_ALLOC};
    struct ibv_pd *parent = ibv_alloc_parent_domain(e->context, &attr);
    CHECK(parent);
    CHECK_EQ(ibv_dealloc_pd(parent), 0);
}

CASE(a_parent_domain_stands_for_its_pd, ALONE, .rxe_differs = "has no parent domains")
{
    struct end *e = open_end(s, OPTIONS());
    struct ibv_td *td = ibv_alloc_td(e->context, &(struct ibv_td_init_attr){0});
    CHECK(td);
    struct end inside = *e;
    CHECK(inside.pd = ibv_alloc_parent_domain(e->context,
                                              &(struct ibv_parent_domain_init_attr){e->pd, td}));
    inside.qp = create_qp(&inside);
    inside.peer.qpn = inside.qp->qp_num;
    bring_to(&inside, IBV_QPS_RTS);
    check_traffic(&inside);

    CHECK_EQ(ibv_dealloc_td(td), EBUSY);
    CHECK_EQ(ibv_dealloc_pd(inside.pd), EBUSY);
    CHECK_EQ(ibv_destroy_qp(inside.qp), 0);
    CHECK_EQ(ibv_dealloc_pd(inside.pd), 0);
    CHECK_EQ(ibv_dealloc_td(td), 0);
}
