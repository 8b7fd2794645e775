/* What comes after a connection or a process must not be taken for it. */
#include "end.h"

#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define RECEIVES 32
/* The broker gives a dead process's QP numbers out again after this long. */
#define SLOT_REUSE_MS 5200
#define SLOT(qpn) ((qpn) >> 14)

CASE(send_from_before_a_reset_is_not_delivered, PROCESSES)
{
    struct end *busy = connect_ends(s, OPTIONS(.depth = RECEIVES + 1));
    struct end *e = connect_ends(s, OPTIONS());
    for (int id = 0; s->responder && id < RECEIVES; id++)
        RECEIVE(busy, id, 0, 8);
    RECEIVE(e, 1, 0, 8);
    meet(s);
    if (s->requester) {
        /* The last of these finds no receive, and the SEND of the other QP comes behind it. */
        for (int id = 0; id <= RECEIVES; id++)
            POST(busy, request(busy, IBV_WR_SEND, id, 8));
        POST(e, request(e, IBV_WR_SEND, 1, 8));
    }
    meet(s);
    move_to(e, IBV_QPS_RESET);
    meet(s);
    bring_to(e, IBV_QPS_RTS);
    check_traffic(e);
}

/* A process that connects to whoever is at the other end of `socket`, and then waits to be killed.
 */
static pid_t start_responder(struct side s, int socket)
{
    pid_t child = fork();
    if (!child) {
        s.requester = false, s.topology = PROCESSES, s.socket = socket;
        connect_ends(&s, OPTIONS());
        pause();
    }
    return child;
}

static void connect_twice(struct side s, int socket)
{
    s.responder = false, s.topology = PROCESSES, s.socket = socket;
    struct end *first = connect_ends(&s, OPTIONS()), *e = open_end(&s, OPTIONS(.timeout = 14));
    raise(SIGSTOP);
    introduce(e);
    CHECK_EQ(SLOT(e->peer.qpn), SLOT(first->peer.qpn));
    bring_to(e, IBV_QPS_RTS);
    meet(&s);
    POST(e, request(e, IBV_WR_RDMA_WRITE, 1, 8));
    EXPECT(e->send_cq, 1, SUCCESS);
}

CASE(stopped_process_reaches_the_successor_of_its_dead_peer, ALONE)
{
    enum { PAIRS_AT_ONCE = 6 };
    int sockets[PAIRS_AT_ONCE][2], status;
    pid_t responders[PAIRS_AT_ONCE], requesters[PAIRS_AT_ONCE];
    for (int i = 0; i < PAIRS_AT_ONCE; i++) {
        CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets[i]), 0);
        responders[i] = start_responder(*s, sockets[i][0]);
        CHECK(readable_within(sockets[i][1], PATIENCE_MS));
        if (!(requesters[i] = fork()))
            connect_twice(*s, sockets[i][1]), _exit(0);
        CHECK(waitpid(requesters[i], &status, WUNTRACED) > 0 && WIFSTOPPED(status));
    }
    for (int i = 0; i < PAIRS_AT_ONCE; i++)
        CHECK(!kill(responders[i], SIGKILL) && waitpid(responders[i], NULL, 0) > 0);
    sleep_ms(SLOT_REUSE_MS);
    for (int i = 0; i < PAIRS_AT_ONCE; i++) {
        responders[i] = start_responder(*s, sockets[i][0]);
        CHECK(readable_within(sockets[i][1], PATIENCE_MS));
    }
    for (int i = 0; i < PAIRS_AT_ONCE; i++) {
        CHECK(!kill(requesters[i], SIGCONT) && waitpid(requesters[i], &status, 0) > 0);
        kill(responders[i], SIGKILL);
        CHECK_EQ(status, 0);
    }
}
