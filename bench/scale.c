/*
 * scale TEST COUNT: does one thing at that size, and prints its figures as NAME=VALUE.
 * Times are in microseconds and memory in KiB, each for one object, link or round trip.
 */
#include "ranks.h"

#define QUEUE_DEPTH 128
#define SEND_ID 1

static struct ibv_pd *pd;
static struct end ends[MOST_QPS];

static double resident(void) { return memory_figure("Pss:"); }

/* All QPs of a process share the first end's CQ and buffer. */
static void open_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    NEED(devices && devices[0] && (pd = ibv_alloc_pd(ibv_open_device(devices[0]))));
    ends[0] = make_end(pd, IBV_QPT_RC);
    NEED(!ibv_resize_cq(ends[0].cq, 1000) && !ibv_destroy_qp(ends[0].qp));
}

static void create_qp(int index)
{
    struct end *end = &ends[index];
    *end = ends[0];
    struct ibv_qp_init_attr init = {
        NULL, end->cq, end->cq, .cap = {QUEUE_DEPTH, QUEUE_DEPTH, 1, 1}, IBV_QPT_RC, 1};
    NEED(end->qp = ibv_create_qp(pd, &init));
    shared->qpns[rank][index] = end->qp->qp_num;
}

static void connect_qp(int index, int peer, int peers_index)
{
    ends[index].attr.dest_qp_num = shared->qpns[peer][peers_index];
    connect_end(&ends[index]);
    receive(&ends[index], 8);
}

static void send_message(int index)
{
    NEED(
        !post(&ends[index], (struct ibv_send_wr){SEND_ID, .opcode = IBV_WR_SEND}, sge_of(ends, 8)));
}

static void await_message(void)
{
    for (struct ibv_wc wc = {SEND_ID}; wc.wr_id == SEND_ID;)
        NEED(ibv_poll_cq(ends[0].cq, 1, &wc) >= 0 && !wc.status);
}

/* The mean round trip on the first QP. */
static double ping_pong(int rounds)
{
    meet();
    double start = now();
    for (int round = 0; round < rounds; round++) {
        if (rank % 2)
            send_message(0);
        await_message();
        receive(ends, 8);
        if (!(rank % 2))
            send_message(0);
    }
    return (now() - start) / rounds;
}

static void pair_up(int first, int end)
{
    for (int i = first; i < end; i++)
        create_qp(i);
    meet();
    for (int i = first; i < end; i++)
        connect_qp(i, rank ^ 1, i);
    meet();
}

/* Each of the idle QPs has carried a message each way. */
static void qps(int count, double *figures)
{
    keep_to_own_core();
    pair_up(0, 1);
    ping_pong(2000);
    double memory = resident(), start = now();
    pair_up(1, 1 + count);
    for (int i = 1; i <= count; i++) {
        send_message(i);
        await_message();
    }
    figures[0] = (now() - start) / (count ?: 1);
    figures[1] = (resident() - memory) / (count ?: 1);
    figures[2] = ping_pong(300000);
}

static void regions(int count, double *figures)
{
    struct ibv_mr **all = calloc(count, sizeof *all);
    char *bytes = malloc(count * 4096ul);
    double memory = resident(), start = now();
    for (int i = 0; i < count; i++)
        NEED(all[i] = ibv_reg_mr(pd, bytes + i * 4096ul, 4096, IBV_ACCESS_LOCAL_WRITE));
    figures[1] = (resident() - memory) / count;
    for (int i = 0; i < count; i++)
        NEED(!ibv_dereg_mr(all[i]));
    figures[0] = (now() - start) / count;
}

/* Every process connects to every other, and sends it a message. */
static void mesh(int count, double *figures)
{
    meet();
    double memory = resident(), start = now();
    for (int peer = 0; peer < count; peer++)
        create_qp(peer);
    meet();
    for (int peer = 0; peer < count; peer++)
        connect_qp(peer, peer, rank);
    meet();
    for (int peer = 0; peer < count; peer++)
        send_message(peer);
    for (int peer = 0; peer < count; peer++)
        await_message();
    meet();
    figures[0] = (now() - start) / count / count;
    figures[1] = (resident() - memory) / count;
}

static void crowd(int count, double *figures)
{
    pair_up(0, 1);
    figures[2] = ping_pong(5000);
}

/* Its "time" is the percentage of a core that a connected process uses. */
static void idle(int seconds, double *figures)
{
    crowd(2, figures);
    usleep(200000);
    double used = microseconds(CLOCK_PROCESS_CPUTIME_ID);
    sleep(seconds);
    figures[0] = (microseconds(CLOCK_PROCESS_CPUTIME_ID) - used) / seconds / 1e4;
}

static void prepare(void)
{
    memset(ends, 0, sizeof ends);
    open_device();
}

int main(int argc, char **argv)
{
    const struct test tests[] = {{"qps", qps, 2},  {"regions", regions, 1}, {"mesh", mesh},
                                 {"crowd", crowd}, {"idle", idle, 2},       {0}};
    run_ranks(argc, argv, tests, prepare);
    const char *names[] = {"time", "memory", "trip"};
    for (int figure = 0; figure < 3; figure++)
        printf("%s=%g\n", names[figure], sum_of(figure) / ranks);
}
