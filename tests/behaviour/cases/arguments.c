/* Null and out-of-range arguments. Each call fails in its own convention, and nothing is harmed. */
#include "end.h"

#include <dlfcn.h>

#define CRASHES_RDMA_CORE "rdma-core does not check for null"

#define REFUSED(call) CHECK_EQ(call, EINVAL)
#define REFUSED_WITH_NULL(call) CHECK_FAILS(call, NULL, EINVAL)
#define REFUSED_WITH_MINUS_ONE(call) CHECK_FAILS(call, -1, EINVAL)

CASE(rereg_tells_a_bad_argument_from_the_devices_refusal, ALONE)
{
    struct end *e = open_end(s, OPTIONS());
    struct ibv_mr *mr = e->exposed_mr;
    const int move = IBV_REREG_MR_CHANGE_TRANSLATION, permit = IBV_REREG_MR_CHANGE_ACCESS;
    CHECK_EQ(ibv_rereg_mr(mr, 1 << 20, NULL, NULL, 0, 0), IBV_REREG_MR_ERR_INPUT);
    CHECK_EQ(ibv_rereg_mr(mr, move, NULL, e->local, 0, 0), IBV_REREG_MR_ERR_INPUT);
    CHECK_EQ(ibv_rereg_mr(mr, move, NULL, e->local, 8, FULL_ACCESS), IBV_REREG_MR_ERR_INPUT);

    CHECK_EQ(ibv_rereg_mr(mr, 0, NULL, NULL, 0, 0), IBV_REREG_MR_ERR_CMD);
    CHECK_EQ(ibv_rereg_mr(mr, permit, NULL, NULL, 0, IBV_ACCESS_REMOTE_WRITE),
             IBV_REREG_MR_ERR_CMD);
    CHECK_EQ(ibv_rereg_mr(mr, move, NULL, (void *)8, 8, 0), IBV_REREG_MR_ERR_CMD);
}

CASE(null_objects, ALONE, .not_on_rxe = CRASHES_RDMA_CORE)
{
    struct end *e = connect_ends(s, OPTIONS());
    struct ibv_qp_attr attr = attributes_for(e, IBV_QPS_ERR);
    struct ibv_qp_init_attr init = {NULL, e->send_cq, e->recv_cq, .cap = e->cap,
                                    .qp_type = IBV_QPT_RC};
    struct ibv_srq_init_attr srq = {.attr = {1, 1}};
    struct ibv_wc wc = {.wc_flags = IBV_WC_GRH};
    void *out = e->local;

    REFUSED_WITH_NULL(ibv_get_device_name(NULL));
    CHECK_FAILS(ibv_get_device_guid(NULL), 0, EINVAL);
    CHECK_EQ(ibv_get_device_index(NULL), -1);
    REFUSED_WITH_NULL(ibv_open_device(NULL));
    REFUSED_WITH_MINUS_ONE(ibv_close_device(NULL));
    REFUSED(ibv_query_device(NULL, out));
    REFUSED((ibv_query_port)(NULL, 1, out));
    REFUSED_WITH_MINUS_ONE(ibv_query_gid(NULL, 1, 0, out));
    REFUSED(ibv_query_gid_ex(NULL, 1, 0, out, 0));
    CHECK_EQ(ibv_query_gid_table(NULL, out, 8, 0), -EINVAL);
    REFUSED_WITH_MINUS_ONE(ibv_query_pkey(NULL, 1, 0, out));
    REFUSED_WITH_MINUS_ONE(ibv_get_pkey_index(NULL, 1, 0xffff));
    REFUSED_WITH_MINUS_ONE(ibv_get_async_event(NULL, out));
    REFUSED_WITH_NULL(ibv_alloc_pd(NULL));
    REFUSED(ibv_dealloc_pd(NULL));
    REFUSED_WITH_NULL(ibv_reg_mr(NULL, out, 8, 0));
    REFUSED_WITH_NULL(ibv_reg_mr_iova(NULL, out, 8, 0, 0));
    REFUSED_WITH_NULL(ibv_reg_mr_iova2(NULL, out, 8, 0, 0));
    REFUSED(ibv_dereg_mr(NULL));
    REFUSED_WITH_NULL(ibv_create_comp_channel(NULL));
    REFUSED(ibv_destroy_comp_channel(NULL));
    REFUSED_WITH_NULL(ibv_create_cq(NULL, 1, NULL, NULL, 0));
    REFUSED(ibv_destroy_cq(NULL));
    REFUSED_WITH_MINUS_ONE(ibv_get_cq_event(NULL, out, out));
    REFUSED_WITH_NULL(ibv_create_srq(NULL, &srq));
    REFUSED(ibv_modify_srq(NULL, &srq.attr, IBV_SRQ_LIMIT));
    REFUSED(ibv_query_srq(NULL, out));
    REFUSED(ibv_destroy_srq(NULL));
    REFUSED_WITH_NULL(ibv_create_qp(NULL, &init));
    REFUSED(ibv_modify_qp(NULL, &attr, IBV_QP_STATE));
    REFUSED(ibv_query_qp(NULL, &attr, IBV_QP_STATE, &init));
    CHECK_EQ(ibv_query_qp_data_in_order(NULL, IBV_WR_SEND, 0), 0);
    REFUSED(ibv_destroy_qp(NULL));
    REFUSED_WITH_NULL(ibv_create_ah(NULL, &attr.ah_attr));
    REFUSED_WITH_NULL(ibv_create_ah_from_wc(NULL, &wc, out, 1));
    REFUSED_WITH_MINUS_ONE(ibv_init_ah_from_wc(NULL, 1, &wc, out, &attr.ah_attr));
    REFUSED(ibv_destroy_ah(NULL));
    ibv_free_device_list(NULL);
    ibv_ack_async_event(NULL);
    ibv_ack_cq_events(NULL, 1);

    /* The header's own wrappers would read through the null pointer. */
    const struct ibv_context_ops *ops = &e->context->ops;
    CHECK(ops->poll_cq(NULL, 1, &wc) < 0);
    REFUSED(ops->req_notify_cq(NULL, 0));
    REFUSED(ops->post_send(NULL, &(struct ibv_send_wr){0}, out));
    REFUSED(ops->post_recv(NULL, &(struct ibv_recv_wr){0}, out));
    REFUSED(ops->post_srq_recv(NULL, &(struct ibv_recv_wr){0}, out));
    check_traffic(e);
}

CASE(null_attributes_and_results, ALONE, .not_on_rxe = CRASHES_RDMA_CORE)
{
    struct end *e = connect_ends(s, OPTIONS(.srq = true, .channel = true));
    struct ibv_wc wc = {.wc_flags = IBV_WC_GRH};
    void *out = e->local;

    REFUSED(ibv_query_device(e->context, NULL));
    REFUSED((ibv_query_port)(e->context, 1, NULL));
    REFUSED_WITH_MINUS_ONE(ibv_query_gid(e->context, 1, 0, NULL));
    REFUSED(ibv_query_gid_ex(e->context, 1, 0, NULL, 0));
    CHECK_EQ(ibv_query_gid_table(e->context, NULL, 8, 0), -EINVAL);
    REFUSED_WITH_MINUS_ONE(ibv_query_pkey(e->context, 1, 0, NULL));
    REFUSED_WITH_MINUS_ONE(ibv_get_async_event(e->context, NULL));
    REFUSED_WITH_MINUS_ONE(ibv_get_cq_event(e->channel, NULL, out));
    REFUSED_WITH_MINUS_ONE(ibv_get_cq_event(e->channel, out, NULL));
    CHECK(ibv_poll_cq(e->send_cq, 1, NULL) < 0);
    REFUSED_WITH_NULL(ibv_create_srq(e->pd, NULL));
    REFUSED(ibv_modify_srq(e->srq, NULL, IBV_SRQ_LIMIT));
    REFUSED(ibv_query_srq(e->srq, NULL));
    REFUSED_WITH_NULL(ibv_create_qp(e->pd, NULL));
    REFUSED_WITH_NULL(ibv_create_qp(
        e->pd, (&(struct ibv_qp_init_attr){.send_cq = e->send_cq, .qp_type = IBV_QPT_RC})));
    REFUSED_WITH_NULL(ibv_create_qp(
        e->pd, (&(struct ibv_qp_init_attr){.recv_cq = e->recv_cq, .qp_type = IBV_QPT_RC})));
    REFUSED(ibv_modify_qp(e->qp, NULL, IBV_QP_STATE));
    REFUSED(ibv_query_qp(e->qp, NULL, IBV_QP_STATE, out));
    REFUSED(ibv_query_qp(e->qp, out, IBV_QP_STATE, NULL));
    REFUSED_WITH_NULL(ibv_create_ah(e->pd, NULL));
    REFUSED_WITH_NULL(ibv_create_ah_from_wc(e->pd, NULL, out, 1));
    REFUSED_WITH_NULL(ibv_create_ah_from_wc(e->pd, &wc, NULL, 1));
    REFUSED_WITH_MINUS_ONE(ibv_init_ah_from_wc(e->context, 1, &wc, out, NULL));
    check_traffic(e);
}

CASE(malformed_requests, ALONE, .not_on_rxe = CRASHES_RDMA_CORE)
{
    struct end *e = connect_ends(s, OPTIONS());
    struct ibv_send_wr send = {.num_sge = 1, .opcode = IBV_WR_SEND}, *bad_send;
    struct ibv_recv_wr receive = {.num_sge = 1}, *bad_receive;
    REFUSED(ibv_post_send(e->qp, &send, &bad_send));
    REFUSED(ibv_post_send(e->qp, &send, NULL));
    REFUSED(ibv_post_recv(e->qp, &receive, &bad_receive));
    REFUSED(ibv_post_recv(e->qp, &receive, NULL));
    REFUSED(try_receive(e, 1, (struct ibv_sge[]){exposed_sge(e, 0, 8)}, -1));

    struct request r = request(e, IBV_WR_SEND, 1, 8);
    r.wr.num_sge = -1;
    CHECK(try_post(e, r) != 0);
    REFUSED(try_post(e, request(e, 99, 1, 8)));
    r = request(e, IBV_WR_RDMA_READ, 1, 8);
    r.wr.send_flags |= IBV_SEND_INLINE;
    REFUSED(try_post(e, r));
    r = request(e, IBV_WR_SEND, 1, 8);
    r.wr.send_flags |= IBV_SEND_INLINE;
    r.sge[0].addr = 0;
    CHECK_EQ(try_post(e, r), EFAULT);
    check_traffic(e);

    struct end *ud = connect_ends(s, OPTIONS(.type = IBV_QPT_UD));
    r = request(ud, IBV_WR_SEND, 1, 8);
    r.wr.wr.ud.ah = NULL;
    REFUSED(try_post(ud, r));
    check_traffic(ud);
}

CASE(numbers_out_of_range, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS());
    void *out = e->local;
    for (int port = 0; port <= 2; port += 2) {
        struct ibv_ah_attr path = attributes_for(e, IBV_QPS_RTR).ah_attr;
        path.port_num = port;
        REFUSED(ibv_query_port(e->context, port, out));
        REFUSED(ibv_query_gid_ex(e->context, port, 0, out, 0));
        CHECK_EQ(ibv_query_gid(e->context, port, 0, out), -1);
        CHECK_EQ(ibv_query_pkey(e->context, port, 0, out), -1);
        REFUSED_WITH_NULL(ibv_create_ah(e->pd, &path));
    }
    CHECK_EQ(ibv_query_gid(e->context, 1, -1, out), -1);
    REFUSED(ibv_query_gid_ex(e->context, 1, 0, out, 1));
    REFUSED_WITH_NULL(ibv_create_cq(e->context, 0, NULL, NULL, 0));
    REFUSED_WITH_NULL(ibv_create_cq(e->context, -1, NULL, NULL, 0));
    REFUSED_WITH_NULL(ibv_create_cq(e->context, 1, NULL, NULL, -1));
    REFUSED_WITH_NULL(ibv_create_cq(e->context, 1, NULL, NULL, e->context->num_comp_vectors));
    REFUSED_WITH_NULL(ibv_create_srq(e->pd, &(struct ibv_srq_init_attr){0}));
    CHECK(ibv_poll_cq(e->send_cq, -1, out) <= 0);

    struct ibv_qp_init_attr init = {NULL, e->send_cq, e->recv_cq, .cap = e->cap, .qp_type = 77};
    REFUSED_WITH_NULL(ibv_create_qp(e->pd, &init));
    init.qp_type = IBV_QPT_RC;
    init.cap.max_inline_data = 1 << 20;
    REFUSED_WITH_NULL(ibv_create_qp(e->pd, &init));
    check_traffic(e);
}

CASE(objects_of_another_context, ALONE, .rxe_differs = "looks the handle up in the wrong context")
{
    struct end *e = open_end(s, OPTIONS(.srq = true, .channel = true)),
               *other = open_end(s, OPTIONS());
    struct ibv_qp_init_attr init = {NULL, e->send_cq, e->recv_cq, .cap = other->cap,
                                    .qp_type = IBV_QPT_RC};
    REFUSED_WITH_NULL(ibv_create_qp(other->pd, &init));
    init = (struct ibv_qp_init_attr){NULL,   other->send_cq, other->recv_cq,
                                     e->srq, other->cap,     IBV_QPT_RC};
    REFUSED_WITH_NULL(ibv_create_qp(other->pd, &init));
}

CASE(calls_that_are_not_built_say_so, ALONE, .not_on_rxe = "has them")
{
    struct end *e = open_end(s, OPTIONS());
    CHECK_FAILS(ibv_reg_dmabuf_mr(e->pd, 0, 8, 0, -1, 0), NULL, EOPNOTSUPP);
    CHECK_EQ(ibv_query_ece(e->qp, &(struct ibv_ece){0}), EOPNOTSUPP);
    struct ibv_qp_init_attr init = {NULL, e->send_cq, e->recv_cq, .cap = e->cap,
                                    .qp_type = IBV_QPT_RAW_PACKET};
    CHECK_FAILS(ibv_create_qp(e->pd, &init), NULL, EOPNOTSUPP);

    int (*rsocket)(int, int, int) = dlvsym(RTLD_DEFAULT, "rsocket", "RDMACM_1.0");
    void *(*superseded)(struct ibv_context *) = dlvsym(RTLD_DEFAULT, "ibv_alloc_pd", "IBVERBS_1.0");
    CHECK(rsocket && superseded);
    CHECK_FAILS(rsocket(0, 0, 0), -1, EOPNOTSUPP);
    CHECK_FAILS(superseded(e->context), NULL, EOPNOTSUPP);
}
