/* The connection manager: threads that use one id at the same time. */
#include "cm.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#define ROUNDS 100
#define WRITES 50
#define RACERS 4

static struct rdma_event_channel *channels[2];
static struct rdma_cm_id *id;
static atomic_bool finished, settled;
/* How often each event has come: the user's by their argument, then the two of resolving. */
static atomic_int seen[WRITES + 2], seen_in_all;

static int migrate_until_settled(void *unused)
{
    (void)unused;
    for (int moves = 1; !settled; moves++) {
        CHECK_EQ(rdma_migrate_id(id, channels[moves % 2]), 0);
        if (moves % 64 == 0)
            sched_yield();
    }
    return 0;
}

static struct rdma_cm_event *try_fetch(struct rdma_event_channel *channel)
{
    struct rdma_cm_event *event;
    return readable_within(channel->fd, 10) && !rdma_get_cm_event(channel, &event) ? event : NULL;
}

static int count_events(void *channel)
{
    while (!finished) {
        struct rdma_cm_event *event = try_fetch(channel);
        if (!event)
            continue;
        CHECK(event->id == id && !event->status);
        if (event->event == RDMA_CM_EVENT_USER)
            seen[argument_of(event)]++;
        else if (event->event == RDMA_CM_EVENT_ADDR_RESOLVED)
            seen[WRITES] += id->verbs != NULL;
        else
            seen[WRITES + 1] += event->event == RDMA_CM_EVENT_ROUTE_RESOLVED;
        seen_in_all++;
        CHECK_EQ(rdma_ack_cm_event(event), 0);
    }
    return 0;
}

CASE(each_event_comes_once_while_another_thread_migrates, ALONE, NEWER_THAN_RXE)
{
    struct background *fetchers[2];
    for (int i = 0; i < 2; i++) {
        channels[i] = open_channel(s);
        set_nonblocking(channels[i]->fd);
        fetchers[i] = start_background(count_events, channels[i]);
    }
    for (int round = 1; round <= ROUNDS; round++) {
        id = new_id(channels[0], RDMA_PS_TCP);
        settled = false;
        struct background *migrator = start_background(migrate_until_settled, NULL);
        for (int i = 0; i < WRITES; i++) {
            CHECK_EQ(write_user_event(id, 0, i), 0);
            if (i == 10)
                CHECK_EQ(rdma_resolve_addr(id, NULL, ADDRESS(s->address, 7), PATIENCE_MS), 0);
            if (i == 30)
                CHECK_EQ(rdma_resolve_route(id, PATIENCE_MS), 0);
        }
        settled = true;
        CHECK_EQ(finish_background(migrator), 0);
        AWAIT(seen_in_all >= round * (int)COUNT(seen));
        destroy_id(&id);
        for (size_t i = 0; i < COUNT(seen); i++)
            CHECK_EQ(seen[i], round);
    }
    finished = true;
    CHECK(!finish_background(fetchers[0]) && !finish_background(fetchers[1]));
}

CASE(unread_events_keep_their_order_in_the_new_channel, ALONE, NEWER_THAN_RXE)
{
    struct rdma_event_channel *new = open_channel(s);
    struct link *l = open_link(s, RDMA_PS_TCP);
    struct rdma_cm_id *resident = new_id(new, RDMA_PS_TCP);
    CHECK_EQ(write_user_event(resident, 1, 0), 0);
    give_qp(l->active);
    CHECK_EQ(rdma_connect(l->active, NULL), 0);
    CHECK(readable_within(l->server->fd, PATIENCE_MS));
    CHECK(!write_user_event(l->listener, 2, 0) && !write_user_event(l->listener, 3, 0));

    CHECK_EQ(rdma_migrate_id(l->listener, new), 0);
    CHECK(!readable_within(l->server->fd, 0));
    l->server = new;
    EXPECT_CM(new, USER, 1);
    CHECK_EQ(rdma_ack_cm_event(take_request(l)), 0);
    EXPECT_CM(new, USER, 2);
    EXPECT_CM(new, USER, 3);
    give_qp(l->passive);
    accept_request(l);
    destroy_id(&resident);
}

struct racer {
    int (*call)(struct sockaddr *);
    union address address;
    pthread_barrier_t *start;
};

static int run_racer(void *argument)
{
    struct racer *racer = argument;
    pthread_barrier_wait(racer->start);
    return racer->call(&racer->address.any) ? errno : 0;
}

/* Makes the call on several threads, each with a port of its own, and returns the one that won. */
static uint16_t race(int (*call)(struct sockaddr *), const char *ip, uint16_t first_port)
{
    pthread_barrier_t start;
    struct racer racers[RACERS];
    struct background *threads[RACERS];
    pthread_barrier_init(&start, NULL, RACERS);
    for (int i = 0; i < RACERS; i++) {
        racers[i] = (struct racer){call, parse_address(ip, first_port + i), &start};
        threads[i] = start_background(run_racer, &racers[i]);
    }
    uint16_t winner = 0;
    for (int i = 0; i < RACERS; i++) {
        int error = finish_background(threads[i]);
        CHECK(error ? error == EINVAL : !winner);
        winner = error ? winner : first_port + i;
    }
    CHECK(winner);
    return winner;
}

static int bind_to(struct sockaddr *address) { return rdma_bind_addr(id, address); }

static int resolve_to(struct sockaddr *to) { return rdma_resolve_addr(id, NULL, to, PATIENCE_MS); }

static int find_route(__attribute__((unused)) struct sockaddr *to)
{
    return rdma_resolve_route(id, PATIENCE_MS);
}

static void check_holds_only(struct rdma_event_channel *channel, const char *ip, uint16_t held)
{
    for (uint16_t port = 7100; port < 7100 + RACERS; port++) {
        struct rdma_cm_id *probe = new_id(channel, RDMA_PS_TCP);
        CHECK_EQ(rdma_bind_addr(probe, ADDRESS(ip, port)) ? errno : 0,
                 port == held ? EADDRINUSE : 0);
        destroy_id(&probe);
    }
}

CASE(of_concurrent_calls_one_wins_and_the_rest_change_nothing, ALONE)
{
    struct rdma_event_channel *channel = open_channel(s);
    for (int round = 0; round < 20; round++) {
        id = new_id(channel, RDMA_PS_TCP);
        uint16_t source = race(bind_to, s->address, 7100);
        check_holds_only(channel, s->address, source);
        uint16_t destination = race(resolve_to, s->address, 7200);
        EXPECT_CM(channel, ADDR_RESOLVED, 0);
        race(find_route, s->address, 1);
        EXPECT_CM(channel, ROUTE_RESOLVED, 0);
        CHECK(!readable_within(channel->fd, 0));
        CHECK(same_address(rdma_get_local_addr(id), ADDRESS(s->address, source)));
        CHECK(same_address(rdma_get_peer_addr(id), ADDRESS(s->address, destination)));
        destroy_id(&id);
    }
}

CASE(a_second_resolve_leaves_the_first_alone, ALONE)
{
    id = new_id(open_channel(s), RDMA_PS_TCP);
    CHECK_EQ(resolve_to(ADDRESS(s->address, 7)), 0);
    CHECK_FAILS(resolve_to(ADDRESS(s->address, 8)), -1, EINVAL);
    CHECK_FAILS(bind_to(ADDRESS(s->address, 7100)), -1, EINVAL);
    EXPECT_CM(id->channel, ADDR_RESOLVED, 0);
    CHECK(same_address(rdma_get_peer_addr(id), ADDRESS(s->address, 7)) && port_of(id) != 7100);
    CHECK(!readable_within(id->channel->fd, QUIET_MS));
    destroy_id(&id);
}

/* Whether the main thread's leave or destroy has yet to return. */
static atomic_bool events_may_come;

static int check_events(void *channel)
{
    while (!finished) {
        struct rdma_cm_event *event = try_fetch(channel);
        if (!event)
            continue;
        CHECK(events_may_come && !event->status);
        sched_yield();
        CHECK(events_may_come);
        CHECK_EQ(rdma_ack_cm_event(event), 0);
    }
    return 0;
}

static struct background *start_checking(struct side *s)
{
    channels[0] = open_channel(s);
    set_nonblocking(channels[0]->fd);
    return start_background(check_events, channels[0]);
}

/* Lets the other thread get a different distance each round. */
static void dawdle(int round)
{
    for (double until = now_ms() + round % 50 * 0.002; now_ms() < until;)
        ;
}

CASE(no_join_event_outlives_its_membership, ALONE,
     .not_on_rxe = "librdmacm can attach the QP after the leave has detached it")
{
    struct background *fetcher = start_checking(s);
    union address group = group_for(s->address, 1);
    id = bound_id(channels[0], s->address, RDMA_PS_UDP);
    give_qp(id);
    union ibv_gid gid = {.raw = {[10] = 0xff, 0xff, 239, 77, 0, 1}};
    if (group.any.sa_family == AF_INET6)
        memcpy(&gid, &group.v6.sin6_addr, sizeof gid);
    for (int round = 0; round < 3 * ROUNDS; round++) {
        events_may_come = true;
        CHECK_EQ(rdma_join_multicast(id, &group.any, NULL), 0);
        dawdle(round);
        CHECK_EQ(rdma_leave_multicast(id, &group.any), 0);
        events_may_come = false;
        CHECK_EQ(ibv_detach_mcast(id->qp, &gid, 0), EINVAL);
    }
    destroy_id(&id);
    finished = true;
    CHECK_EQ(finish_background(fetcher), 0);
}

CASE(an_event_that_races_with_a_destroy_comes_intact_or_not_at_all, ALONE,
     .not_on_rxe = "librdmacm asks the kernel about an id that has gone, and reports an error")
{
    struct background *fetcher = start_checking(s);
    for (int round = 0; round < 10 * ROUNDS; round++) {
        events_may_come = true;
        id = new_id(channels[0], RDMA_PS_TCP);
        CHECK_EQ(resolve_to(ADDRESS(s->address, 7)), 0);
        dawdle(round);
        destroy_id(&id);
        events_may_come = false;
    }
    finished = true;
    CHECK_EQ(finish_background(fetcher), 0);
}
