/* Mistakes that `examples/` lacks, and correct code that looks like them. The argument picks one.
 */
#include <rdma/rdma_cma.h>

#include "../../examples/chaos/chaos.h"

static void destroys_ah_early(struct loopback *l)
{
    struct end end = make_end(l->pd, IBV_QPT_UD);
    NEED(!move(&end, IBV_QPS_INIT, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    NEED(!move(&end, IBV_QPS_RTR, IBV_QP_STATE));
    NEED(!move(&end, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN));
    struct ibv_send_wr wr = request(l, IBV_WR_SEND);
    NEED(wr.wr.ud.ah = ibv_create_ah(l->pd, &end.attr.ah_attr));
    wr.wr.ud.remote_qpn = end.qp->qp_num + 1;
    NEED(!post(&end, wr, sge_of(&end, 8)) && !ibv_destroy_ah(wr.wr.ud.ah));
    complete(&end);
    close_end(&end);
}

static void uses_acknowledged_event(struct loopback *l)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct rdma_cm_event *event;
    struct rdma_cm_id *id;
    NEED(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    NEED(!rdma_resolve_addr(id, NULL, (void *)&address, 2000));
    NEED(!rdma_get_cm_event(channel, &event) && !rdma_ack_cm_event(event));
    CHECK(rdma_resolve_route(event->id, 2000) == -1);
    NEED(!rdma_destroy_id(id));
    rdma_destroy_event_channel(channel);
}

static void destroys_again_much_later(struct loopback *l)
{
    struct ibv_pd *first = ibv_alloc_pd(l->context);
    NEED(!ibv_dealloc_pd(first));
    for (int i = 0; i < 1000; i++)
        NEED(!ibv_dealloc_pd(ibv_alloc_pd(l->context)));
    CHECK(ibv_dealloc_pd(first) == EINVAL);
}

static void *post_a_receive(void *end)
{
    receive(end, 8);
    return NULL;
}

/* The second thread comes while the first is building a request on another QP of the domain. */
static void share_thread_domain(struct loopback *l, int takes_turns)
{
    struct ibv_td *td = ibv_alloc_td(l->context, &(struct ibv_td_init_attr){0});
    struct ibv_pd *parent =
        ibv_alloc_parent_domain(l->context, &(struct ibv_parent_domain_init_attr){l->pd, td});
    struct end end = make_end(parent, IBV_QPT_RC);
    struct ibv_qp_init_attr_ex init = {.send_cq = end.cq,
                                       .recv_cq = end.cq,
                                       .cap = {1, 1, 1, 1},
                                       .qp_type = IBV_QPT_RC,
                                       .comp_mask =
                                           IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                       .pd = parent,
                                       .send_ops_flags = IBV_QP_EX_WITH_SEND};
    struct ibv_qp *qp = ibv_create_qp_ex(l->context, &init);
    pthread_t other;
    NEED(qp && !move(&end, IBV_QPS_INIT, INIT_MASK));
    ibv_wr_start(ibv_qp_to_qp_ex(qp));
    if (takes_turns)
        ibv_wr_abort(ibv_qp_to_qp_ex(qp));
    NEED(!pthread_create(&other, NULL, post_a_receive, &end) && !pthread_join(other, NULL));
    if (!takes_turns)
        ibv_wr_abort(ibv_qp_to_qp_ex(qp));
    NEED(!ibv_destroy_qp(qp));
    close_end(&end);
    NEED(!ibv_dealloc_pd(parent) && !ibv_dealloc_td(td));
}

static void shares_thread_domain(struct loopback *l) { share_thread_domain(l, 0); }

static void takes_turns_in_thread_domain(struct loopback *l) { share_thread_domain(l, 1); }

/* Both ends also receive into the buffer that they send from. */
static void reuses_buffer_after_reply(struct loopback *l)
{
    receive(&l->client, 8);
    receive(&l->server, 8);
    start(l, IBV_WR_SEND, 8);
    complete(&l->server);
    NEED(!post(&l->server, request(l, IBV_WR_SEND), sge_of(&l->server, 0)));
    complete(&l->server);
    bytes_of(&l->client)[0]++;
    complete(&l->client);
    complete(&l->client);
}

static void deregisters_at_shutdown(struct loopback *l)
{
    start(l, IBV_WR_RDMA_WRITE, 8);
    replace_buffer(&l->client, 8, 0);
}

static void reads_undefined_fields(struct loopback *l)
{
    struct ibv_wc wc = {.opcode = IBV_WC_TSO, .byte_len = 77};
    start(l, IBV_WR_RDMA_WRITE, 8);
    CHECK(completes_within(&l->client, 5, &wc));
    CHECK(wc.opcode == IBV_WC_RDMA_WRITE && wc.byte_len == 77);
    receive(&l->client, 8);
    NEED(!move(&l->client, IBV_QPS_ERR, IBV_QP_STATE) && completes_within(&l->client, 5, &wc));
    CHECK(wc.status == IBV_WC_WR_FLUSH_ERR && wc.opcode == IBV_WC_RDMA_WRITE && wc.byte_len == 77);
}

static void polls_after_deregistering(struct loopback *l)
{
    char buffer[16] = "";
    struct ibv_mr *mr = ibv_reg_mr(l->pd, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_sge sge = {(uintptr_t)buffer, sizeof buffer, mr->lkey};
    struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;
    NEED(!ibv_post_recv(l->server.qp, &wr, &bad));
    bytes_of(&l->client)[0] = 42;
    start(l, IBV_WR_SEND, sizeof buffer);
    complete(&l->client);
    NEED(!ibv_dereg_mr(mr));
    complete(&l->server);
    CHECK(buffer[0] == 42);
}

static void reuses_buffer_after_reset(struct loopback *l)
{
    receive(&l->server, 8);
    NEED(!move(&l->server, IBV_QPS_RESET, IBV_QP_STATE));
    bytes_of(&l->server)[0] = 1;
}

static void prints_limits(struct loopback *l)
{
    struct ibv_qp_init_attr init = {.send_cq = l->client.cq,
                                    .recv_cq = l->client.cq,
                                    .cap = {1, 1, 1, 1, 1024},
                                    .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp;
    while (!(qp = ibv_create_qp(l->pd, &init)))
        init.cap.max_inline_data--;
    NEED(!ibv_destroy_qp(qp));
    struct end end = make_end(l->pd, IBV_QPT_RC);
    end.attr.dest_qp_num = end.qp->qp_num;
    end.attr.max_dest_rd_atomic = 17;
    NEED(!move(&end, IBV_QPS_INIT, INIT_MASK));
    printf("inline %u, errno %d\n", init.cap.max_inline_data, move(&end, IBV_QPS_RTR, RTR_MASK));
    close_end(&end);
}

static void retries_long_packet_for_ever(struct loopback *unused)
{
    struct loopback l = open_loopback(IBV_QPT_RC);
    l.client.attr.path_mtu = l.server.attr.path_mtu = IBV_MTU_4096;
    l.client.attr.timeout = 0;
    connect_end(&l.client);
    connect_end(&l.server);
    replace_buffer(&l.client, 4096, 0);
    NEED(!post(&l.client, request(&l, IBV_WR_SEND), sge_of(&l.client, 4096)));
    pause();
}

int main(int argc, char **argv)
{
#define CASE(name)               \
    if (!strcmp(argv[1], #name)) \
    return name(&l), close_loopback(&l), 0
    struct loopback l = connect_loopback();
    CASE(destroys_ah_early);
    CASE(uses_acknowledged_event);
    CASE(destroys_again_much_later);
    CASE(shares_thread_domain);
    CASE(takes_turns_in_thread_domain);
    CASE(reuses_buffer_after_reply);
    CASE(deregisters_at_shutdown);
    CASE(reads_undefined_fields);
    CASE(polls_after_deregistering);
    CASE(reuses_buffer_after_reset);
    CASE(prints_limits);
    CASE(retries_long_packet_for_ever);
    return 2;
}
