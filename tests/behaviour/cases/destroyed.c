/* Calls on what has been destroyed or acknowledged a moment ago. */
#include "cm.h"
#include "end.h"

#define FREED_ON_LINUX .not_on_rxe = "rdma-core would use freed memory"

CASE(a_second_destroy_is_refused, ALONE, FREED_ON_LINUX)
{
    struct end *e = connect_ends(s, OPTIONS());
    struct ibv_qp *qp = create_qp(e);
    struct ibv_pd *pd = ibv_alloc_pd(e->context);
    CHECK_EQ(ibv_destroy_qp(qp), 0);
    CHECK_EQ(ibv_dealloc_pd(pd), 0);

    /* The allocator would gladly give these the same addresses. */
    struct ibv_qp *next_qp = create_qp(e);
    struct ibv_pd *next_pd = ibv_alloc_pd(e->context);
    CHECK_EQ(ibv_destroy_qp(qp), EINVAL);
    CHECK_EQ(ibv_dealloc_pd(pd), EINVAL);
    CHECK_FAILS(ibv_reg_mr(pd, e->local, 8, 0), NULL, EINVAL);
    CHECK_EQ(ibv_destroy_qp(next_qp), 0);
    CHECK_EQ(ibv_dealloc_pd(next_pd), 0);
    check_traffic(e);
}

CASE(a_closed_context_and_its_objects_are_refused, ALONE, FREED_ON_LINUX)
{
    struct ibv_context *context = open_device(s);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    CHECK_EQ(ibv_close_device(context), 0);
    CHECK_FAILS(ibv_close_device(context), -1, EINVAL);
    CHECK_FAILS(ibv_alloc_pd(context), NULL, EINVAL);
    CHECK_EQ(ibv_dealloc_pd(pd), EINVAL);
}

CASE(a_second_acknowledgement_or_destroy_of_an_id_is_refused, ALONE, FREED_ON_LINUX)
{
    struct rdma_event_channel *channel = open_channel(s);
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
    CHECK_EQ(rdma_resolve_addr(id, NULL, ADDRESS(s->address, 7), PATIENCE_MS), 0);
    struct rdma_cm_event *first = TAKE_CM(channel, ADDR_RESOLVED, 0);
    CHECK_EQ(rdma_ack_cm_event(first), 0);

    CHECK_EQ(rdma_resolve_route(id, PATIENCE_MS), 0);
    struct rdma_cm_event *second = TAKE_CM(channel, ROUTE_RESOLVED, 0);
    CHECK_FAILS(rdma_ack_cm_event(first), -1, EINVAL);
    CHECK_EQ(rdma_ack_cm_event(second), 0);

    CHECK_EQ(rdma_destroy_id(id), 0);
    CHECK_FAILS(rdma_destroy_id(id), -1, EINVAL);
}
