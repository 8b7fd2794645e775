/*
 * load TEST COUNT: puts many QPs or processes to work at once, and prints its figures as
 * NAME=VALUE. Any completion with an error fails it. Rank 0 is the receiver of every stream.
 */
#include "ranks.h"

#include <netinet/in.h>
#include <stdbool.h>

#define KiB (1 << 10)
#define HUGE_WRITE (256 << 20)
#define STREAM_DEPTH 8
#define RECEIVES (4 * STREAM_DEPTH)
#define STREAM_MICROSECONDS 1e6
#define DEFAULT_RMEM_MAX 212992
#define USUAL_RCVBUF (8 << 20)

enum { RATE, LATENCY, MEMORY };

static struct end base;
static struct ibv_qp *qps[MOST_QPS];
/* Each QP's next request is like its last. */
static struct plan {
    enum ibv_wr_opcode opcode;
    uint32_t size;
    int peer;
} plans[MOST_QPS];
static long unfinished, sent, received_on_first;
static bool is_streaming;

static void prepare(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_pd *pd;
    NEED(devices && devices[0] && (pd = ibv_alloc_pd(ibv_open_device(devices[0]))));
    base = make_end(pd, IBV_QPT_RC);
    NEED(!ibv_resize_cq(base.cq, MOST_QPS * (STREAM_DEPTH + RECEIVES)));
    void *bytes =
        mmap(NULL, HUGE_WRITE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    NEED(base.mr =
             ibv_reg_mr(pd, bytes, HUGE_WRITE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
    shared->buffers[rank] = sge_of(&base, HUGE_WRITE);
    struct ibv_port_attr port;
    NEED(!ibv_query_port(pd->context, 1, &port));
    base.attr.path_mtu = port.active_mtu;
    base.attr.retry_cnt = base.attr.rnr_retry = 7;
}

static void create_qps(int count, int depth)
{
    struct ibv_qp_init_attr init = {NULL,       base.cq, base.cq, .cap = {depth, RECEIVES, 1, 1},
                                    IBV_QPT_RC, 1};
    for (int i = 0; i < count; i++) {
        NEED(qps[i] = ibv_create_qp(base.mr->pd, &init));
        shared->qpns[rank][i] = qps[i]->qp_num;
    }
    meet();
}

static void post_receive(int index)
{
    struct ibv_sge sge = sge_of(&base, 64 * KiB);
    struct ibv_recv_wr wr = {.wr_id = index, .sg_list = &sge, .num_sge = 1}, *bad;
    NEED(!ibv_post_recv(qps[index], &wr, &bad));
}

static void connect_qp(int index, int peers_index, struct plan plan, int receives)
{
    base.qp = qps[index];
    base.attr.dest_qp_num = shared->qpns[plan.peer][peers_index];
    connect_end(&base);
    plans[index] = plan;
    while (receives--)
        post_receive(index);
}

static void pair_up(int count, int depth, enum ibv_wr_opcode opcode, uint32_t size)
{
    create_qps(count, depth);
    int receives = opcode == IBV_WR_RDMA_WRITE ? 0 : RECEIVES;
    for (int i = 0; i < count; i++)
        connect_qp(i, i, (struct plan){opcode, size, !rank}, receives);
    meet();
}

static void post_next(int index)
{
    struct ibv_sge target = shared->buffers[plans[index].peer];
    struct ibv_send_wr wr = {index, .opcode = plans[index].opcode,
                             .wr.rdma = {target.addr, target.lkey}};
    base.qp = qps[index];
    NEED(!post(&base, wr, sge_of(&base, plans[index].size)));
    unfinished++;
}

/* While streaming, each request but a ping is followed by another. */
static void poll_once(void)
{
    struct ibv_wc wcs[16];
    int count = ibv_poll_cq(base.cq, 16, wcs);
    for (struct ibv_wc *wc = wcs; wc < wcs + count; wc++) {
        if (wc->status)
            exit(fprintf(stderr, "rank %d: %s\n", rank, ibv_wc_status_str(wc->status)) != 0);
        if (wc->opcode & IBV_WC_RECV) {
            received_on_first += !wc->wr_id;
            post_receive(wc->wr_id);
            continue;
        }
        unfinished--;
        sent += plans[wc->wr_id].size;
        if (is_streaming && plans[wc->wr_id].size > 8)
            post_next(wc->wr_id);
    }
}

/* Returns bytes per second, with the time that the last requests take. */
static double stream(int count, int depth, double duration)
{
    double start = now();
    for (int i = 0; i < count * depth; i++)
        post_next(i % count);
    for (is_streaming = true; unfinished; is_streaming = now() < start + duration)
        poll_once();
    shared->finished++;
    return sent / (now() - start) * 1e6;
}

static void serve(int senders)
{
    while (shared->finished < senders)
        poll_once();
}

static void set_socket_buffer(int size)
{
    for (int fd = 0; fd < 1024; fd++) {
        struct sockaddr_in6 address = {0};
        if (!getsockname(fd, (void *)&address, &(socklen_t){sizeof address}) &&
            address.sin6_family != AF_UNIX && address.sin6_port == htons(4791))
            NEED(!setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, sizeof size));
    }
}

/* The broker keeps the socket, and gives it to the next test. */
static void restore_socket_buffer(void) { set_socket_buffer(USUAL_RCVBUF); }

/* As if net.core.rmem_max had its default, whatever this machine has. */
static void shrink_socket_buffer(void)
{
    set_socket_buffer(DEFAULT_RMEM_MAX);
    atexit(restore_socket_buffer);
}

static void busy_qps(int count, double *figures)
{
    keep_to_own_core();
    pair_up(count, STREAM_DEPTH, IBV_WR_SEND, 16 * KiB);
    if (rank)
        figures[RATE] = stream(count, STREAM_DEPTH, STREAM_MICROSECONDS);
    serve(1);
}

static void incast(int count, double *figures)
{
    create_qps(rank ? count : count * (ranks - 1), STREAM_DEPTH);
    for (int i = 0; i < (rank ? count : count * (ranks - 1)); i++) {
        struct plan plan = {IBV_WR_SEND, 4 * KiB, rank ? 0 : 1 + i / count};
        connect_qp(i, rank ? (rank - 1) * count + i : i % count, plan, rank ? 0 : RECEIVES);
    }
    shrink_socket_buffer();
    meet();
    if (rank)
        figures[RATE] = stream(count, 1, 3 * STREAM_MICROSECONDS);
    else
        serve(ranks - 1);
}

/* Rank 0 is stopped for a fifth of a second. */
static void paused_peer(int count, double *figures)
{
    shared->pids[rank] = getpid();
    pair_up(count, 1, IBV_WR_RDMA_WRITE, 64 * KiB);
    shrink_socket_buffer();
    meet();
    if (!rank)
        return serve(1);
    NEED(!kill(shared->pids[0], SIGSTOP));
    for (int i = 0; i < count; i++)
        post_next(i);
    usleep(200000);
    NEED(!kill(shared->pids[0], SIGCONT));
    while (unfinished)
        poll_once();
    shared->finished++;
}

/* The target polls every so many microseconds, or with 0 never. */
static void slow_poller(int pause, double *figures)
{
    pair_up(100, STREAM_DEPTH, IBV_WR_RDMA_WRITE, 4 * KiB);
    if (rank)
        figures[RATE] = stream(100, STREAM_DEPTH, STREAM_MICROSECONDS);
    for (; pause && !shared->finished; usleep(pause))
        poll_once();
}

/* Rank 0 destroys its QPs as soon as it has polled its last receive. */
static void leaving_peer(int count, double *figures)
{
    pair_up(count, 2, IBV_WR_SEND, 8);
    shrink_socket_buffer();
    meet();
    for (int i = 0; rank && i < 2 * count; i++)
        post_next(i / 2);
    for (struct ibv_wc wc; !rank && received_on_first < 2 * count;)
        received_on_first += ibv_poll_cq(base.cq, 1, &wc);
    for (int i = 0; !rank && i < count; i++)
        NEED(!ibv_destroy_qp(qps[i]));
    while (unfinished)
        poll_once();
}

/* The peers of all QPs but the last are gone. That one must finish before the others give up. */
static void beside_silent(int count, double *figures)
{
    pair_up(count + 1, 1, IBV_WR_SEND, 64 * KiB);
    for (int i = 0; !rank && i < count; i++)
        NEED(!ibv_destroy_qp(qps[i]));
    meet();
    if (!rank)
        return serve(1);
    for (int i = 0; i <= count; i++)
        post_next(i);
    while (unfinished > count)
        poll_once();
    shared->finished++;
}

static void one_stream(int depth, double *figures)
{
    pair_up(1, depth, IBV_WR_RDMA_WRITE, 64 * KiB);
    if (rank)
        figures[RATE] = stream(1, depth, 4 * STREAM_MICROSECONDS);
}

static void with_immediate(int size, double *figures)
{
    keep_to_own_core();
    memset(base.mr->addr, 1, size);
    pair_up(1, STREAM_DEPTH, IBV_WR_RDMA_WRITE_WITH_IMM, size);
    if (rank)
        figures[RATE] = stream(1, STREAM_DEPTH, STREAM_MICROSECONDS);
    serve(1);
}

struct writer {
    pthread_t thread;
    struct end end;
    int index;
    double rate;
};

static void *write_pages(void *argument)
{
    struct writer *writer = argument;
    struct ibv_sge target = shared->buffers[0], page = sge_of(&base, 4 * KiB);
    /* Far enough apart to be in different page tables, which the kernel locks. */
    long offset = writer->index * 4096L * KiB, count = 0;
    struct ibv_send_wr wr = {.opcode = IBV_WR_RDMA_WRITE,
                             .wr.rdma = {target.addr + offset, target.lkey}};
    memset((void *)(page.addr += offset), 1, page.length);
    keep_to_core(writer->index);
    double start = now();
    for (; now() < start + STREAM_MICROSECONDS; count += STREAM_DEPTH) {
        for (int i = 0; i < STREAM_DEPTH; i++)
            NEED(!post(&writer->end, wr, page));
        for (int left = STREAM_DEPTH; left;) {
            struct ibv_wc wcs[STREAM_DEPTH];
            for (int i = ibv_poll_cq(writer->end.cq, left, wcs); i-- > 0; left--)
                NEED(wcs[i].status == IBV_WC_SUCCESS);
        }
    }
    writer->rate = count * page.length / (now() - start) * 1e6;
    return NULL;
}

/* Each thread has its own QP, CQ and core. The target does nothing. */
static void threads(int count, double *figures)
{
    struct writer writers[count];
    for (int i = 0; i < count; i++) {
        NEED(base.cq = ibv_create_cq(base.mr->context, STREAM_DEPTH, NULL, NULL, 0));
        pair_up(1, STREAM_DEPTH, IBV_WR_RDMA_WRITE, 4 * KiB);
        writers[i] = (struct writer){.end = base, .index = i};
    }
    for (int i = 0; rank && i < count; i++)
        NEED(!pthread_create(&writers[i].thread, NULL, write_pages, &writers[i]));
    for (int i = 0; rank && i < count; i++) {
        pthread_join(writers[i].thread, NULL);
        figures[RATE] += writers[i].rate;
    }
}

static int by_value(const void *a, const void *b)
{
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

/* A quantile of the round trips of a second on the first QP. */
static double ping_pong(double quantile)
{
    static double trips[1 << 18];
    size_t count = 0;
    for (double end = now() + STREAM_MICROSECONDS; rank && count < 1 << 18 && now() < end;
         count++) {
        double start = now();
        post_next(0);
        while (received_on_first == count)
            poll_once();
        trips[count] = now() - start;
    }
    shared->finished += rank;
    for (long answered = 0; !shared->finished; poll_once())
        for (; answered < received_on_first; answered++)
            post_next(0);
    qsort(trips, count, sizeof *trips, by_value);
    return trips[(size_t)(count * quantile)];
}

/* The first QP pings, and each of the others has `plan` and no receives. */
static void beside(int count, struct plan plan)
{
    keep_to_own_core();
    create_qps(1 + count, STREAM_DEPTH);
    connect_qp(0, 0, (struct plan){IBV_WR_SEND, 8, !rank}, RECEIVES);
    for (int i = 1; i <= count; i++)
        connect_qp(i, i, plan, 0);
    meet();
    for (int i = 1; rank && i <= count; i++)
        post_next(i);
}

static void beside_starved(int count, double *figures)
{
    beside(count, (struct plan){IBV_WR_SEND, 64, !rank});
    figures[LATENCY] = ping_pong(0.5);
}

static void beside_bulk(int count, double *figures)
{
    memset(base.mr->addr, 1, HUGE_WRITE);
    beside(count, (struct plan){IBV_WR_RDMA_WRITE, HUGE_WRITE, !rank});
    is_streaming = true;
    figures[LATENCY] = ping_pong(0.99);
}

/* Both ranks flood each other with datagrams until the first QP has had `count` SENDs completed. */
static void beside_floods(int count, double *figures)
{
    enum { DEPTH_OF_FLOOD = 256, DATAGRAM = 1 };
    pair_up(1, 1, IBV_WR_SEND, 8);
    struct end ud = base;
    struct ibv_qp_init_attr init = {NULL,       base.cq, base.cq, .cap = {DEPTH_OF_FLOOD, 1, 1, 1},
                                    IBV_QPT_UD, 1};
    NEED(ud.qp = ibv_create_qp(base.mr->pd, &init));
    NEED(!move(&ud, IBV_QPS_INIT, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    NEED(!move(&ud, IBV_QPS_RTR, IBV_QP_STATE) &&
         !move(&ud, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN));
    shared->qpns[rank][1] = ud.qp->qp_num;
    meet();
    struct ibv_send_wr wr = {
        DATAGRAM, .opcode = IBV_WR_SEND,
        .wr.ud = {ibv_create_ah(base.mr->pd, &base.attr.ah_attr), shared->qpns[!rank][1]}};
    for (int datagrams = 0; !shared->finished; shared->finished += rank && count <= 0) {
        struct ibv_wc wcs[64];
        for (; datagrams < DEPTH_OF_FLOOD; datagrams++)
            NEED(!post(&ud, wr, sge_of(&ud, KiB)));
        if (rank && !unfinished)
            post_next(0);
        for (int i = ibv_poll_cq(base.cq, 64, wcs); i-- > 0;) {
            NEED(wcs[i].status == IBV_WC_SUCCESS);
            if (wcs[i].wr_id == DATAGRAM)
                datagrams--;
            else if (rank)
                unfinished--, count--;
            else
                post_receive(0);
        }
    }
}

/* Each process sends every other enough to use all of a ring. */
static void all_to_all(int count, double *figures)
{
    const int rounds = 70, size = 2 * KiB;
    create_qps(count, STREAM_DEPTH);
    for (int peer = 0; peer < count; peer++)
        connect_qp(peer, rank, (struct plan){IBV_WR_SEND, size, peer}, RECEIVES);
    meet();
    for (int round = 0; round < rounds; round++) {
        for (int i = 0; i < count * STREAM_DEPTH; i++)
            post_next(i % count);
        while (unfinished)
            poll_once();
    }
    shared->finished++;
    serve(count);
    figures[MEMORY] = memory_figure("Pss_Shmem:") / KiB;
}

int main(int argc, char **argv)
{
    const struct test tests[] = {
        {"busy-qps", busy_qps, 2},
        {"incast", incast, 17},
        {"paused-peer", paused_peer, 2},
        {"slow-poller", slow_poller, 2},
        {"leaving-peer", leaving_peer, 2},
        {"beside-silent", beside_silent, 2},
        {"one-stream", one_stream, 2},
        {"beside-starved", beside_starved, 2},
        {"beside-bulk", beside_bulk, 2},
        {"beside-floods", beside_floods, 2},
        {"with-immediate", with_immediate, 2},
        {"threads", threads, 2},
        {"all-to-all", all_to_all},
        {0},
    };
    run_ranks(argc, argv, tests, prepare);
    double least = shared->figures[1][RATE];
    for (int sender = 2; sender < ranks; sender++)
        least = shared->figures[sender][RATE] < least ? shared->figures[sender][RATE] : least;
    printf("rate=%g\nfairness=%g\n", sum_of(RATE), least * (ranks - 1) / (sum_of(RATE) ?: 1));
    printf("latency=%g\nmemory=%g\n", shared->figures[1][LATENCY], sum_of(MEMORY));
}
