/*
 * Gets stuck in the way that its argument names, prints "stuck PID", and stays so until its input
 * closes. It then prints the asynchronous events that it has had.
 */
#include <assert.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static char buffer[64];

static struct ibv_qp *new_qp(struct ibv_srq *srq)
{
    struct ibv_qp_init_attr init = {NULL, cq, cq, srq, {4, 4, 1, 1, sizeof buffer}, IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    struct ibv_qp_attr attr = {IBV_QPS_INIT, .port_num = 1};
    int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    assert(qp && !ibv_modify_qp(qp, &attr, mask));
    return qp;
}

/* The QP never gives up. */
static void connect_to(struct ibv_qp *qp, struct ibv_qp *peer)
{
    struct ibv_qp_attr attr = {IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num,
                               .min_rnr_timer = 20, .rnr_retry = 7};
    attr.ah_attr = (struct ibv_ah_attr){.grh.sgid_index = 1, .is_global = 1, .port_num = 1};
    attr.ah_attr.grh.hop_limit = 1;
    assert(!ibv_query_gid(context, 1, 1, &attr.ah_attr.grh.dgid));
    assert(!ibv_modify_qp(qp, &attr,
                          IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                              IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    assert(!ibv_modify_qp(qp, &attr,
                          IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                              IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void post_send(struct ibv_qp *qp, uint64_t id, unsigned flags)
{
    struct ibv_sge sge = {(uintptr_t)buffer, sizeof buffer};
    struct ibv_send_wr wr = {id, NULL, &sge, 1, IBV_WR_SEND, flags}, *bad;
    assert(!ibv_post_send(qp, &wr, &bad));
}

static void post_receive(struct ibv_qp *qp)
{
    static struct ibv_mr *mr;
    mr = mr ?: ibv_reg_mr(pd, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_sge sge = {(uintptr_t)buffer, sizeof buffer, mr->lkey};
    struct ibv_recv_wr wr = {1, NULL, &sge, 1}, *bad;
    assert(!ibv_post_recv(qp, &wr, &bad));
}

static void take_completions(int count)
{
    while (count)
        count -= ibv_poll_cq(cq, 1, &(struct ibv_wc){0});
}

static void *chatter(void *argument)
{
    for (struct ibv_qp **pair = argument; !usleep(1000);) {
        post_receive(pair[1]);
        post_send(pair[0], 7, IBV_SEND_INLINE | IBV_SEND_SIGNALED);
        take_completions(2);
    }
    return NULL;
}

static void *destroy_qp(void *qp) { return ibv_destroy_qp(qp) ? NULL : qp; }
static void *destroy_cq(void *it) { return ibv_destroy_cq(it) ? NULL : it; }

static void announce_and_wait(void)
{
    printf("stuck %d\n", getpid());
    fflush(stdout);
    getchar();
}

/* Two destroys that wait for acknowledgements, and then get them. */
static void wait_in_destroys(struct ibv_comp_channel *channel)
{
    struct ibv_qp *qp = new_qp(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {4, 1}}));
    struct ibv_async_event event;
    assert(!ibv_modify_qp(qp, &(struct ibv_qp_attr){IBV_QPS_ERR}, IBV_QP_STATE));
    assert(!ibv_get_async_event(context, &event));

    assert((cq = ibv_create_cq(context, 15, NULL, channel, 0)) && !ibv_req_notify_cq(cq, 0));
    struct ibv_qp *flushed = new_qp(NULL);
    post_receive(flushed);
    assert(!ibv_modify_qp(flushed, &(struct ibv_qp_attr){IBV_QPS_ERR}, IBV_QP_STATE));
    assert(!ibv_get_cq_event(channel, &cq, &(void *){0}) && !ibv_destroy_qp(flushed));

    pthread_t threads[2];
    assert(!pthread_create(threads, NULL, destroy_qp, qp));
    assert(!pthread_create(threads + 1, NULL, destroy_cq, cq));
    announce_and_wait();
    ibv_ack_async_event(&event);
    ibv_ack_cq_events(cq, 1);
    void *result;
    for (int i = 0; i < 2; i++)
        assert(!pthread_join(threads[i], &result) && result);
    exit(0);
}

int main(int argc, char **argv)
{
    assert(argc == 2);
    const char *way = argv[1];
    const unsigned plain = IBV_SEND_INLINE | IBV_SEND_SIGNALED;
    context = ibv_open_device(*ibv_get_device_list(NULL));
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    assert((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 15, NULL, channel, 0)));
    struct ibv_qp *qp = new_qp(NULL), *peer = new_qp(NULL);
    struct ibv_qp *pair[] = {qp, peer};
    connect_to(qp, peer);
    if (strcmp(way, "peer-not-ready"))
        connect_to(peer, qp);

    if (!strcmp(way, "no-receive") || !strcmp(way, "peer-not-ready")) {
        post_send(qp, 7, plain);
        post_send(qp, 8, plain);
    } else if (!strcmp(way, "not-armed")) {
        assert(!ibv_req_notify_cq(cq, 0));
        post_receive(peer);
        post_send(qp, 7, plain);
        assert(!ibv_get_cq_event(channel, &cq, &(void *){0}));
    } else if (!strcmp(way, "unsignaled")) {
        for (int id = 0; id < 4; id++) {
            post_receive(peer);
            post_send(qp, id, IBV_SEND_INLINE);
        }
        take_completions(4);
    } else if (!strcmp(way, "polls-unsignaled")) {
        post_receive(peer);
        post_send(qp, 7, IBV_SEND_INLINE);
        take_completions(1);
    } else if (!strcmp(way, "has-sent")) {
        for (int id = 0; id < 1000; id++) {
            post_receive(peer);
            post_send(qp, id, plain);
            take_completions(2);
        }
    } else if (!strcmp(way, "fills-queue")) {
        struct ibv_recv_wr empty = {0}, *bad;
        while (!ibv_post_recv(qp, &empty, &bad))
            ;
    } else if (!strcmp(way, "bad-key")) {
        post_send(qp, 7, IBV_SEND_SIGNALED);
        take_completions(1);
    } else if (!strcmp(way, "excess-ack")) {
        ibv_ack_cq_events(cq, 2);
    } else if (!strcmp(way, "crowd")) {
        for (int count = 2; count < 1000; count++)
            new_qp(NULL);
        assert(!pthread_create(&(pthread_t){0}, NULL, chatter, pair));
    } else if (!strcmp(way, "destroys")) {
        wait_in_destroys(channel);
    } else {
        assert(!strcmp(way, "idle"));
    }
    announce_and_wait();
    fcntl(context->async_fd, F_SETFL, O_NONBLOCK);
    for (struct ibv_async_event event; !ibv_get_async_event(context, &event);)
        puts(ibv_event_type_str(event.event_type));
    exit(0);
}
