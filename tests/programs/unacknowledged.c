/* Destroys a connected id while one of its events is unacknowledged, until its input closes. */
#include <assert.h>
#include <netinet/in.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

static struct rdma_event_channel *channel;

static struct rdma_cm_event *take(enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    assert(!rdma_get_cm_event(channel, &event) && event->event == type);
    return event;
}

static void *acknowledge_at_end_of_input(void *event)
{
    getchar();
    rdma_ack_cm_event(event);
    return NULL;
}

int main(void)
{
    struct sockaddr_in address = {AF_INET, htons(7174), {htonl(INADDR_LOOPBACK)}};
    struct rdma_conn_param param = {.qp_num = 2};
    struct rdma_cm_id *listener, *id;
    channel = rdma_create_event_channel();
    assert(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
    assert(!rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, 1));

    assert(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    assert(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 1000));
    rdma_ack_cm_event(take(RDMA_CM_EVENT_ADDR_RESOLVED));
    assert(!rdma_resolve_route(id, 1000));
    rdma_ack_cm_event(take(RDMA_CM_EVENT_ROUTE_RESOLVED));
    assert(!rdma_connect(id, &param));
    param.qp_num++;
    assert(!rdma_accept(take(RDMA_CM_EVENT_CONNECT_REQUEST)->id, &param));
    struct rdma_cm_event *response = take(RDMA_CM_EVENT_CONNECT_RESPONSE);
    assert(!rdma_establish(id));

    pthread_t thread;
    assert(!pthread_create(&thread, NULL, acknowledge_at_end_of_input, response));
    return rdma_destroy_id(id) || pthread_join(thread, NULL);
}
