/* A server expects no message before ESTABLISHED. */
#include <rdma/rdma_verbs.h>

#include "chaos.h"

static struct rdma_cm_id *await_event(struct rdma_event_channel *channel,
                                      enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    NEED(!rdma_get_cm_event(channel, &event) && event->event == type);
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct rdma_event_channel *client_events = rdma_create_event_channel();
    struct rdma_event_channel *server_events = rdma_create_event_channel();
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct rdma_cm_id *listener, *client, *server;
    struct ibv_qp_init_attr init = {.cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC}, same = init;
    NEED(!rdma_create_id(server_events, &listener, NULL, RDMA_PS_TCP));
    NEED(!rdma_bind_addr(listener, (void *)&address) && !rdma_listen(listener, 1));
    address.sin_port = rdma_get_src_port(listener);

    NEED(!rdma_create_id(client_events, &client, NULL, RDMA_PS_TCP));
    NEED(!rdma_resolve_addr(client, NULL, (void *)&address, 2000));
    await_event(client_events, RDMA_CM_EVENT_ADDR_RESOLVED);
    NEED(!rdma_resolve_route(client, 2000));
    await_event(client_events, RDMA_CM_EVENT_ROUTE_RESOLVED);
    NEED(!rdma_create_qp(client, NULL, &init) && !rdma_connect(client, NULL));
    server = await_event(server_events, RDMA_CM_EVENT_CONNECT_REQUEST);
    NEED(!rdma_create_qp(server, NULL, &same) && !rdma_post_recvv(server, NULL, NULL, 0));
    NEED(!rdma_accept(server, NULL));
    await_event(client_events, RDMA_CM_EVENT_ESTABLISHED);

    struct ibv_wc wc;
    usleep(500);
    NEED(!rdma_post_sendv(client, NULL, NULL, 0, IBV_SEND_SIGNALED));
    while (ibv_poll_cq(server->recv_cq, 1, &wc) == 0)
        sched_yield();
    int is_established = poll(&(struct pollfd){server_events->fd, POLLIN}, 1, fixed ? -1 : 0);
    CHECK(is_established);

    rdma_destroy_qp(client);
    rdma_destroy_qp(server);
    NEED(!rdma_destroy_id(client) && !rdma_destroy_id(server) && !rdma_destroy_id(listener));
    rdma_destroy_event_channel(client_events);
    rdma_destroy_event_channel(server_events);
}
