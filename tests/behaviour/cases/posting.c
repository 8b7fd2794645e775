/* What a post accepts, and when it gets its slot back. */
#include "end.h"

#define RXE_FREES_EARLY "frees a slot when its request finishes, polled or not"

CASE(receive_in_reset_is_refused, ALONE, .rxe_differs = "does not set bad_wr")
{
    struct end *e = open_end(s, OPTIONS());
    struct ibv_recv_wr wr = {.wr_id = 1}, *bad = NULL;
    CHECK_EQ(ibv_post_recv(e->qp, &wr, &bad), EINVAL);
    CHECK(bad == &wr);
}

CASE(receive_posted_in_init_is_used_from_rtr, PAIRS)
{
    struct end *e = open_end(s, OPTIONS());
    introduce(e);
    move_to(e, IBV_QPS_INIT);
    if (s->responder)
        RECEIVE(e, 1, 0, 8);
    move_to(e, IBV_QPS_RTR);
    meet(s);
    if (s->requester) {
        move_to(e, IBV_QPS_RTS);
        POST(e, request(e, IBV_WR_SEND, 2, 8));
        EXPECT(e->send_cq, 2, SUCCESS);
    } else {
        EXPECT(e->recv_cq, 1, SUCCESS);
        CHECK_EQ(state_of(e->qp), IBV_QPS_RTR);
        if (!rxe_differs("never raises COMM_EST"))
            EXPECT_EVENT(e, COMM_EST, e->qp);
    }
}

CASE(send_before_rts_is_refused, ALONE, .rxe_differs = "answers EINVAL, yet queues the request")
{
    struct end *e = open_end(s, OPTIONS());
    struct ibv_send_wr wr = {.wr_id = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED},
                       *bad;
    for (enum ibv_qp_state next = IBV_QPS_INIT; next <= IBV_QPS_RTS; move_to(e, next++)) {
        bad = NULL;
        CHECK_EQ(ibv_post_send(e->qp, &wr, &bad), ENOMEM);
        CHECK(bad == &wr);
    }
    check_traffic(e);

    move_to(e, IBV_QPS_RESET);
    move_to(e, IBV_QPS_INIT);
    move_to(e, IBV_QPS_ERR);
    CHECK_EQ(ibv_post_send(e->qp, &wr, &bad), ENOMEM);
    CHECK(stays_empty(e->send_cq));
}

CASE(oversized_send_is_refused, ALONE, .rxe_differs = "answers EINVAL")
{
    struct end *e = connect_ends(s, OPTIONS());
    struct ibv_sge sges[e->cap.max_send_sge + 1];
    for (size_t i = 0; i < COUNT(sges); i++)
        sges[i] = exposed_sge(e, i, 1);
    struct ibv_send_wr wr = {.sg_list = sges, .num_sge = COUNT(sges), .opcode = IBV_WR_SEND},
                       *bad = NULL;
    CHECK_EQ(ibv_post_send(e->qp, &wr, &bad), ENOMEM);
    CHECK(bad == &wr);

    struct request r = request(e, IBV_WR_SEND, 1, e->cap.max_inline_data + 1);
    r.wr.send_flags |= IBV_SEND_INLINE;
    CHECK_EQ(try_post(e, r), ENOMEM);
    check_traffic(e);
}

CASE(oversized_receive_is_refused, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS());
    struct ibv_sge sges[e->cap.max_recv_sge + 1];
    for (size_t i = 0; i < COUNT(sges); i++)
        sges[i] = exposed_sge(e, i, 1);
    CHECK_EQ(try_receive(e, 1, sges, COUNT(sges)), EINVAL);
    check_traffic(e);
}

CASE(created_qp_has_at_least_what_was_asked, ALONE)
{
    struct end *e = open_end(s, OPTIONS(.depth = 100));
    CHECK(e->cap.max_send_wr >= 100 && e->cap.max_recv_wr >= 100);
    CHECK(e->cap.max_send_sge >= MAX_SGE && e->cap.max_recv_sge >= MAX_SGE);
    CHECK(e->cap.max_inline_data >= 128);
    CHECK(e->qp->qp_num > 1 && e->qp->qp_num < 0xffffff);
}

CASE(full_send_queue_keeps_the_start_of_a_list, ALONE)
{
    /* With no receive posted, none of the SENDs can finish. */
    struct end *e = connect_ends(s, OPTIONS(.depth = 13));
    uint32_t depth = e->cap.max_send_wr;
    struct ibv_send_wr list[depth + 2], *bad = NULL;
    for (uint32_t i = 0; i < COUNT(list); i++)
        list[i] = (struct ibv_send_wr){i, i + 1 < COUNT(list) ? &list[i + 1] : NULL,
                                       .opcode = IBV_WR_SEND};
    CHECK_EQ(ibv_post_send(e->qp, list, &bad), ENOMEM);
    CHECK(bad == &list[depth]);
    move_to(e, IBV_QPS_ERR);
    for (uint32_t i = 0; i < depth; i++)
        EXPECT(e->send_cq, i, WR_FLUSH_ERR);
    CHECK(stays_empty(e->send_cq));
}

CASE(full_receive_queue_keeps_the_start_of_a_list, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.depth = 13));
    uint32_t depth = e->cap.max_recv_wr;
    struct ibv_recv_wr list[depth + 2], *bad = NULL;
    for (uint32_t i = 0; i < COUNT(list); i++)
        list[i] = (struct ibv_recv_wr){i, i + 1 < COUNT(list) ? &list[i + 1] : NULL};
    CHECK_EQ(ibv_post_recv(e->qp, list, &bad), ENOMEM);
    CHECK(bad == &list[depth]);
    move_to(e, IBV_QPS_ERR);
    for (uint32_t i = 0; i < depth; i++)
        EXPECT(e->recv_cq, i, WR_FLUSH_ERR);
    CHECK(stays_empty(e->recv_cq));
}

/* Fills the send queue with WRITEs, signaling every `period`th, and gives them time to finish. */
static void fill_send_queue(struct end *e, uint32_t period)
{
    for (uint32_t id = 1; id <= e->cap.max_send_wr; id++) {
        struct request r = request(e, IBV_WR_RDMA_WRITE, id, 8);
        POST(e, id % period ? unsignaled(r) : r);
    }
    CHECK(stays_empty(e->recv_cq));
}

static void check_free_slots(struct end *e, int count)
{
    struct request r = unsignaled(request(e, IBV_WR_RDMA_WRITE, 0, 8));
    while (count--)
        POST(e, r);
    CHECK_EQ(try_post(e, r), ENOMEM);
}

CASE(send_slot_is_freed_when_polled, EVERYWHERE, .rxe_differs = RXE_FREES_EARLY)
{
    struct end *e = connect_ends(s, OPTIONS());
    if (s->requester) {
        fill_send_queue(e, 1);
        check_free_slots(e, 0);
        EXPECT(e->send_cq, 1, SUCCESS);
        check_free_slots(e, 1);
    }
}

CASE(one_completion_frees_the_unsignaled_slots_before_it, EVERYWHERE,
     .rxe_differs = RXE_FREES_EARLY)
{
    struct end *e = connect_ends(s, OPTIONS());
    if (s->requester) {
        fill_send_queue(e, 5);
        check_free_slots(e, 0);
        EXPECT(e->send_cq, 5, SUCCESS);
        check_free_slots(e, 5);
    }
}

CASE(never_signaling_fills_the_queue_for_good, EVERYWHERE, .rxe_differs = RXE_FREES_EARLY)
{
    struct end *e = connect_ends(s, OPTIONS());
    if (s->requester) {
        fill_send_queue(e, UINT32_MAX);
        CHECK(stays_empty(e->send_cq));
        check_free_slots(e, 0);
    }
}

CASE(receive_slot_is_freed_when_polled, ALONE, .rxe_differs = RXE_FREES_EARLY)
{
    struct end *e = connect_ends(s, OPTIONS());
    for (uint32_t id = 0; id < e->cap.max_recv_wr; id++)
        RECEIVE(e, id, 0, 8);
    POST(e, request(e, IBV_WR_SEND, 1, 8));
    EXPECT(e->send_cq, 1, SUCCESS);
    CHECK_EQ(try_receive(e, 99, NULL, 0), ENOMEM);
    EXPECT(e->recv_cq, 0, SUCCESS);
    CHECK_EQ(try_receive(e, 99, NULL, 0), 0);
}

CASE(only_signaled_requests_complete, EVERYWHERE)
{
    for (int signal_all = 0; signal_all < 2; signal_all++) {
        struct end *e = connect_ends(s, OPTIONS(.signal_all = signal_all));
        if (!s->requester)
            continue;
        POST(e, unsignaled(request(e, IBV_WR_RDMA_WRITE, 1, 8)));
        POST(e, request(e, IBV_WR_RDMA_WRITE, 2, 8));
        POST(e, unsignaled(request(e, IBV_WR_RDMA_READ, 3, 8)));
        for (int id = 1; id <= 3; id++)
            if (signal_all || id == 2)
                EXPECT(e->send_cq, id, SUCCESS);
        CHECK(stays_empty(e->send_cq));
    }
}

CASE(state_field_changes_only_on_modify_and_query, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.rnr_retry = 0));
    POST(e, request(e, IBV_WR_SEND, 1, 8));
    EXPECT(e->send_cq, 1, RNR_RETRY_EXC_ERR);
    CHECK_EQ(e->qp->state, IBV_QPS_RTS);
    CHECK_EQ(state_of(e->qp), IBV_QPS_ERR);
    CHECK_EQ(e->qp->state, IBV_QPS_ERR);
}
