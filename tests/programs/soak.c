/*
 * soak PORT ADDRESS:PORT...: serves PORT, and from several threads connects to the others, moves
 * checked data and disconnects, until SIGTERM. Peers may die at any moment. It aborts on a wrong
 * byte, on a completion that is lost, doubled or out of order, and on a hang.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define CLIENTS 4
#define LONGEST (1 << 14)
/* A peer that says nothing for so long is left. Our own requests must end by themselves. */
#define SILENCE_MS 500
#define HANG_MS 60000

/* The first word of each array says how many are in use, and gives the rest their values. */
struct memory {
    uint64_t out[LONGEST], in[LONGEST], exposed[LONGEST], counter, previous;
};

struct card {
    uint64_t address;
    uint32_t rkey;
};

struct queue {
    struct ibv_cq *cq;
    uint64_t posted, completed;
    bool failed;
};

struct connection {
    struct rdma_cm_id *id;
    struct memory *memory;
    struct ibv_mr *mr;
    struct queue sends, receives;
    bool polls; /* instead of waiting for events */
};

static atomic_bool stopping;
static atomic_long servers, connections, rounds;
static char **peers;
static int peer_count;

static long now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static bool readable(int fd, int ms) { return poll(&(struct pollfd){fd, POLLIN}, 1, ms) == 1; }

static uint64_t fill(uint64_t *words)
{
    uint64_t count = 1 + random() % (random() % 4 ? 32 : LONGEST);
    words[0] = (uint64_t)random() << 32 | count;
    for (uint64_t i = 1; i < count; i++)
        words[i] = words[0] * (2 * i + 1);
    return count * 8;
}

static void check(const uint64_t *words, uint64_t size)
{
    assert(size && (uint32_t)words[0] == size / 8);
    for (uint64_t i = 1; i < size / 8; i++)
        assert(words[i] == words[0] * (2 * i + 1));
}

/* Whether the next event is the one that is hoped for. */
static bool expect(struct connection *c, enum rdma_cm_event_type type, struct card *card)
{
    struct rdma_cm_event *event;
    if (!readable(c->id->channel->fd, SILENCE_MS))
        return false;
    assert(!rdma_get_cm_event(c->id->channel, &event));
    bool came = event->event == type;
    if (came && card)
        *card = *(const struct card *)event->param.conn.private_data;
    assert(!rdma_ack_cm_event(event));
    return came;
}

/* Takes the next completion, if one comes in time. */
static bool complete(struct connection *c, struct queue *queue, struct ibv_wc *wc, long ms)
{
    for (long deadline = now_ms() + ms; !ibv_poll_cq(queue->cq, 1, wc); sched_yield()) {
        struct ibv_cq *cq;
        void *context;
        if (now_ms() > deadline)
            return false;
        if (c->polls)
            continue;
        assert(!ibv_req_notify_cq(queue->cq, 0));
        if (ibv_poll_cq(queue->cq, 1, wc))
            break;
        if (!readable(queue->cq->channel->fd, ms))
            return false;
        assert(!ibv_get_cq_event(queue->cq->channel, &cq, &context));
        ibv_ack_cq_events(cq, 1);
    }
    assert(wc->wr_id == queue->completed++ && queue->completed <= queue->posted);
    /* A peer that has gone causes the second, and one that has just failed the third. */
    assert(queue->failed ? wc->status == IBV_WC_WR_FLUSH_ERR
                         : !wc->status || wc->status == IBV_WC_RETRY_EXC_ERR ||
                               wc->status == IBV_WC_WR_FLUSH_ERR);
    queue->failed = wc->status;
    return true;
}

static bool drain(struct connection *c, struct queue *queue)
{
    for (struct ibv_wc wc; queue->completed < queue->posted;)
        assert(complete(c, queue, &wc, HANG_MS));
    return !queue->failed;
}

static void post(struct connection *c, struct ibv_send_wr wr, void *buffer, uint32_t size)
{
    struct ibv_sge sge = {(uintptr_t)buffer, size, c->mr->lkey};
    struct ibv_send_wr *bad;
    wr.wr_id = c->sends.posted++;
    wr.sg_list = &sge;
    wr.num_sge = 1;
    assert(!ibv_post_send(c->id->qp, &wr, &bad));
}

static void send_message(struct connection *c)
{
    post(c, (struct ibv_send_wr){.opcode = IBV_WR_SEND}, c->memory->out, fill(c->memory->out));
}

static void expect_message(struct connection *c)
{
    assert(!rdma_post_recv(c->id, (void *)c->receives.posted++, c->memory->in, 8 * LONGEST, c->mr));
}

static bool take_message(struct connection *c)
{
    struct ibv_wc wc;
    if (!complete(c, &c->receives, &wc, SILENCE_MS) || wc.status)
        return false;
    check(c->memory->in, wc.byte_len);
    return true;
}

/* This fails if the id's address has just gone. */
static bool prepare(struct connection *c)
{
    struct ibv_qp_init_attr init = {.cap = {4, 1, 1, 1}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
    uint8_t timeout = 15;
    if (rdma_set_option(c->id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1) ||
        rdma_create_qp(c->id, NULL, &init))
        return false;
    c->sends.cq = c->id->send_cq;
    c->receives.cq = c->id->recv_cq;
    c->polls = random() % 4 == 0;
    /* From the heap, it would hide the library's use of that. */
    c->memory =
        mmap(NULL, sizeof *c->memory, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert((c->mr = ibv_reg_mr(c->id->pd, c->memory, sizeof *c->memory, 0xf)));
    return true;
}

static void finish(struct connection *c)
{
    struct rdma_event_channel *channel = c->id->channel;
    struct ibv_wc wc;
    if (c->id->qp) {
        rdma_disconnect(c->id);
        assert(!ibv_modify_qp(c->id->qp, &(struct ibv_qp_attr){IBV_QPS_ERR}, IBV_QP_STATE));
        drain(c, &c->sends);
        drain(c, &c->receives);
        assert(!ibv_poll_cq(c->sends.cq, 1, &wc) && !ibv_poll_cq(c->receives.cq, 1, &wc));
        rdma_destroy_qp(c->id);
        assert(!ibv_dereg_mr(c->mr) && !munmap(c->memory, sizeof *c->memory));
    }
    assert(!rdma_destroy_id(c->id));
    rdma_destroy_event_channel(channel);
}

static void *serve(void *id)
{
    struct connection c = {id};
    assert(!rdma_migrate_id(id, rdma_create_event_channel()));
    if (prepare(&c)) {
        struct card card = {(uintptr_t)c.memory, c.mr->rkey};
        expect_message(&c);
        bool up = !rdma_accept(
            id, &(struct rdma_conn_param){&card, sizeof card, 2, 2, .rnr_retry_count = 7});
        while (up && !stopping && take_message(&c)) {
            expect_message(&c);
            send_message(&c);
            up = drain(&c, &c.sends);
        }
    }
    finish(&c);
    servers--;
    return NULL;
}

static bool one_round(struct connection *c, struct card card, uint64_t round)
{
    struct memory *ours = c->memory, *theirs = (struct memory *)card.address;
    struct ibv_send_wr wr = {.opcode = IBV_WR_RDMA_WRITE,
                             .wr.rdma = {(uintptr_t)theirs->exposed, card.rkey}};
    uint64_t size = fill(ours->out);
    post(c, wr, ours->out, size);
    wr.opcode = IBV_WR_RDMA_READ;
    post(c, wr, ours->exposed, size);
    wr = (struct ibv_send_wr){.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
                              .wr.atomic = {(uintptr_t)&theirs->counter, 1, 0, card.rkey}};
    post(c, wr, &ours->previous, 8);
    if (!drain(c, &c->sends))
        return false;
    check(ours->exposed, size);
    assert(ours->exposed[0] == ours->out[0] && ours->previous == round);
    expect_message(c);
    send_message(c);
    return drain(c, &c->sends) && take_message(c);
}

static void *call(void *unused)
{
    for (; !stopping; usleep(2000)) {
        struct sockaddr_in to = {AF_INET};
        struct connection c = {0};
        struct card card;
        char ip[16];
        int port;
        assert(sscanf(peers[random() % peer_count], "%15[^:]:%d", ip, &port) == 2);
        to.sin_port = htons(port);
        assert(inet_pton(AF_INET, ip, &to.sin_addr) == 1);
        assert(!rdma_create_id(rdma_create_event_channel(), &c.id, NULL, RDMA_PS_TCP));
        if (!rdma_resolve_addr(c.id, NULL, (struct sockaddr *)&to, 1000) &&
            expect(&c, RDMA_CM_EVENT_ADDR_RESOLVED, NULL) && !rdma_resolve_route(c.id, 1000) &&
            expect(&c, RDMA_CM_EVENT_ROUTE_RESOLVED, NULL) && prepare(&c) &&
            !rdma_connect(c.id, &(struct rdma_conn_param){NULL, 0, 2, 2, 0, 7, 7}) &&
            expect(&c, RDMA_CM_EVENT_ESTABLISHED, &card)) {
            connections++;
            for (int round = 0, last = random() % 40; round <= last && one_round(&c, card, round);
                 round++)
                rounds++;
        }
        finish(&c);
    }
    return NULL;
}

static void stop(int signal) { stopping = true; }

int main(int argc, char **argv)
{
    struct sockaddr_in any = {AF_INET, htons(atoi(argv[1]))};
    struct rdma_cm_id *listener;
    pthread_t clients[CLIENTS], server;
    peers = argv + 2;
    peer_count = argc - 2;
    srandom(getpid());
    signal(SIGTERM, stop);
    assert(!rdma_create_id(rdma_create_event_channel(), &listener, NULL, RDMA_PS_TCP));
    assert(!rdma_bind_addr(listener, (struct sockaddr *)&any) && !rdma_listen(listener, 0));
    dprintf(1, "pid %d listens\n", getpid());
    for (int i = 0; i < CLIENTS; i++)
        assert(!pthread_create(&clients[i], NULL, call, NULL));

    for (long reported = 0; !stopping;) {
        struct rdma_cm_event *event;
        if (now_ms() > reported + 500) {
            dprintf(1, "%ld connections %ld rounds\n", connections, rounds);
            reported = now_ms();
        }
        if (!readable(listener->channel->fd, 100))
            continue;
        assert(!rdma_get_cm_event(listener->channel, &event));
        struct rdma_cm_id *id = event->id;
        assert(event->event == RDMA_CM_EVENT_CONNECT_REQUEST && !rdma_ack_cm_event(event));
        servers++;
        assert(!pthread_create(&server, NULL, serve, id) && !pthread_detach(server));
    }
    for (int i = 0; i < CLIENTS; i++)
        assert(!pthread_join(clients[i], NULL));
    while (servers)
        usleep(1000);
    struct rdma_event_channel *channel = listener->channel;
    assert(!rdma_destroy_id(listener));
    rdma_destroy_event_channel(channel);
}
