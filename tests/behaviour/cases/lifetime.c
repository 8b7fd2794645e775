/* When an object can be destroyed, and what destroying it waits for. */
#include "end.h"

#include <dirent.h>

CASE(objects_in_use_are_busy_and_stay_usable, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.srq = true, .channel = true));
    CHECK_EQ(ibv_dealloc_pd(e->pd), EBUSY);
    CHECK_EQ(ibv_destroy_cq(e->send_cq), EBUSY);
    CHECK_EQ(ibv_destroy_cq(e->recv_cq), EBUSY);
    CHECK_EQ(ibv_destroy_srq(e->srq), EBUSY);
    CHECK_EQ(ibv_destroy_comp_channel(e->channel), EBUSY);
    check_traffic(e);
}

#define CHECK_HOLDS_PD(create, destroy)               \
    do {                                              \
        struct ibv_pd *pd = ibv_alloc_pd(e->context); \
        void *object = create;                        \
        CHECK(object);                                \
        CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);          \
        CHECK_EQ(destroy(object), 0);                 \
        CHECK_EQ(ibv_dealloc_pd(pd), 0);              \
    } while (0)

CASE(each_kind_of_object_holds_its_pd, ALONE)
{
    struct end *e = open_end(s, OPTIONS());
    struct ibv_ah_attr path = attributes_for(e, IBV_QPS_RTR).ah_attr;
    struct ibv_srq_init_attr srq = {.attr = {1, 1}};
    struct ibv_qp_init_attr qp = {NULL, e->send_cq, e->recv_cq, .cap = {1, 1, 1, 1},
                                  .qp_type = IBV_QPT_RC};
    CHECK_HOLDS_PD(ibv_reg_mr(pd, e->local, 8, 0), ibv_dereg_mr);
    CHECK_HOLDS_PD(ibv_create_ah(pd, &path), ibv_destroy_ah);
    CHECK_HOLDS_PD(ibv_create_srq(pd, &srq), ibv_destroy_srq);
    CHECK_HOLDS_PD(ibv_create_qp(pd, &qp), ibv_destroy_qp);
}

CASE(region_named_by_a_posted_request_is_not_busy, ALONE,
     .rxe_differs = "gives the receive LOC_QP_OP_ERR")
{
    struct end *e = connect_ends(s, OPTIONS());
    RECEIVE(e, 1, 0, 8);
    CHECK_EQ(ibv_dereg_mr(e->exposed_mr), 0);
    e->exposed_mr = NULL;
    fill(e->local, 8, 1);
    POST(e, request(e, IBV_WR_SEND, 1, 8));
    EXPECT(e->recv_cq, 1, LOC_PROT_ERR);
    CHECK(is_zero(e->exposed, 8));
}

CASE(address_handle_named_by_a_posted_request_is_not_busy, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UD));
    POST(e, request(e, IBV_WR_SEND, 1, 8));
    CHECK_EQ(ibv_destroy_ah(e->ah), 0);
    e->ah = NULL;
    CHECK_EQ(NEXT_COMPLETION(e->send_cq).wr_id, 1);
}

static int destroy_qp(void *qp) { return ibv_destroy_qp(qp); }
static int destroy_cq(void *cq) { return ibv_destroy_cq(cq); }
static int destroy_srq(void *srq) { return ibv_destroy_srq(srq); }

static void drop_qp(struct end *e)
{
    CHECK_EQ(ibv_destroy_qp(e->qp), 0);
    e->qp = NULL;
}

static void check_waits_for_ack(int (*destroy)(void *), void *object, struct ibv_async_event event)
{
    struct background *call = start_background(destroy, object);
    CHECK(still_blocked(call));
    ibv_ack_async_event(&event);
    CHECK_EQ(finish_background(call), 0);
}

CASE(destroy_qp_waits_for_its_event_to_be_acked, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.srq = true));
    move_to(e, IBV_QPS_ERR);
    check_waits_for_ack(destroy_qp, e->qp, TAKE_EVENT(e, QP_LAST_WQE_REACHED, e->qp));
    e->qp = NULL;
}

CASE(destroy_srq_waits_for_its_event_to_be_acked, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.srq = true));
    RECEIVE(e, 1, 0, 8);
    CHECK_EQ(ibv_modify_srq(e->srq, &(struct ibv_srq_attr){.srq_limit = 1}, IBV_SRQ_LIMIT), 0);
    POST(e, request(e, IBV_WR_SEND, 1, 8));
    struct ibv_async_event event = TAKE_EVENT(e, SRQ_LIMIT_REACHED, e->srq);
    drop_qp(e);
    check_waits_for_ack(destroy_srq, e->srq, event);
    e->srq = NULL;
}

CASE(destroy_cq_waits_for_its_error_to_be_acked, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.cqe = 1));
    POST(e, request(e, IBV_WR_RDMA_WRITE, 1, 8));
    POST(e, request(e, IBV_WR_RDMA_WRITE, 2, 8));
    struct ibv_async_event event = TAKE_EVENT(e, CQ_ERR, e->send_cq);
    drop_qp(e);
    check_waits_for_ack(destroy_cq, e->send_cq, event);
    e->send_cq = NULL;
}

static void notify_send_cq(struct end *e)
{
    CHECK_EQ(ibv_req_notify_cq(e->send_cq, 0), 0);
    POST(e, request(e, IBV_WR_RDMA_WRITE, 1, 8));
    CHECK(readable_within(e->channel->fd, PATIENCE_MS));
    EXPECT(e->send_cq, 1, SUCCESS);
}

CASE(destroy_cq_waits_for_every_notification_to_be_acked, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.channel = true));
    struct ibv_cq *cq;
    void *cq_context;
    for (int n = 0; n < 3; n++) {
        notify_send_cq(e);
        CHECK_EQ(ibv_get_cq_event(e->channel, &cq, &cq_context), 0);
    }
    drop_qp(e);
    struct background *call = start_background(destroy_cq, cq);
    ibv_ack_cq_events(cq, 2);
    CHECK(still_blocked(call));
    ibv_ack_cq_events(cq, 1);
    CHECK_EQ(finish_background(call), 0);
    e->send_cq = NULL;
}

CASE(the_structs_count_users_and_acknowledgements, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.srq = true, .channel = true));
    struct ibv_cq *cq;
    void *cq_context;
    notify_send_cq(e);
    CHECK_EQ(ibv_get_cq_event(e->channel, &cq, &cq_context), 0);
    ibv_ack_cq_events(cq, 1);
    CHECK_EQ(cq->comp_events_completed, 1);

    move_to(e, IBV_QPS_ERR);
    EXPECT_EVENT(e, QP_LAST_WQE_REACHED, e->qp);
    CHECK_EQ(e->qp->events_completed, 1);

    CHECK_EQ(e->channel->refcnt, 2);
    CHECK_EQ(ibv_destroy_cq(e->send_cq), EBUSY);
    drop_qp(e);
    CHECK_EQ(ibv_destroy_cq(e->send_cq), 0);
    e->send_cq = NULL;
    CHECK_EQ(e->channel->refcnt, 1);
}

CASE(destroy_drops_unread_events, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.srq = true, .channel = true));
    notify_send_cq(e);
    move_to(e, IBV_QPS_ERR);
    CHECK(readable_within(e->context->async_fd, PATIENCE_MS));
    drop_qp(e);
    CHECK(!readable_within(e->context->async_fd, 0));
    CHECK_EQ(ibv_destroy_cq(e->send_cq), 0);
    e->send_cq = NULL;
    CHECK(!readable_within(e->channel->fd, 0));
}

CASE(closing_the_device_takes_its_objects_with_it, PAIRS,
     .rxe_differs = "the queues stay mapped, which keeps the context alive")
{
    struct end *e = connect_ends(s, OPTIONS(.srq = true, .timeout = 15, .retry_cnt = 1));
    if (s->responder) {
        CHECK_EQ(ibv_close_device(e->context), 0);
        *e = (struct end){s, e->options, .local = e->local, .exposed = e->exposed};
    }
    meet(s);
    if (s->requester) {
        POST(e, request(e, IBV_WR_RDMA_WRITE, 1, 8));
        EXPECT(e->send_cq, 1, RETRY_EXC_ERR);
    }
}

static int entries_in(const char *path)
{
    int count = 0;
    DIR *folder = opendir(path);
    CHECK(folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

CASE(qps_cost_no_descriptors_or_threads, PROCESSES)
{
    struct end *e = connect_ends(s, OPTIONS());
    check_traffic(e);
    int descriptors = entries_in("/proc/self/fd"), threads = entries_in("/proc/self/task");
    for (int n = 0; n < 100; n++)
        check_traffic(connect_ends(s, OPTIONS(.context = e->context)));
    CHECK_EQ(entries_in("/proc/self/fd"), descriptors);
    CHECK_EQ(entries_in("/proc/self/task"), threads);
}
