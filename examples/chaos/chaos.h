/*
 * Each of these examples relies on something that a NIC does not promise, and fails under the kind
 * of chaos that it is named after. With the argument `fixed` it is right.
 */
#pragma once

#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "../loopback.h"

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "not so: %s\n", #condition), exit(1)))

static inline int is_fixed(int argc, char **argv) { return argc > 1 && !strcmp(argv[1], "fixed"); }

static inline double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static inline volatile char *bytes_of(struct end *end) { return end->mr->addr; }

/* Returns whether a completion has come in time. */
static inline int completes_within(struct end *end, double seconds, struct ibv_wc *wc)
{
    for (double start = now(); now() - start < seconds; sched_yield())
        if (ibv_poll_cq(end->cq, 1, wc) == 1)
            return 1;
    return 0;
}

static inline struct ibv_wc complete(struct end *end)
{
    struct ibv_wc wc;
    CHECK(completes_within(end, 5, &wc) && wc.status == IBV_WC_SUCCESS);
    return wc;
}

static inline void start(struct loopback *l, enum ibv_wr_opcode opcode, uint32_t length)
{
    NEED(!post(&l->client, request(l, opcode), sge_of(&l->client, length)));
}

/* The server's CQ has a channel. */
static inline struct loopback connect_with_channel(void)
{
    struct loopback l = open_loopback(IBV_QPT_RC);
    close_end(&l.server);
    l.server = make_end_on(l.pd, IBV_QPT_RC, ibv_create_comp_channel(l.context));
    l.client.attr.dest_qp_num = l.server.qp->qp_num;
    l.server.attr.dest_qp_num = l.client.qp->qp_num;
    connect_end(&l.client);
    connect_end(&l.server);
    return l;
}

#define MESSAGES 20 /* that the client sends, each a moment after it is told to */

__attribute__((unused)) static sem_t may_send;

static inline void *send_on_request(void *l)
{
    for (int i = 0; i < MESSAGES; i++) {
        sem_wait(&may_send);
        usleep(200);
        start(l, IBV_WR_SEND, 8);
        complete(&((struct loopback *)l)->client);
    }
    return NULL;
}

static inline int event_comes(struct ibv_cq *cq)
{
    void *context;
    if (poll(&(struct pollfd){cq->channel->fd, POLLIN}, 1, 3000) != 1)
        return 0;
    NEED(!ibv_get_cq_event(cq->channel, &cq, &context));
    ibv_ack_cq_events(cq, 1);
    return 1;
}

static inline int drain(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    int count = 0;
    while (ibv_poll_cq(cq, 1, &wc) == 1)
        count++;
    return count;
}

static inline void close_with_channel(struct loopback *l)
{
    struct ibv_comp_channel *channel = l->server.cq->channel;
    close_end(&l->client);
    close_end(&l->server);
    NEED(!ibv_destroy_comp_channel(channel) && !ibv_dealloc_pd(l->pd));
    NEED(!ibv_close_device(l->context));
}
