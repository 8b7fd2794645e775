/* What one QP, thread or process does must not fail or hold up another. */
#include "cm.h"
#include "end.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#define UNPOLLED 16

/* A wait of 50 ms for each would outlast the harness's patience. */
CASE(qps_without_receives_get_rnr_and_hold_up_nobody, PROCESSES)
{
    struct end *first = connect_ends(s, OPTIONS()), *ends[500];
    for (size_t i = 0; i < COUNT(ends); i++) {
        ends[i] = connect_ends(s, OPTIONS(.context = first->context, .size = 4 * KiB,
                                          .depth = UNPOLLED + 1, .rnr_retry = 0));
        for (int id = 0; s->responder && id < UNPOLLED; id++)
            RECEIVE(ends[i], id, 0, 8);
    }
    meet(s);
    double start = now_ms();
    for (size_t i = 0; s->requester && i < COUNT(ends); i++)
        for (int id = 0; id <= UNPOLLED; id++) {
            struct request send = request(ends[i], IBV_WR_SEND, id, 8);
            POST(ends[i], id < UNPOLLED ? unsignaled(send) : send);
        }
    check_traffic(first);
    for (size_t i = 0; s->requester && i < COUNT(ends); i++)
        EXPECT(ends[i]->send_cq, UNPOLLED, RNR_RETRY_EXC_ERR);
    CHECK(now_ms() - start < PATIENCE_MS);
}

CASE(a_post_leaves_long_copies_to_later_turns, PROCESSES)
{
    struct end *e = connect_ends(s, OPTIONS(.size = 64 * MiB));
    struct request writes[16];
    struct ibv_wc wcs[COUNT(writes)];
    warm_up(e, IBV_WR_RDMA_WRITE, MiB);
    if (s->responder)
        return;
    for (size_t id = 0; id < COUNT(writes); id++) {
        writes[id] = request(e, IBV_WR_RDMA_WRITE, id, 64 * MiB);
        POST(e, writes[id]);
    }
    int finished = ibv_poll_cq(e->send_cq, COUNT(wcs), wcs);
    CHECK(finished < (int)COUNT(writes));
    move_to(e, IBV_QPS_ERR);
}

CASE(a_short_timeout_bridges_a_pause, PROCESSES)
{
    struct end *e = connect_ends(s, OPTIONS(.timeout = 1, .retry_cnt = 7));
    pid_t peer = trade_pids(s);
    if (s->responder)
        return;
    stop_process(peer);
    POST(e, request(e, IBV_WR_RDMA_WRITE, 1, 8));
    sleep_ms(QUIET_MS);
    CHECK_EQ(kill(peer, SIGCONT), 0);
    EXPECT(e->send_cq, 1, SUCCESS);
}

static void spin_for(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    while (!ibv_poll_cq(cq, 1, &wc))
        continue;
    CHECK_EQ(wc.status, IBV_WC_SUCCESS);
}

/* After a run of quick answers, an ACK waits for the next one. */
CASE(a_received_message_is_acknowledged_after_a_kill, PROCESSES, .responder_dies = true)
{
    struct end *e = connect_ends(s, OPTIONS(.timeout = 16, .retry_cnt = 3));
    RECEIVE(e, 0, 0, 8);
    meet(s);
    for (int left = 200; left--;) {
        if (s->responder) {
            spin_for(e->recv_cq);
            if (!left)
                raise(SIGKILL);
            RECEIVE(e, 0, 0, 8);
        }
        POST(e, request(e, IBV_WR_SEND, 0, 8));
        spin_for(e->send_cq);
        if (s->requester && left) {
            spin_for(e->recv_cq);
            RECEIVE(e, 0, 0, 8);
        }
    }
}

CASE(a_send_completes_before_the_disconnect_that_it_causes, PROCESSES)
{
    for (int round = 0; round < 100; round++) {
        struct link *l = connect_link(s);
        struct ibv_wc wc;
        if (s->responder)
            CHECK_EQ(rdma_post_recvv(l->passive, NULL, NULL, 0), 0);
        meet(s);
        if (s->responder) {
            spin_for(l->passive->recv_cq);
            CHECK_EQ(rdma_disconnect(l->passive), 0);
        } else {
            CHECK_EQ(rdma_post_sendv(l->active, NULL, NULL, 0, IBV_SEND_SIGNALED), 0);
            EXPECT_CM(l->client, DISCONNECTED, 0);
            CHECK_EQ(rdma_disconnect(l->active), 0);
            CHECK_EQ(ibv_poll_cq(l->active->send_cq, 1, &wc), 1);
            CHECK_EQ(wc.status, IBV_WC_SUCCESS);
        }
    }
}

static int open_descriptors(void)
{
    int count = 0;
    for (int fd = 0; fd < 1024; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

CASE(peers_that_come_and_go_leave_no_descriptors, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS());
    int before = open_descriptors();
    for (int peer = 0; peer < 120; peer++) {
        int cards[2], done[2], status;
        CHECK(!pipe(cards) && !pipe(done));
        pid_t child = fork();
        if (!child) {
            struct side own = {true, true, ALONE, s->device, s->gid_index};
            CHECK(write(cards[1], &open_end(&own, OPTIONS())->mine, sizeof e->peer) > 0);
            _exit(read(done[0], &status, 1) != 1);
        }
        CHECK_EQ(read(cards[0], &e->peer, sizeof e->peer), sizeof e->peer);
        move_to(e, IBV_QPS_RESET);
        bring_to(e, IBV_QPS_RTS);
        CHECK(write(done[1], "", 1) == 1 && waitpid(child, &status, 0) == child && !status);
        for (int i = 0; i < 2; i++)
            close(cards[i]), close(done[i]);
    }
    AWAIT(open_descriptors() <= before + 64);
}

CASE(a_full_standard_error_holds_up_no_qp, PROCESSES)
{
    struct end *bad = connect_ends(s, OPTIONS()), *good = connect_ends(s, OPTIONS());
    int saved = dup(STDERR_FILENO), ends[2];
    char text[4096] = "";
    CHECK(!pipe2(ends, O_NONBLOCK));
    while (write(ends[1], text, sizeof text) > 0)
        continue;
    CHECK(!fcntl(ends[1], F_SETFL, 0) && dup2(ends[1], STDERR_FILENO) >= 0);
    meet(s);
    if (s->requester) {
        struct request r = request(bad, IBV_WR_RDMA_WRITE, 1, 8);
        aim(&r, bad->peer.address, bad->peer.rkey ^ 1);
        POST(bad, r);
        EXPECT(bad->send_cq, 1, REM_ACCESS_ERR);
    }
    meet(s);
    check_traffic(good);
    AWAIT(read(ends[0], text, sizeof text) > 0 && memmem(text, sizeof text, "rkey", 4));
    CHECK(dup2(saved, STDERR_FILENO) >= 0);
}
