/* Shared receive queues. */
#include "end.h"

static void send_one(struct end *e, uint64_t receive_id)
{
    meet(e->side);
    if (e->side->requester) {
        POST(e, request(e, IBV_WR_SEND, 1, 8));
        EXPECT(e->send_cq, 1, SUCCESS);
    }
    if (e->side->responder)
        CHECK_EQ(EXPECT(e->recv_cq, receive_id, SUCCESS).qp_num, e->qp->qp_num);
}

static struct ibv_srq_attr attributes_of(struct ibv_srq *srq)
{
    struct ibv_srq_attr attr;
    CHECK_EQ(ibv_query_srq(srq, &attr), 0);
    return attr;
}

CASE(serves_every_type_of_qp, EVERYWHERE)
{
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= IBV_QPT_UD; type++)
        check_traffic(connect_ends(s, OPTIONS(.type = type, .srq = true)));
}

CASE(qps_take_receives_in_turn, EVERYWHERE)
{
    const size_t size = 200 * KiB;
    struct end *e = connect_ends(s, OPTIONS(.srq = true, .size = 6 * size));
    struct end second = *e, *ends[] = {e, &second};
    second.qp = create_qp(e);
    second.mine.qpn = second.qp->qp_num;
    introduce(&second);
    bring_to(&second, IBV_QPS_RTS);
    for (int id = 0; id < 6; id++)
        RECEIVE(e, id, id * size, size);
    meet(s);
    /* Both QPs send at once, so their fragments may interleave. */
    for (int id = 0; s->requester && id < 6; id++) {
        struct request r = request(e, IBV_WR_SEND, id, size - id);
        r.sge[0].addr += id * size;
        fill(e->local + id * size, size - id, id);
        POST(ends[id % 2], r);
    }
    for (unsigned n = 0, next[] = {0, 1}; s->responder && n < 6; n++) {
        struct ibv_wc wc = NEXT_COMPLETION(e->recv_cq);
        unsigned *id = &next[wc.qp_num == second.qp->qp_num];
        CHECK_EQ(wc.status, IBV_WC_SUCCESS);
        CHECK_EQ(wc.byte_len, size - *id);
        *id += 2;
        CHECK_FILLED(e->exposed + wc.wr_id * size, wc.byte_len, *id - 2);
    }
    meet(s);
    CHECK_EQ(ibv_destroy_qp(second.qp), 0);
}

CASE(empty_queue_makes_the_sender_wait, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS(.srq = true));
    if (s->requester) {
        POST(e, request(e, IBV_WR_SEND, 1, 8));
        CHECK(stays_empty(e->send_cq));
    }
    meet(s);
    if (s->responder) {
        RECEIVE(e, 2, 0, 8);
        EXPECT(e->recv_cq, 2, SUCCESS);
    }
    if (s->requester)
        EXPECT(e->send_cq, 1, SUCCESS);
}

CASE(holds_what_it_reports, ALONE)
{
    struct end *e = open_end(s, OPTIONS(.srq = true, .depth = 13));
    struct ibv_srq_attr attr = attributes_of(e->srq);
    CHECK(attr.max_wr >= 13 && attr.max_sge >= MAX_SGE && attr.srq_limit == 0);
    struct ibv_sge sges[attr.max_sge + 1];
    memset(sges, 0, sizeof sges);
    CHECK_EQ(try_receive(e, 0, sges, COUNT(sges)), EINVAL);
    for (uint32_t id = 0; id < attr.max_wr; id++)
        RECEIVE(e, id, 0, 8);
    CHECK_EQ(try_receive(e, 0, NULL, 0), ENOMEM);
    attr.srq_limit = attr.max_wr + 1;
    CHECK_EQ(ibv_modify_srq(e->srq, &attr, IBV_SRQ_LIMIT), EINVAL);
}

CASE(its_qp_has_no_receive_queue, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.srq = true));
    struct ibv_recv_wr wr = {.wr_id = 1}, *bad;
    CHECK_EQ(ibv_post_recv(e->qp, &wr, &bad), EINVAL);
}

CASE(limit_fires_once_and_disarms, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS(.srq = true));
    for (int id = 0; id < 6; id++)
        RECEIVE(e, id, 0, 8);
    CHECK_EQ(ibv_modify_srq(e->srq, &(struct ibv_srq_attr){.srq_limit = 4}, IBV_SRQ_LIMIT), 0);
    send_one(e, 0);
    send_one(e, 1);
    CHECK(no_event_comes(e));
    CHECK_EQ(attributes_of(e->srq).srq_limit, 4);
    send_one(e, 2);
    if (s->responder) {
        EXPECT_EVENT(e, SRQ_LIMIT_REACHED, e->srq);
        CHECK_EQ(attributes_of(e->srq).srq_limit, 0);
    }
    send_one(e, 3);
    CHECK(no_event_comes(e));
}

CASE(err_raises_last_wqe_and_leaves_the_receives, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS(.srq = true));
    RECEIVE(e, 1, 0, 8);
    RECEIVE(e, 2, 0, 8);
    send_one(e, 1);
    meet(s);
    move_to(e, IBV_QPS_ERR);
    EXPECT_EVENT(e, QP_LAST_WQE_REACHED, e->qp);
    CHECK(stays_empty(e->recv_cq));
    if (!rxe_differs("repeats the event")) {
        move_to(e, IBV_QPS_ERR);
        CHECK(no_event_comes(e));
    }
    move_to(e, IBV_QPS_RESET);
    bring_to(e, IBV_QPS_RTS);
    send_one(e, 2);
}
