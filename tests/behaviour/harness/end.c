/* Making, connecting and destroying an end. */
#include "end.h"

#include <stdlib.h>
#include <sys/mman.h>

struct ibv_context *open_device(const struct side *s)
{
    struct ibv_device **list = ibv_get_device_list(NULL), **device = list;
    CHECK(list);
    while (*device && s->device && strcmp(ibv_get_device_name(*device), s->device))
        device++;
    if (!*device)
        FAIL("found no device %s", s->device ?: "at all");
    struct ibv_context *context = ibv_open_device(*device);
    CHECK(context);
    ibv_free_device_list(list);
    return context;
}

uint8_t *map_buffer(size_t size)
{
    void *buffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(buffer != MAP_FAILED);
    return buffer;
}

#define DESTROY(function, object) \
    if (object)                   \
    CHECK_EQ(function(object), 0)

static void close_end(void *argument)
{
    struct end *e = argument;
    DESTROY(ibv_destroy_qp, e->qp);
    DESTROY(ibv_destroy_ah, e->ah);
    DESTROY(ibv_destroy_srq, e->srq);
    DESTROY(ibv_destroy_cq, e->send_cq);
    DESTROY(ibv_destroy_cq, e->recv_cq);
    DESTROY(ibv_destroy_comp_channel, e->channel);
    DESTROY(ibv_dereg_mr, e->local_mr);
    DESTROY(ibv_dereg_mr, e->exposed_mr);
    DESTROY(ibv_dealloc_pd, e->pd);
    if (!e->options.context)
        DESTROY(ibv_close_device, e->context);
    munmap(e->local, e->options.size);
    munmap(e->exposed, e->options.size);
    free(e);
}

struct ibv_qp *create_qp(struct end *e)
{
    struct ibv_qp_init_attr_ex init = {
        .qp_context = e,
        .send_cq = e->send_cq,
        .recv_cq = e->recv_cq,
        .srq = e->srq,
        .cap = {e->options.depth, e->options.depth, MAX_SGE, MAX_SGE, .max_inline_data = 128},
        .qp_type = e->options.type,
        .sq_sig_all = e->options.signal_all,
        .comp_mask =
            IBV_QP_INIT_ATTR_PD | (e->options.send_ops ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
        .pd = e->pd,
        .send_ops_flags = e->options.send_ops,
    };
    struct ibv_qp *qp = ibv_create_qp_ex(e->context, &init);
    CHECK(qp);
    e->cap = init.cap;
    return qp;
}

struct end *open_end(struct side *s, struct options options)
{
    struct end *e = malloc(sizeof *e);
    CHECK(e);
    *e = (struct end){s, options, options.context ?: open_device(s)};
    defer(s, close_end, e);
    CHECK_EQ(ibv_query_port(e->context, 1, &e->port), 0);
    CHECK(e->pd = ibv_alloc_pd(e->context));
    if (options.channel)
        CHECK(e->channel = ibv_create_comp_channel(e->context));
    CHECK(e->send_cq = ibv_create_cq(e->context, options.cqe, e, e->channel, 0));
    CHECK(e->recv_cq = ibv_create_cq(e->context, options.cqe, e, e->channel, 0));
    if (options.srq) {
        struct ibv_srq_init_attr init = {e, {options.depth, MAX_SGE}};
        CHECK(e->srq = ibv_create_srq(e->pd, &init));
    }
    e->qp = create_qp(e);
    e->local = map_buffer(options.size);
    e->exposed = map_buffer(options.size);
    CHECK(e->local_mr = ibv_reg_mr(e->pd, e->local, options.size, IBV_ACCESS_LOCAL_WRITE));
    CHECK(e->exposed_mr = ibv_reg_mr(e->pd, e->exposed, options.size, FULL_ACCESS));

    /* The PSNs differ between the sides, and wrap within the first few packets. */
    e->mine = (struct card){.qpn = e->qp->qp_num,
                            .psn = s->requester ? 0xfffffd : 0xfffff0,
                            .address = (uintptr_t)e->exposed,
                            .rkey = e->exposed_mr->rkey};
    CHECK_EQ(ibv_query_gid(e->context, 1, s->gid_index, &e->mine.gid), 0);
    e->peer = e->mine;
    return e;
}

void introduce(struct end *e) { trade(e->side, &e->mine, &e->peer, sizeof e->mine); }

struct end *connect_ends(struct side *s, struct options options)
{
    struct end *e = open_end(s, options);
    introduce(e);
    bring_to(e, IBV_QPS_RTS);
    meet(s);
    return e;
}

struct ibv_qp_attr attributes_for(const struct end *e, enum ibv_qp_state state)
{
    struct ibv_ah_attr path = {
        .grh = {.dgid = e->peer.gid,
                .sgid_index = e->side->gid_index,
                .hop_limit = e->options.hop_limit,
                .traffic_class = e->options.traffic_class},
        .is_global = 1,
        .port_num = 1,
    };
    return (struct ibv_qp_attr){
        .qp_state = state,
        .path_mtu = e->options.path_mtu,
        .qkey = QKEY,
        .rq_psn = e->peer.psn,
        .sq_psn = e->mine.psn,
        .dest_qp_num = e->peer.qpn,
        .qp_access_flags = e->options.qp_access,
        .cap = e->cap,
        .ah_attr = path,
        .alt_ah_attr = path,
        .max_rd_atomic = 4,
        .max_dest_rd_atomic = e->options.max_dest_rd_atomic,
        .min_rnr_timer = e->options.min_rnr_timer,
        .port_num = 1,
        .alt_port_num = 1,
        .timeout = e->options.timeout,
        .retry_cnt = e->options.retry_cnt,
        .rnr_retry = e->options.rnr_retry,
    };
}

int required_mask(enum ibv_qp_type type, enum ibv_qp_state state)
{
    bool ud = type == IBV_QPT_UD, rc = !ud && type != IBV_QPT_UC;
    switch (state) {
    case IBV_QPS_INIT:
        return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    case IBV_QPS_RTR:
        return (ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
               (rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
    case IBV_QPS_RTS:
        return IBV_QP_SQ_PSN |
               (rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC
                   : 0);
    default: return 0;
    }
}

void move_to(struct end *e, enum ibv_qp_state state)
{
    struct ibv_qp_attr attr = attributes_for(e, state);
    CHECK_EQ(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | required_mask(e->qp->qp_type, state)), 0);
    if (state == IBV_QPS_RTS && e->qp->qp_type == IBV_QPT_UD && !e->ah)
        CHECK(e->ah = ibv_create_ah(e->pd, &attr.ah_attr));
}

void bring_to(struct end *e, enum ibv_qp_state state)
{
    for (enum ibv_qp_state step = IBV_QPS_INIT; step <= state && step <= IBV_QPS_RTS; step++)
        move_to(e, step);
    if (state == IBV_QPS_ERR)
        move_to(e, state);
}

enum ibv_qp_state state_of(struct ibv_qp *qp)
{
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    CHECK_EQ(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init), 0);
    return attr.qp_state;
}
