/* The connection manager: event channels, acknowledgements and migration. */
#include "cm.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

static void start_resolving(struct side *s, struct rdma_cm_id *id)
{
    CHECK_EQ(rdma_resolve_addr(id, NULL, ADDRESS(s->address, 7), PATIENCE_MS), 0);
    CHECK(readable_within(id->channel->fd, PATIENCE_MS));
}

CASE(a_channel_is_readable_while_it_has_events, ALONE)
{
    struct rdma_event_channel *channel = open_channel(s);
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
    struct rdma_cm_event *event;
    set_nonblocking(channel->fd);
    CHECK_FAILS(rdma_get_cm_event(channel, &event), -1, EAGAIN);
    start_resolving(s, id);
    CHECK(!id->verbs);
    EXPECT_CM(channel, ADDR_RESOLVED, 0);
    CHECK(id->verbs && !readable_within(channel->fd, 0));

    CHECK_EQ(rdma_resolve_route(id, PATIENCE_MS), 0);
    CHECK(readable_within(channel->fd, PATIENCE_MS));
    destroy_id(&id);
    CHECK(!readable_within(channel->fd, 0));
    CHECK_EQ(strcmp(rdma_event_str(RDMA_CM_EVENT_TIMEWAIT_EXIT), "RDMA_CM_EVENT_TIMEWAIT_EXIT"), 0);
    CHECK_EQ(strcmp(rdma_event_str(999), "UNKNOWN EVENT"), 0);
}

CASE(a_request_holds_up_only_its_listeners_destroy, ALONE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    give_qp(l->active);
    CHECK_EQ(rdma_connect(l->active, NULL), 0);
    struct rdma_cm_event *event = take_request(l);
    destroy_id(&l->passive);
    struct background *destroy = start_background(destroy_id_call, &l->listener);
    CHECK(still_blocked(destroy));
    CHECK_EQ(rdma_ack_cm_event(event), 0);
    CHECK_EQ(finish_background(destroy), 0);
}

static void *wait_for_ever(void *channel)
{
    struct rdma_cm_event *event;
    rdma_get_cm_event(channel, &event);
    FAIL("rdma_get_cm_event returned");
}

CASE(a_waiting_thread_can_be_cancelled, ALONE)
{
    struct rdma_event_channel *channel = open_channel(s);
    pthread_t thread;
    void *result;
    CHECK_EQ(pthread_create(&thread, NULL, wait_for_ever, channel), 0);
    sleep_ms(QUIET_MS);
    CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
    resolve(id, s->address, 7);
    destroy_id(&id);
}

struct move {
    struct rdma_cm_id *id;
    struct rdma_event_channel *to;
};

static int migrate(void *argument)
{
    struct move *move = argument;
    return rdma_migrate_id(move->id, move->to);
}

CASE(migration_takes_unread_events_and_waits_for_read_ones, ALONE)
{
    struct rdma_event_channel *old = open_channel(s), *new = open_channel(s);
    struct rdma_cm_id *id = new_id(old, RDMA_PS_TCP);
    start_resolving(s, id);
    struct rdma_cm_event *event = TAKE_CM(old, ADDR_RESOLVED, 0);
    CHECK_EQ(rdma_resolve_route(id, PATIENCE_MS), 0);
    CHECK(readable_within(old->fd, PATIENCE_MS));

    struct move move = {id, new};
    struct background *migration = start_background(migrate, &move);
    CHECK(readable_within(new->fd, PATIENCE_MS) && still_blocked(migration));
    CHECK(!readable_within(old->fd, 0));
    CHECK_EQ(rdma_ack_cm_event(event), 0);
    CHECK_EQ(finish_background(migration), 0);
    CHECK(id->channel == new);
    EXPECT_CM(new, ROUTE_RESOLVED, 0);
    destroy_id(&id);
}

CASE(a_null_channel_makes_an_id_synchronous, ALONE)
{
    struct rdma_event_channel *channel = open_channel(s);
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
    CHECK_EQ(rdma_migrate_id(id, NULL), 0);
    CHECK_FAILS(rdma_migrate_id(id, NULL), -1, EINVAL);
    CHECK_EQ(rdma_resolve_addr(id, NULL, ADDRESS(s->address, 7), PATIENCE_MS), 0);
    CHECK(id->verbs && id->event->event == RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK_EQ(rdma_migrate_id(id, channel), 0);
    CHECK(!id->event);
    CHECK_EQ(rdma_resolve_route(id, PATIENCE_MS), 0);
    EXPECT_CM(channel, ROUTE_RESOLVED, 0);
    destroy_id(&id);
}

CASE(a_request_migrates_with_its_listener, ALONE, .not_on_rxe = "Linux loses the request")
{
    struct rdma_event_channel *new = open_channel(s);
    struct link *l = open_link(s, RDMA_PS_TCP);
    give_qp(l->active);
    CHECK_EQ(rdma_connect(l->active, NULL), 0);
    CHECK(readable_within(l->server->fd, PATIENCE_MS));
    CHECK_EQ(rdma_migrate_id(l->listener, new), 0);
    CHECK(!readable_within(l->server->fd, 0));
    l->server = new;
    CHECK_EQ(rdma_ack_cm_event(take_request(l)), 0);
    CHECK(l->passive->channel == new);
    give_qp(l->passive);
    accept_request(l);
}

static atomic_int fetched[RDMA_CM_EVENT_ROUTE_RESOLVED + 1];
static atomic_bool finished;

static int fetch_until_finished(void *argument)
{
    struct rdma_event_channel *channel = argument;
    struct rdma_cm_event *event;
    while (!finished) {
        if (!readable_within(channel->fd, 10) || rdma_get_cm_event(channel, &event))
            continue;
        CHECK(event->event == RDMA_CM_EVENT_ADDR_RESOLVED ||
              event->event == RDMA_CM_EVENT_ROUTE_RESOLVED);
        CHECK(event->id->verbs && !event->status);
        if (event->event == RDMA_CM_EVENT_ADDR_RESOLVED)
            CHECK_EQ(rdma_resolve_route(event->id, PATIENCE_MS), 0);
        fetched[event->event]++;
        CHECK_EQ(rdma_ack_cm_event(event), 0);
    }
    return 0;
}

CASE(events_arrive_once_while_their_id_migrates, ALONE,
     .not_on_rxe = "librdmacm's calls go to the channel that the id has just left")
{
    struct rdma_event_channel *channels[] = {open_channel(s), open_channel(s)};
    struct background *fetchers[2];
    for (int i = 0; i < 2; i++) {
        set_nonblocking(channels[i]->fd);
        fetchers[i] = start_background(fetch_until_finished, channels[i]);
    }
    for (int round = 1; round <= 300; round++) {
        struct rdma_cm_id *id = new_id(channels[0], RDMA_PS_TCP);
        CHECK_EQ(rdma_resolve_addr(id, NULL, ADDRESS(s->address, 7), PATIENCE_MS), 0);
        for (int moves = 1; moves <= round % 20; moves++)
            CHECK_EQ(rdma_migrate_id(id, channels[moves % 2]), 0);
        AWAIT(fetched[RDMA_CM_EVENT_ROUTE_RESOLVED] == round);
        destroy_id(&id);
        CHECK_EQ(fetched[RDMA_CM_EVENT_ADDR_RESOLVED], round);
    }
    finished = true;
    CHECK(!finish_background(fetchers[0]) && !finish_background(fetchers[1]));
}

CASE(a_forked_child_starts_afresh_and_leaves_its_parent_alone, ALONE,
     .not_on_rxe = "on Linux a child shares its parent's ids")
{
    struct link *l = connect_link(s);
    pid_t child = fork();
    if (child == 0) {
        CHECK(rdma_disconnect(l->active) == -1);
        rdma_destroy_id(l->passive);
        rdma_destroy_event_channel(l->server);
        check_link_traffic(connect_link(s));
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(!readable_within(l->client->fd, QUIET_MS) && !readable_within(l->server->fd, 0));
    check_link_traffic(l);
}
