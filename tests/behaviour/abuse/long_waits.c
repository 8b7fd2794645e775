/* Waits that the library may spend spinning, or for its peer's help. */
#include "end.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/time.h>

static sigjmp_buf way_out;
static volatile sig_atomic_t alarms, jumps;

static void on_alarm(int signal)
{
    (void)signal;
    alarms++;
    if (jumps)
        siglongjmp(way_out, 1);
}

static int await_event(struct end *e)
{
    struct ibv_cq *cq;
    void *context;
    int status = ibv_get_cq_event(e->channel, &cq, &context);
    if (!status)
        ibv_ack_cq_events(cq, 1);
    return status;
}

static void wait_briefly_often(struct end *e)
{
    for (int i = 0; i < 100; i++) {
        CHECK(!ibv_req_notify_cq(e->send_cq, 0));
        POST(e, request(e, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 8));
        CHECK(!await_event(e));
        EXPECT(e->send_cq, 1, SUCCESS);
    }
}

/* A signal can also come just before the call, on a NIC too, so only most must be noticed. */
CASE(a_signal_early_in_a_wait_for_an_event_ends_it, PROCESSES)
{
    enum { ROUNDS = 30 };
    static int missed;
    struct end *e = connect_ends(s, OPTIONS(.channel = true));
    CHECK(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm}, NULL));
    for (volatile int round = 0; round < ROUNDS; round++) {
        if (s->requester) {
            wait_briefly_often(e);
            RECEIVE(e, 2, 0, 8);
            CHECK(!ibv_req_notify_cq(e->recv_cq, 0));
            alarms = 0, jumps = round % 3 == 0;
            if (!sigsetjmp(way_out, 1)) {
                CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 50000}, {0, 60}}, NULL));
                int before = alarms;
                CHECK_FAILS(await_event(e), -1, EINTR);
                missed += !before && alarms > 1;
            }
            CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){}, NULL));
        }
        meet(s);
        if (s->responder) {
            POST(e, request(e, IBV_WR_SEND, 3, 8));
            EXPECT(e->send_cq, 3, SUCCESS);
        } else {
            CHECK(readable_within(e->channel->fd, PATIENCE_MS) && !await_event(e));
            EXPECT(e->recv_cq, 2, SUCCESS);
        }
    }
    CHECK(missed < ROUNDS / 6);
}

static int stop_soon(void *pid)
{
    sleep_ms(3);
    stop_process(*(pid_t *)pid);
    return 0;
}

CASE(long_writes_go_on_when_their_target_stops, PROCESSES, .not_on_wire = "the target must run")
{
    struct end *e = connect_ends(s, OPTIONS(.size = MiB));
    pid_t peer = trade_pids(s);
    warm_up(e, IBV_WR_RDMA_WRITE, MiB);
    for (int round = 0; round < 60 && s->requester; round++) {
        struct background *stopper = start_background(stop_soon, &peer);
        for (double end = now_ms() + 8; now_ms() < end;) {
            struct ibv_wc wc;
            POST(e, request(e, IBV_WR_RDMA_WRITE, 1, MiB));
            while (!ibv_poll_cq(e->send_cq, 1, &wc))
                CHECK(now_ms() < end + PATIENCE_MS);
            CHECK_EQ(wc.status, IBV_WC_SUCCESS);
        }
        finish_background(stopper);
        CHECK(!kill(peer, SIGCONT));
    }
}
