/* Two ids of the connection manager: the requester's, which connects, and the responder's. */
#pragma once

#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>

#include "harness.h"

#define REJECT_TIMEOUT 4
#define REJECT_NO_SERVICE 8
#define REJECT_STALE 10
#define REJECT_CONSUMER 28
#define REJECT_VENDOR_OPTION 35

/* Events and calls that are newer than the headers. */
#define RDMA_CM_EVENT_ADDRINFO_RESOLVED 16
#define RDMA_CM_EVENT_ADDRINFO_ERROR 17
#define RDMA_CM_EVENT_USER 18
#define NEWER_THAN_RXE .not_on_rxe = "the guest's librdmacm and kernel are too old for this call"
void *newer_call(const char *name);
int write_user_event(struct rdma_cm_id *id, int status, uint64_t argument);
uint64_t argument_of(const struct rdma_cm_event *event);

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

union address parse_address(const char *ip, uint16_t port);
#define ADDRESS(ip, port) (&(union address[]) { parse_address(ip, port) } -> any)
const char *wildcard_for(const char *ip);
/* One of 256 multicast groups of the family of `ip`. */
union address group_for(const char *ip, uint8_t number);
bool same_address(const struct sockaddr *a, const struct sockaddr *b);
uint16_t port_of(struct rdma_cm_id *id);

/* The channel is destroyed after the case. */
struct rdma_event_channel *open_channel(struct side *s);
struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space);
/* Its port is any that is free. */
struct rdma_cm_id *bound_id(struct rdma_event_channel *channel, const char *ip,
                            enum rdma_port_space space);
/* Destroys the id, with its QP, and sets the pointer to NULL. */
void destroy_id(struct rdma_cm_id **id);
int destroy_id_call(void *id);
void resolve(struct rdma_cm_id *id, const char *ip, uint16_t port);
/* A small QP with CQs that the library makes. */
void give_qp(struct rdma_cm_id *id);
enum ibv_qp_state qp_state_of(struct rdma_cm_id *id);

/* Waits for the next event, checks its type and status, and for TAKE_CM leaves it unacked. */
struct rdma_cm_event *take_cm_at(const char *file, int line, struct rdma_event_channel *channel,
                                 enum rdma_cm_event_type type, int status);
#define TAKE_CM(channel, type, status) \
    take_cm_at(__FILE__, __LINE__, channel, RDMA_CM_EVENT_##type, status)
#define EXPECT_CM(channel, type, status) \
    CHECK_EQ(rdma_ack_cm_event(TAKE_CM(channel, type, status)), 0)

/* Each side has only its own fields, unless it plays both parts. */
struct link {
    struct side *side;
    uint16_t port;
    struct rdma_event_channel *client, *server;
    struct rdma_cm_id *active, *listener, *passive;
};

/* Both sides call these, in this order. The ids are destroyed after the case. */
struct link *open_link(struct side *s, enum rdma_port_space space); /* listen and resolve */
void send_request(struct link *l);   /* until the responder has fetched it; both ids get QPs */
void accept_request(struct link *l); /* until both sides are ESTABLISHED */
struct link *connect_link(struct side *s); /* all three */

/* Waits for a request, makes it the link's passive id and leaves the event unacked. */
struct rdma_cm_event *take_request(struct link *l);
/* Both sides call this: one verified SEND between the two ids' QPs. */
void check_link_traffic(struct link *l);
/* Checks that `data` is `size` bytes long, and is `text` and then zeros. */
void check_private_data(const void *data, size_t length, const char *text, size_t size);
