/* rdma_destroy_id in each state of a connection, with the peer running and with it stopped. */
#include "cm.h"

#include <signal.h>

/* How far the two sides go. The client is the one that disconnects. */
enum stage { UNREAD, REQUESTED, ACCEPTED, CONNECTED, DISCONNECTING, DISCONNECTED };
enum victim { CLIENT, SERVER, LISTENER };
/* Timewait, which is the shortest of the timers, lasts twice as long. */
#define NO_TIMER_MS 256
#define NOTHING RDMA_CM_EVENT_ADDR_RESOLVED

static const struct scene {
    const char *state;
    enum rdma_port_space space;
    enum stage stage;
    enum victim victim;
    enum rdma_cm_event_type peer_sees;
    int status;
} scenes[] = {
    {"LISTEN", RDMA_PS_TCP, UNREAD, LISTENER, RDMA_CM_EVENT_REJECTED, REJECT_CONSUMER},
    {"REQ_SENT", RDMA_PS_TCP, REQUESTED, CLIENT, NOTHING},
    {"REQ_RCVD", RDMA_PS_TCP, REQUESTED, SERVER, RDMA_CM_EVENT_REJECTED, REJECT_CONSUMER},
    {"REP_RCVD", RDMA_PS_TCP, ACCEPTED, CLIENT, RDMA_CM_EVENT_REJECTED, REJECT_CONSUMER},
    {"REP_SENT", RDMA_PS_TCP, ACCEPTED, SERVER, RDMA_CM_EVENT_REJECTED, REJECT_CONSUMER},
    {"ESTABLISHED, active", RDMA_PS_TCP, CONNECTED, CLIENT, RDMA_CM_EVENT_DISCONNECTED},
    {"ESTABLISHED, passive", RDMA_PS_TCP, CONNECTED, SERVER, RDMA_CM_EVENT_DISCONNECTED},
    {"DREQ_SENT", RDMA_PS_TCP, DISCONNECTING, CLIENT, NOTHING},
    {"DREQ_RCVD", RDMA_PS_TCP, DISCONNECTING, SERVER, RDMA_CM_EVENT_DISCONNECTED},
    {"TIMEWAIT", RDMA_PS_TCP, DISCONNECTED, CLIENT, RDMA_CM_EVENT_TIMEWAIT_EXIT},
    {"SIDR_REQ_SENT", RDMA_PS_UDP, REQUESTED, CLIENT, NOTHING},
    {"SIDR_REQ_RCVD", RDMA_PS_UDP, REQUESTED, SERVER, RDMA_CM_EVENT_UNREACHABLE, 2},
};

/* The QPs are the application's own, so that no fetch takes a step by itself. */
static struct link *reach(struct side *s, const struct scene *scene)
{
    struct link *l = open_link(s, scene->space);
    static unsigned links;
    struct rdma_conn_param param = {.qp_num = 1000 + 2 * links++ + s->responder};
    if (s->requester) {
        CHECK_EQ(rdma_connect(l->active, &param), 0);
        if (scene->stage >= ACCEPTED)
            EXPECT_CM(l->client, CONNECT_RESPONSE, 0);
        if (scene->stage >= CONNECTED)
            CHECK_EQ(rdma_establish(l->active), 0);
    } else {
        CHECK(readable_within(l->server->fd, PATIENCE_MS));
        if (scene->stage >= REQUESTED)
            CHECK_EQ(rdma_ack_cm_event(take_request(l)), 0);
        if (scene->stage >= ACCEPTED)
            CHECK_EQ(rdma_accept(l->passive, &param), 0);
        if (scene->stage >= CONNECTED)
            EXPECT_CM(l->server, ESTABLISHED, 0);
    }
    meet(s);
    if (scene->stage >= DISCONNECTING && s->requester)
        CHECK_EQ(rdma_disconnect(l->active), 0);
    if (scene->stage >= DISCONNECTING && s->responder)
        EXPECT_CM(l->server, DISCONNECTED, 0);
    if (scene->stage >= DISCONNECTED && s->responder)
        CHECK_EQ(rdma_disconnect(l->passive), 0);
    if (scene->stage >= DISCONNECTED && s->requester)
        EXPECT_CM(l->client, DISCONNECTED, 0);
    meet(s);
    return l;
}

static void watch(struct link *l, const struct scene *scene)
{
    struct rdma_event_channel *channel = l->side->requester ? l->client : l->server;
    if (scene->peer_sees == NOTHING)
        CHECK(!readable_within(channel->fd, QUIET_MS));
    else
        rdma_ack_cm_event(take_cm_at(__FILE__, __LINE__, channel, scene->peer_sees, scene->status));
    /* A request that is not accepted has no events, but learns that it is over. */
    int mask;
    if (scene->space == RDMA_PS_TCP && scene->stage == REQUESTED && scene->victim == CLIENT)
        AWAIT(rdma_init_qp_attr(l->passive, &(struct ibv_qp_attr){IBV_QPS_RTR}, &mask) == -1);
}

/* Returns whether the destroy ended before any timer could have. */
static bool play_scene(struct side *s, const struct scene *scene, pid_t peer, bool stop_peer)
{
    struct link *l = reach(s, scene);
    bool ours = (scene->victim == CLIENT) == s->requester, prompt = true, peer_prompt;
    if (ours) {
        struct rdma_cm_id **victims[] = {&l->active, &l->passive, &l->listener};
        if (stop_peer)
            stop_process(peer);
        double start = now_ms();
        destroy_id(victims[scene->victim]);
        prompt = now_ms() - start < NO_TIMER_MS;
        CHECK_EQ(kill(peer, SIGCONT), 0);
    }
    trade(s, &prompt, &peer_prompt, sizeof prompt);
    if (!ours)
        watch(l, scene);
    return prompt && peer_prompt;
}

static void destroy_in_each_state(struct side *s, bool stop_peer)
{
    pid_t peer = trade_pids(s);
    for (const struct scene *scene = scenes; scene < scenes + COUNT(scenes); scene++) {
        note("%s", scene->state);
        /* A busy machine may delay one destroy. A wait for a timer delays every one. */
        for (int tries = 1; !play_scene(s, scene, peer, stop_peer); tries++)
            CHECK(tries < 5);
    }
}

CASE(a_running_peer_sees_the_matching_event, PROCESSES) { destroy_in_each_state(s, false); }

CASE(a_stopped_peer_delays_no_destroy, PROCESSES) { destroy_in_each_state(s, true); }

CASE(an_unacknowledged_event_is_all_that_it_waits_for, ALONE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    send_request(l);
    CHECK_EQ(rdma_accept(l->passive, NULL), 0);
    struct rdma_cm_event *event = TAKE_CM(l->client, ESTABLISHED, 0);
    EXPECT_CM(l->server, ESTABLISHED, 0);
    struct background *destroy = start_background(destroy_id_call, &l->active);
    EXPECT_CM(l->server, DISCONNECTED, 0);
    CHECK(still_blocked(destroy));
    CHECK_EQ(rdma_ack_cm_event(event), 0);
    CHECK_EQ(finish_background(destroy), 0);
}

CASE(closing_the_channel_takes_every_step_of_a_destroy, ALONE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    struct rdma_event_channel *doomed = rdma_create_event_channel();
    struct rdma_cm_id *id = new_id(doomed, RDMA_PS_TCP);
    resolve(id, s->address, l->port);
    uint16_t port = port_of(id);
    CHECK_EQ(rdma_connect(id, &(struct rdma_conn_param){.qp_num = 101}), 0);
    CHECK_EQ(rdma_ack_cm_event(take_request(l)), 0);
    CHECK_EQ(rdma_accept(l->passive, &(struct rdma_conn_param){.qp_num = 102}), 0);
    CHECK(readable_within(doomed->fd, PATIENCE_MS));

    rdma_destroy_event_channel(doomed);
    EXPECT_CM(l->server, REJECTED, REJECT_CONSUMER);
    struct rdma_cm_id *heir = new_id(l->client, RDMA_PS_TCP);
    AWAIT(rdma_bind_addr(heir, ADDRESS(s->address, port)) == 0);
    destroy_id(&heir);
    if (!rxe_differs("librdmacm cannot free an id once its channel has gone"))
        destroy_id(&id);
}
