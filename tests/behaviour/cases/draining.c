/* SQD: requests that have begun go on, and the others wait. */
#include "end.h"

static void drain(struct end *e)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
    CHECK_EQ(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY), 0);
}

static void resume(struct end *e)
{
    CHECK_EQ(ibv_modify_qp(e->qp, &(struct ibv_qp_attr){IBV_QPS_RTS}, IBV_QP_STATE), 0);
}

static bool is_draining(struct end *e)
{
    struct ibv_qp_attr attr;
    CHECK_EQ(ibv_query_qp(e->qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}), 0);
    return attr.sq_draining;
}

CASE(a_begun_send_finishes_and_the_next_waits, EVERYWHERE, .rxe_differs = "does not drain a retry")
{
    struct end *e = connect_ends(s, OPTIONS());
    if (s->requester) {
        POST(e, request(e, IBV_WR_SEND, 1, 8));
        drain(e);
        POST(e, request(e, IBV_WR_SEND, 2, 8));
        CHECK(no_event_comes(e) && is_draining(e));
        CHECK_EQ(ibv_modify_qp(e->qp, &(struct ibv_qp_attr){IBV_QPS_SQD}, IBV_QP_STATE), EINVAL);
    }
    meet(s);
    for (int id = 1; s->responder && id <= 2; id++)
        RECEIVE(e, id, 0, 8);
    if (s->requester) {
        EXPECT(e->send_cq, 1, SUCCESS);
        EXPECT_EVENT(e, SQ_DRAINED, e->qp);
        CHECK(stays_empty(e->send_cq) && !is_draining(e));
        resume(e);
        EXPECT(e->send_cq, 2, SUCCESS);
    }
    for (int id = 1; s->responder && id <= 2; id++)
        EXPECT(e->recv_cq, id, SUCCESS);
}

CASE(every_type_holds_its_sends_and_still_receives, PAIRS,
     .rxe_differs = "raises no event when idle")
{
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= IBV_QPT_UD; type++) {
        struct end *e = connect_ends(s, OPTIONS(.type = type));
        RECEIVE(e, 1, 0, 100);
        if (s->requester) {
            drain(e);
            EXPECT_EVENT(e, SQ_DRAINED, e->qp);
        }
        meet(s);
        POST(e, request(e, IBV_WR_SEND, 2, 8));
        if (s->requester) {
            EXPECT(e->recv_cq, 1, SUCCESS);
            CHECK(stays_empty(e->send_cq));
            resume(e);
        } else {
            EXPECT(e->recv_cq, 1, SUCCESS);
        }
        EXPECT(e->send_cq, 2, SUCCESS);
    }
}

CASE(the_connection_outlasts_new_settings, EVERYWHERE, .rxe_differs = "drains in the background")
{
    struct end *e = connect_ends(s, OPTIONS());
    check_traffic(e);
    meet(s);
    move_to(e, IBV_QPS_SQD);
    struct ibv_qp_attr attr = attributes_for(e, IBV_QPS_SQD);
    CHECK_EQ(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_TIMEOUT), 0);
    resume(e);
    CHECK(no_event_comes(e));
    check_traffic(e);
}
