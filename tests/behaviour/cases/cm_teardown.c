/* The connection manager: what the peer sees of a disconnect, a destroy or a death. */
#include "cm.h"

#include <dirent.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

CASE(a_disconnect_waits_for_the_peers, EVERYWHERE)
{
    struct link *l = connect_link(s);
    if (s->requester) {
        CHECK_EQ(rdma_disconnect(l->active), 0);
        CHECK_EQ(qp_state_of(l->active), IBV_QPS_ERR);
        CHECK(!readable_within(l->client->fd, QUIET_MS));
    }
    meet(s);
    if (s->responder) {
        EXPECT_CM(l->server, DISCONNECTED, 0);
        CHECK_EQ(qp_state_of(l->passive), IBV_QPS_RTS);
        CHECK_EQ(rdma_disconnect(l->passive), 0);
        CHECK_EQ(rdma_disconnect(l->passive), 0);
        EXPECT_CM(l->server, TIMEWAIT_EXIT, 0);
    }
    if (s->requester) {
        EXPECT_CM(l->client, DISCONNECTED, 0);
        EXPECT_CM(l->client, TIMEWAIT_EXIT, 0);
    }
}

CASE(destroying_a_connected_id_disconnects, EVERYWHERE)
{
    struct link *l = connect_link(s);
    if (s->responder)
        destroy_id(&l->passive);
    if (s->requester)
        EXPECT_CM(l->client, DISCONNECTED, 0);
}

CASE(destroying_a_disconnected_id_answers, ALONE)
{
    struct link *l = connect_link(s);
    CHECK_EQ(rdma_disconnect(l->active), 0);
    EXPECT_CM(l->server, DISCONNECTED, 0);
    destroy_id(&l->passive);
    EXPECT_CM(l->client, DISCONNECTED, 0);
}

CASE(destroying_a_request_rejects_it, ALONE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    send_request(l);
    destroy_id(&l->passive);
    EXPECT_CM(l->client, REJECTED, REJECT_CONSUMER);
}

CASE(destroying_a_listener_rejects_what_it_has_not_read, ALONE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    give_qp(l->active);
    CHECK_EQ(rdma_connect(l->active, NULL), 0);
    CHECK(readable_within(l->server->fd, PATIENCE_MS));
    destroy_id(&l->listener);
    CHECK(!readable_within(l->server->fd, 0));
    EXPECT_CM(l->client, REJECTED, REJECT_CONSUMER);
}

CASE(a_client_that_gives_up_early_makes_no_event, ALONE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    send_request(l);
    destroy_id(&l->active);
    int mask;
    AWAIT(rdma_init_qp_attr(l->passive, &(struct ibv_qp_attr){IBV_QPS_RTR}, &mask) == -1);
    CHECK_FAILS(rdma_accept(l->passive, NULL), -1, EINVAL);
    CHECK(!readable_within(l->server->fd, QUIET_MS));
}

CASE(a_client_that_gives_up_late_rejects, ALONE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    send_request(l);
    CHECK_EQ(rdma_accept(l->passive, NULL), 0);
    CHECK(readable_within(l->client->fd, PATIENCE_MS));
    destroy_id(&l->active);
    EXPECT_CM(l->server, REJECTED, REJECT_CONSUMER);
    CHECK_EQ(qp_state_of(l->passive), IBV_QPS_ERR);
}

CASE(a_destroy_does_not_wait_for_a_stopped_peer, PROCESSES)
{
    pid_t peer = trade_pids(s);
    struct link *l = connect_link(s);
    if (s->requester) {
        stop_process(peer);
        CHECK_EQ(rdma_disconnect(l->active), 0);
        double start = now_ms();
        destroy_id(&l->active);
        CHECK(now_ms() - start < 2000);
        CHECK_EQ(kill(peer, SIGCONT), 0);
    }
    meet(s);
    if (s->responder)
        EXPECT_CM(l->server, DISCONNECTED, 0);
}

/* The responder waits here to be killed. */
static void kill_responder(struct side *s)
{
    pid_t peer = trade_pids(s);
    if (s->requester)
        kill_process(peer);
    else
        sleep_ms(PATIENCE_MS);
}

/* A host where no process uses softverbs answers nothing, so this leaves one listening there. */
static void leave_a_bystander(struct side *s)
{
    pid_t requester = trade_pids(s);
    if (s->requester)
        return;
    int listening[2];
    CHECK_EQ(pipe(listening), 0);
    if (fork() == 0) {
        CHECK_EQ(rdma_listen(new_id(rdma_create_event_channel(), RDMA_PS_TCP), 1), 0);
        CHECK_EQ(write(listening[1], "", 1), 1);
        readable_within(syscall(SYS_pidfd_open, requester, 0), 2 * PATIENCE_MS);
        _exit(0);
    }
    CHECK(readable_within(listening[0], PATIENCE_MS));
}

CASE(a_killed_peer_disconnects_and_frees_its_port, PROCESSES, .responder_dies = true)
{
    leave_a_bystander(s);
    struct link *l = connect_link(s);
    kill_responder(s);
    EXPECT_CM(l->client, DISCONNECTED, 0);
    destroy_id(&l->active);
    l->active = new_id(l->client, RDMA_PS_TCP);
    resolve(l->active, s->peer_address, l->port);
    give_qp(l->active);
    CHECK_EQ(rdma_connect(l->active, NULL), 0);
    EXPECT_CM(l->client, REJECTED, REJECT_NO_SERVICE);
}

CASE(a_killed_listener_rejects, PROCESSES, .responder_dies = true)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    send_request(l);
    kill_responder(s);
    EXPECT_CM(l->client, REJECTED, REJECT_CONSUMER);
}

static int entries_in(const char *path)
{
    DIR *directory = opendir(path);
    int count = 0;
    CHECK(directory);
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

CASE(connections_leave_no_descriptor_or_thread, PROCESSES)
{
    struct link *l = connect_link(s);
    check_link_traffic(l);
    int descriptors = entries_in("/proc/self/fd"), threads = entries_in("/proc/self/task");
    for (int i = 0; i < 100; i++) {
        if (s->requester) {
            destroy_id(&l->active);
            l->active = new_id(l->client, RDMA_PS_TCP);
            resolve(l->active, s->peer_address, l->port);
        } else {
            EXPECT_CM(l->server, DISCONNECTED, 0);
            destroy_id(&l->passive);
        }
        meet(s);
        send_request(l);
        accept_request(l);
    }
    CHECK_EQ(entries_in("/proc/self/fd"), descriptors);
    CHECK_EQ(entries_in("/proc/self/task"), threads);
}
