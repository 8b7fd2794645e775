#include "cm.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <stdlib.h>

void *newer_call(const char *name)
{
    void *call = dlsym(RTLD_DEFAULT, name);
    CHECK(call);
    return call;
}

int write_user_event(struct rdma_cm_id *id, int status, uint64_t argument)
{
    int (*write)(struct rdma_cm_id *, int, int, uint64_t) = newer_call("rdma_write_cm_event");
    return write(id, RDMA_CM_EVENT_USER, status, argument);
}

uint64_t argument_of(const struct rdma_cm_event *event)
{
    uint64_t argument;
    memcpy(&argument, &event->param, sizeof argument);
    return argument;
}

union address parse_address(const char *ip, uint16_t port)
{
    union address address = {.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)}};
    if (inet_pton(AF_INET6, ip, &address.v6.sin6_addr) != 1) {
        address.v4.sin_family = AF_INET;
        CHECK_EQ(inet_pton(AF_INET, ip, &address.v4.sin_addr), 1);
    }
    return address;
}

const char *wildcard_for(const char *ip) { return strchr(ip, ':') ? "::" : "0.0.0.0"; }

union address group_for(const char *ip, uint8_t number)
{
    union address group = parse_address(strchr(ip, ':') ? "ff15::7700" : "239.77.0.0", 0);
    if (group.any.sa_family == AF_INET6)
        group.v6.sin6_addr.s6_addr[15] = number;
    else
        group.v4.sin_addr.s_addr |= htonl(number);
    return group;
}

bool same_address(const struct sockaddr *a, const struct sockaddr *b)
{
    const union address *x = (const void *)a, *y = (const void *)b;
    if (a->sa_family != b->sa_family || x->v4.sin_port != y->v4.sin_port)
        return false;
    return a->sa_family == AF_INET ? x->v4.sin_addr.s_addr == y->v4.sin_addr.s_addr
                                   : IN6_ARE_ADDR_EQUAL(&x->v6.sin6_addr, &y->v6.sin6_addr);
}

uint16_t port_of(struct rdma_cm_id *id) { return ntohs(rdma_get_src_port(id)); }

static void close_channel(void *channel) { rdma_destroy_event_channel(channel); }

struct rdma_event_channel *open_channel(struct side *s)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();
    CHECK(channel);
    defer(s, close_channel, channel);
    return channel;
}

struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space)
{
    struct rdma_cm_id *id;
    CHECK_EQ(rdma_create_id(channel, &id, NULL, space), 0);
    return id;
}

struct rdma_cm_id *bound_id(struct rdma_event_channel *channel, const char *ip,
                            enum rdma_port_space space)
{
    struct rdma_cm_id *id = new_id(channel, space);
    CHECK_EQ(rdma_bind_addr(id, ADDRESS(ip, 0)), 0);
    return id;
}

void destroy_id(struct rdma_cm_id **id)
{
    if (*id && (*id)->qp)
        rdma_destroy_qp(*id);
    if (*id)
        CHECK_EQ(rdma_destroy_id(*id), 0);
    *id = NULL;
}

int destroy_id_call(void *id)
{
    destroy_id(id);
    return 0;
}

void resolve(struct rdma_cm_id *id, const char *ip, uint16_t port)
{
    CHECK_EQ(rdma_resolve_addr(id, NULL, ADDRESS(ip, port), PATIENCE_MS), 0);
    EXPECT_CM(id->channel, ADDR_RESOLVED, 0);
    CHECK_EQ(rdma_resolve_route(id, PATIENCE_MS), 0);
    EXPECT_CM(id->channel, ROUTE_RESOLVED, 0);
}

void give_qp(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr wanted = {.cap = {4, 4, 1, 1}, .qp_type = id->qp_type, .sq_sig_all = 1};
    CHECK_EQ(rdma_create_qp(id, NULL, &wanted), 0);
}

enum ibv_qp_state qp_state_of(struct rdma_cm_id *id)
{
    struct ibv_qp_attr now;
    CHECK_EQ(ibv_query_qp(id->qp, &now, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}), 0);
    return now.qp_state;
}

struct rdma_cm_event *take_cm_at(const char *file, int line, struct rdma_event_channel *channel,
                                 enum rdma_cm_event_type type, int status)
{
    struct rdma_cm_event *event;
    if (!readable_within(channel->fd, PATIENCE_MS) || rdma_get_cm_event(channel, &event))
        fail_at(file, line, "no %s came", rdma_event_str(type));
    if (event->event != type || event->status != status)
        fail_at(file, line, "%s with status %d came, not %s with %d", rdma_event_str(event->event),
                event->status, rdma_event_str(type), status);
    return event;
}

static void close_link(void *argument)
{
    struct link *l = argument;
    destroy_id(&l->active);
    destroy_id(&l->passive);
    destroy_id(&l->listener);
    free(l);
}

struct link *open_link(struct side *s, enum rdma_port_space space)
{
    struct link *l = malloc(sizeof *l);
    CHECK(l);
    *l = (struct link){.side = s, .client = open_channel(s), .server = open_channel(s)};
    defer(s, close_link, l);
    if (s->responder) {
        CHECK_EQ(rdma_create_id(l->server, &l->listener, l, space), 0);
        CHECK_EQ(rdma_bind_addr(l->listener, ADDRESS(s->address, 0)), 0);
        CHECK_EQ(rdma_listen(l->listener, 0), 0);
        l->port = port_of(l->listener);
    }
    uint16_t port;
    trade(s, &l->port, &port, sizeof port);
    if (s->requester) {
        l->port = port;
        l->active = new_id(l->client, space);
        resolve(l->active, s->peer_address, port);
    }
    return l;
}

struct rdma_cm_event *take_request(struct link *l)
{
    struct rdma_cm_event *event = TAKE_CM(l->server, CONNECT_REQUEST, 0);
    l->passive = event->id;
    return event;
}

void send_request(struct link *l)
{
    if (l->side->requester) {
        give_qp(l->active);
        CHECK_EQ(rdma_connect(l->active, NULL), 0);
    }
    if (l->side->responder) {
        CHECK_EQ(rdma_ack_cm_event(take_request(l)), 0);
        give_qp(l->passive);
    }
    meet(l->side);
}

void accept_request(struct link *l)
{
    if (l->side->responder)
        CHECK_EQ(rdma_accept(l->passive, NULL), 0);
    if (l->side->requester)
        EXPECT_CM(l->client, ESTABLISHED, 0);
    if (l->side->responder)
        EXPECT_CM(l->server, ESTABLISHED, 0);
    meet(l->side);
}

struct link *connect_link(struct side *s)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    send_request(l);
    accept_request(l);
    return l;
}

void check_link_traffic(struct link *l)
{
    struct side *s = l->side;
    char sent[] = "through the connection", received[sizeof sent] = "";
    struct ibv_mr *from = NULL, *to = NULL;
    struct ibv_wc wc;
    if (s->responder) {
        CHECK(to = rdma_reg_msgs(l->passive, received, sizeof received));
        CHECK_EQ(rdma_post_recv(l->passive, NULL, received, sizeof received, to), 0);
    }
    meet(s);
    if (s->requester) {
        CHECK(from = rdma_reg_msgs(l->active, sent, sizeof sent));
        CHECK_EQ(rdma_post_send(l->active, NULL, sent, sizeof sent, from, IBV_SEND_SIGNALED), 0);
        AWAIT(ibv_poll_cq(l->active->qp->send_cq, 1, &wc) == 1);
        CHECK_EQ(wc.status, IBV_WC_SUCCESS);
        CHECK_EQ(rdma_dereg_mr(from), 0);
    }
    if (s->responder) {
        CHECK_EQ(rdma_get_recv_comp(l->passive, &wc), 1);
        CHECK_EQ(wc.status, IBV_WC_SUCCESS);
        CHECK_EQ(strcmp(received, sent), 0);
        CHECK_EQ(rdma_dereg_mr(to), 0);
    }
    meet(s);
}

void check_private_data(const void *data, size_t length, const char *text, size_t size)
{
    char expected[256] = "";
    strcpy(expected, text);
    CHECK_EQ(length, size);
    CHECK_EQ(memcmp(data, expected, size), 0);
}
