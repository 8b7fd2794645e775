/* What the examples share: two connected QPs in one process, each with a registered buffer. */
#pragma once

#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define BUFFER_SIZE 1000
#define DEPTH 4
#define GID_INDEX 1

#define INIT_MASK (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
#define RTR_MASK                                                                    \
    (IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | \
     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define RTS_MASK                                                                           \
    (IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | \
     IBV_QP_MAX_QP_RD_ATOMIC)

#define NEED(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

struct end {
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    struct ibv_qp_attr attr; /* right for every step from RESET to RTS */
};

struct loopback {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct end client, server;
};

static inline struct end make_end_on(struct ibv_pd *pd, enum ibv_qp_type type,
                                     struct ibv_comp_channel *channel)
{
    struct end end = {ibv_create_cq(pd->context, DEPTH - 1, NULL, channel, 0)};
    struct ibv_qp_init_attr init = {
        .send_cq = end.cq, .recv_cq = end.cq, .cap = {DEPTH, DEPTH, 1, 1}, .qp_type = type};
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    NEED(end.qp = ibv_create_qp(pd, &init));
    NEED(end.mr = ibv_reg_mr(pd, calloc(1, BUFFER_SIZE), BUFFER_SIZE, access));
    end.attr = (struct ibv_qp_attr){
        .path_mtu = IBV_MTU_1024,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
        .ah_attr = {.grh.sgid_index = GID_INDEX, .is_global = 1, .port_num = 1},
        .max_rd_atomic = 1,
        .max_dest_rd_atomic = 1,
        .min_rnr_timer = 12,
        .port_num = 1,
        .timeout = 14,
        .retry_cnt = 3,
        .rnr_retry = 3,
    };
    NEED(!ibv_query_gid(pd->context, 1, GID_INDEX, &end.attr.ah_attr.grh.dgid));
    return end;
}

static inline struct end make_end(struct ibv_pd *pd, enum ibv_qp_type type)
{
    return make_end_on(pd, type, NULL);
}

/* Both QPs are still in RESET. */
static inline struct loopback open_loopback(enum ibv_qp_type type)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    NEED(devices && devices[0]);
    struct loopback l = {ibv_open_device(devices[0])};
    ibv_free_device_list(devices);
    NEED(l.pd = ibv_alloc_pd(l.context));
    l.client = make_end(l.pd, type);
    l.server = make_end(l.pd, type);
    l.client.attr.dest_qp_num = l.server.qp->qp_num;
    l.server.attr.dest_qp_num = l.client.qp->qp_num;
    return l;
}

static inline int move(struct end *end, enum ibv_qp_state state, int mask)
{
    end->attr.qp_state = state;
    return ibv_modify_qp(end->qp, &end->attr, mask);
}

static inline void connect_end(struct end *end)
{
    NEED(!move(end, IBV_QPS_INIT, INIT_MASK));
    NEED(!move(end, IBV_QPS_RTR, RTR_MASK));
    NEED(!move(end, IBV_QPS_RTS, RTS_MASK));
}

static inline struct loopback connect_loopback(void)
{
    struct loopback l = open_loopback(IBV_QPT_RC);
    connect_end(&l.client);
    connect_end(&l.server);
    return l;
}

/* Gives an end a new buffer, which is all zeros. */
static inline void replace_buffer(struct end *end, size_t size, int access)
{
    struct ibv_pd *pd = end->mr->pd;
    NEED(!ibv_dereg_mr(end->mr));
    NEED(end->mr = ibv_reg_mr(pd, calloc(1, size), size, IBV_ACCESS_LOCAL_WRITE | access));
}

static inline struct ibv_sge sge_of(struct end *end, uint32_t length)
{
    return (struct ibv_sge){(uintptr_t)end->mr->addr, length, end->mr->lkey};
}

/* A signaled request of the client, at the start of the server's buffer. */
static inline struct ibv_send_wr request(struct loopback *l, enum ibv_wr_opcode opcode)
{
    return (struct ibv_send_wr){.wr_id = 7,
                                .opcode = opcode,
                                .send_flags = IBV_SEND_SIGNALED,
                                .wr.rdma = {(uintptr_t)l->server.mr->addr, l->server.mr->rkey}};
}

static inline int post(struct end *end, struct ibv_send_wr wr, struct ibv_sge sge)
{
    struct ibv_send_wr *bad;
    wr.sg_list = &sge;
    wr.num_sge = 1;
    return ibv_post_send(end->qp, &wr, &bad);
}

static inline void receive(struct end *end, uint32_t length)
{
    struct ibv_sge sge = sge_of(end, length);
    struct ibv_recv_wr wr = {.wr_id = 8, .sg_list = &sge, .num_sge = 1}, *bad;
    NEED(!ibv_post_recv(end->qp, &wr, &bad));
}

/* Prints all that hardware would say. */
static inline void await_completion(struct end *end)
{
    struct ibv_wc wc;
    while (ibv_poll_cq(end->cq, 1, &wc) == 0)
        continue;
    printf("status %d\n", wc.status);
}

static inline void close_end(struct end *end)
{
    NEED(!ibv_destroy_qp(end->qp));
    NEED(!ibv_destroy_cq(end->cq));
    NEED(!ibv_dereg_mr(end->mr));
}

static inline void close_loopback(struct loopback *l)
{
    close_end(&l->client);
    close_end(&l->server);
    NEED(!ibv_dealloc_pd(l->pd));
    NEED(!ibv_close_device(l->context));
}
