/* Peers that never call the library, die, stop or fork. */
#include "end.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static void check_one_sided_requests(struct end *e)
{
    for (size_t size = 16; size <= MiB; size *= 256) {
        fill(e->local, size, size);
        POST(e, request(e, IBV_WR_RDMA_WRITE, 1, size));
        EXPECT(e->send_cq, 1, SUCCESS);
        memset(e->local, 0, size);
        POST(e, request(e, IBV_WR_RDMA_READ, 2, size));
        EXPECT(e->send_cq, 2, SUCCESS);
        CHECK_FILLED(e->local, size, size);
    }
    POST(e, request(e, IBV_WR_ATOMIC_FETCH_AND_ADD, 3, 8));
    EXPECT(e->send_cq, 3, SUCCESS);
}

CASE(target_never_calls_the_library, PAIRS)
{
    struct end *e = connect_ends(s, OPTIONS(.size = MiB));
    if (s->requester)
        check_one_sided_requests(e);
}

CASE(target_stops_polling_without_notice, PAIRS)
{
    struct end *e = connect_ends(s, OPTIONS(.size = MiB));
    for (int round = 0; round < 20; round++) {
        check_traffic(e);
        if (s->requester) {
            sleep_ms(0.1 * round);
            POST(e, request(e, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 8));
            EXPECT(e->send_cq, 1, SUCCESS);
        }
    }
}

CASE(target_stops_spinning_without_notice, PAIRS)
{
    struct end *e = connect_ends(s, OPTIONS());
    for (int burst = 1; burst <= 16; burst++) {
        for (int id = 0; s->responder && id < burst; id++)
            RECEIVE(e, id, 0, 8);
        sleep_ms(5);
        meet(s);
        double deadline = now_ms() + PATIENCE_MS;
        for (int id = 0; id < burst; id++) {
            struct ibv_wc wc;
            if (s->requester)
                POST(e, request(e, IBV_WR_SEND, id, 8));
            while (ibv_poll_cq(s->requester ? e->send_cq : e->recv_cq, 1, &wc) == 0)
                CHECK(now_ms() < deadline);
            CHECK_EQ(wc.status, IBV_WC_SUCCESS);
        }
        if (s->requester) {
            POST(e, request(e, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 8));
            EXPECT(e->send_cq, 1, SUCCESS);
        }
        meet(s);
    }
}

CASE(sender_never_polls, PAIRS)
{
    struct end *e = connect_ends(s, OPTIONS(.size = 4 * MiB));
    fill(e->local, 4 * MiB, 1);
    for (int id = 0; id < 4; id++) {
        if (s->requester) {
            POST(e, request(e, IBV_WR_SEND, id, 4 * MiB));
        } else {
            RECEIVE(e, id, 0, 4 * MiB);
            EXPECT(e->recv_cq, id, SUCCESS);
            CHECK_FILLED(e->exposed, 4 * MiB, 1);
        }
    }
}

static long context_switches(void)
{
    struct rusage usage;
    CHECK_EQ(getrusage(RUSAGE_SELF, &usage), 0);
    return usage.ru_nvcsw + usage.ru_nivcsw;
}

static bool sleeps_undisturbed(void)
{
    long before = context_switches();
    sleep_ms(200);
    /* The sleep itself is one switch, and being preempted around it may add one. */
    return context_switches() - before <= 2;
}

CASE(idle_process_never_wakes, PROCESSES)
{
    check_traffic(connect_ends(s, OPTIONS()));
    AWAIT(sleeps_undisturbed());
}

/* Gives up after 0.4 s: long enough that a live peer on a busy machine answers in time. */
#define IMPATIENT .timeout = 15, .retry_cnt = 2
#define RETRY_TIME_MS 403

static void check_peer_is_lost(struct end *e, int requests)
{
    EXPECT(e->send_cq, 0, RETRY_EXC_ERR);
    for (int id = 1; id < requests; id++)
        EXPECT(e->send_cq, id, WR_FLUSH_ERR);
}

CASE(killed_with_sends_outstanding, PROCESSES, .responder_dies = true)
{
    struct end *e = connect_ends(s, OPTIONS(IMPATIENT, .size = MiB));
    pid_t peer = trade_pids(s);
    if (s->responder)
        pause();
    for (int id = 0; id < 6; id++)
        POST(e, request(e, IBV_WR_SEND, id, id % 2 ? MiB : 8));
    CHECK(stays_empty(e->send_cq));
    kill_process(peer);
    check_peer_is_lost(e, 6);
}

CASE(killed_between_writes, PROCESSES, .responder_dies = true)
{
    struct end *e = connect_ends(s, OPTIONS(IMPATIENT));
    warm_up(e, IBV_WR_RDMA_WRITE, 64 * KiB);
    pid_t peer = trade_pids(s);
    if (s->responder)
        pause();
    kill_process(peer);
    POST(e, request(e, IBV_WR_RDMA_WRITE, 0, 64 * KiB));
    check_peer_is_lost(e, 1);
}

CASE(killed_but_survived_by_a_child, PROCESSES, .responder_dies = true,
     .rxe_differs = "the child keeps the QP alive")
{
    struct end *e = connect_ends(s, OPTIONS(IMPATIENT));
    warm_up(e, IBV_WR_RDMA_WRITE, 8);
    if (s->responder && fork() == 0) {
        /* Lives until the requester has finished. */
        readable_within(s->socket, 2 * PATIENCE_MS);
        _exit(0);
    }
    pid_t peer = trade_pids(s);
    if (s->responder)
        pause();
    kill_process(peer);
    POST(e, request(e, IBV_WR_RDMA_WRITE, 0, 8));
    enum ibv_wc_status status = NEXT_COMPLETION(e->send_cq).status;
    CHECK_EQ(write(s->socket, "", 1), 1);
    CHECK_EQ(status, IBV_WC_RETRY_EXC_ERR);
}

CASE(replaced_by_another_program, PROCESSES, .responder_dies = true)
{
    struct end *e = connect_ends(s, OPTIONS(IMPATIENT));
    warm_up(e, IBV_WR_RDMA_WRITE, 64 * KiB);
    pid_t peer = trade_pids(s);
    if (s->responder)
        CHECK(execlp("sleep", "sleep", "60", NULL) == 0);
    enum ibv_wc_status status = IBV_WC_SUCCESS;
    AWAIT(try_post(e, request(e, IBV_WR_RDMA_WRITE, 0, 64 * KiB)) ||
          (status = NEXT_COMPLETION(e->send_cq).status) != IBV_WC_SUCCESS);
    kill_process(peer);
    CHECK_EQ(status, IBV_WC_RETRY_EXC_ERR);
}

CASE(stopped_peer_blocks_no_call, PROCESSES)
{
    struct end *e = connect_ends(s, OPTIONS(.size = 4 * MiB));
    struct end *fresh = open_end(s, OPTIONS());
    introduce(fresh);
    pid_t peer = trade_pids(s);
    if (s->responder) {
        /* Gets stopped in the middle of writing to the requester. */
        memset(e->local, 0xff, 4 * MiB);
        for (struct ibv_wc wc; !readable_within(s->socket, 0); ibv_poll_cq(e->send_cq, 1, &wc))
            try_post(e, request(e, IBV_WR_RDMA_WRITE, 1, 4 * MiB));
        return;
    }
    AWAIT(((volatile uint8_t *)e->exposed)[4 * MiB - 1]);
    stop_process(peer);
    for (int id = 0; id < 16; id++)
        POST(e, request(e, id % 2 ? IBV_WR_RDMA_WRITE : IBV_WR_SEND, id, 4 * MiB));
    CHECK(stays_empty(e->send_cq));
    CHECK_EQ(ibv_dereg_mr(e->exposed_mr), 0);
    move_to(e, IBV_QPS_ERR);
    for (int id = 0; id < 16; id++)
        EXPECT(e->send_cq, id, WR_FLUSH_ERR);
    CHECK_EQ(ibv_dereg_mr(e->local_mr), 0);
    CHECK_EQ(ibv_destroy_qp(e->qp), 0);
    e->qp = NULL;
    e->local_mr = e->exposed_mr = NULL;
    bring_to(fresh, IBV_QPS_RTS);
    POST(fresh, request(fresh, IBV_WR_SEND, 1, 8));
    move_to(fresh, IBV_QPS_RESET);

    /* Nor does the interrupted WRITE go on when its sender does. */
    memset(e->exposed, 0, 4 * MiB);
    CHECK_EQ(kill(peer, SIGCONT), 0);
    sleep_ms(QUIET_MS);
    CHECK(is_zero(e->exposed, 4 * MiB));
}

CASE(stopped_peer_outlasts_the_retry_time, PROCESSES,
     .not_on_wire = "a stopped process acknowledges nothing")
{
    struct end *e = connect_ends(s, OPTIONS(IMPATIENT, .size = 4 * MiB));
    if (s->responder) {
        RECEIVE(e, 1, 0, 8);
        RECEIVE(e, 2, 0, 4 * MiB);
    }
    pid_t peer = trade_pids(s);
    if (s->requester) {
        stop_process(peer);
        fill(e->local, 4 * MiB, 1);
        POST(e, request(e, IBV_WR_SEND, 1, 8));
        POST(e, request(e, IBV_WR_SEND, 2, 4 * MiB));
        sleep_ms(2 * RETRY_TIME_MS);
        CHECK_EQ(kill(peer, SIGCONT), 0);
    }
    for (int id = 1; id <= 2; id++)
        EXPECT(s->requester ? e->send_cq : e->recv_cq, id, SUCCESS);
    if (s->responder)
        CHECK_FILLED(e->exposed, 4 * MiB, 1);
}

CASE(stopped_peer_is_lost_after_the_retry_time, PROCESSES,
     .only_on_wire = "shared memory shows that the peer is alive")
{
    struct end *e = connect_ends(s, OPTIONS(IMPATIENT));
    if (s->responder)
        RECEIVE(e, 0, 0, 8);
    pid_t peer = trade_pids(s);
    if (s->requester) {
        stop_process(peer);
        double start = now_ms();
        POST(e, request(e, IBV_WR_SEND, 0, 8));
        POST(e, request(e, IBV_WR_RDMA_WRITE, 1, 8));
        check_peer_is_lost(e, 2);
        CHECK(now_ms() - start > RETRY_TIME_MS - 1);
        CHECK_EQ(kill(peer, SIGCONT), 0);
    }
}

static void check_child_succeeds(pid_t child)
{
    int status;
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK_EQ(status, 0);
}

CASE(forked_child_makes_new_objects, PROCESSES, .rxe_differs = "refuses a child's post with EACCES")
{
    struct end *e = connect_ends(s, OPTIONS());
    check_traffic(e);
    /* The two children talk over their parents' socket, while the parents wait. */
    pid_t child = fork();
    if (child == 0) {
        alarm(PATIENCE_MS / 1000);
        check_traffic(connect_ends(s, OPTIONS(.context = e->context)));
        check_traffic(connect_ends(s, OPTIONS()));
        exit(0);
    }
    check_child_succeeds(child);
    check_traffic(e);
}

CASE(forked_child_cannot_harm_inherited_objects, PROCESSES,
     .not_on_rxe = "shares them with the child")
{
    struct end *e = connect_ends(s, OPTIONS());
    check_traffic(e);
    pid_t child = fork();
    if (child == 0) {
        alarm(PATIENCE_MS / 1000);
        struct ibv_wc wc;
        CHECK(try_post(e, request(e, IBV_WR_SEND, 1, 8)) != 0);
        CHECK(ibv_poll_cq(e->send_cq, 1, &wc) <= 0);
        ibv_destroy_qp(e->qp);
        ibv_dereg_mr(e->exposed_mr);
        ibv_close_device(e->context);
        exit(0);
    }
    check_child_succeeds(child);
    check_traffic(e);
}
