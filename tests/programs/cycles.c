/*
 * cycles server|client ADDRESS: for each number on its input, connects, sends a message and
 * disconnects that many times, and then prints how many bytes of heap are in use.
 */
#include <assert.h>
#include <malloc.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct rdma_event_channel *channel;
static struct rdma_addrinfo *address;

static struct rdma_cm_id *expect(enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    assert(!rdma_get_cm_event(channel, &event));
    struct rdma_cm_id *id = event->id;
    enum rdma_cm_event_type came = event->event;
    assert(!event->status && !rdma_ack_cm_event(event));
    assert(came == type);
    return id;
}

static void create_qp(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr wanted = {.cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
    assert(!rdma_create_qp(id, NULL, &wanted));
}

static void destroy(struct rdma_cm_id *id, struct ibv_mr *mr)
{
    rdma_destroy_qp(id);
    assert(!rdma_dereg_mr(mr) && !rdma_destroy_id(id));
}

static void serve(int serial, bool wait_out)
{
    int message = -1;
    struct ibv_wc wc;
    struct rdma_cm_id *id = expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    create_qp(id);
    struct ibv_mr *mr = rdma_reg_msgs(id, &message, sizeof message);
    assert(mr && !rdma_post_recv(id, NULL, &message, sizeof message, mr));
    assert(!rdma_accept(id, NULL));
    expect(RDMA_CM_EVENT_ESTABLISHED);
    expect(RDMA_CM_EVENT_DISCONNECTED);
    assert(rdma_get_recv_comp(id, &wc) == 1 && !wc.status && message == serial);
    assert(!rdma_disconnect(id));
    if (wait_out)
        expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
    destroy(id, mr);
}

static void call(int serial, bool wait_out)
{
    struct rdma_cm_id *id;
    struct ibv_wc wc;
    assert(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    assert(!rdma_resolve_addr(id, NULL, address->ai_dst_addr, 1000));
    expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    assert(!rdma_resolve_route(id, 1000));
    expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
    create_qp(id);
    struct ibv_mr *mr = rdma_reg_msgs(id, &serial, sizeof serial);
    assert(mr && !rdma_connect(id, NULL));
    expect(RDMA_CM_EVENT_ESTABLISHED);
    assert(!rdma_post_send(id, NULL, &serial, sizeof serial, mr, 0));
    assert(rdma_get_send_comp(id, &wc) == 1 && !wc.status);
    assert(!rdma_disconnect(id));
    expect(RDMA_CM_EVENT_DISCONNECTED);
    if (wait_out)
        expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
    destroy(id, mr);
}

static size_t heap_in_use(void)
{
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

int main(int argc, char **argv)
{
    assert(argc == 3);
    bool is_server = !strcmp(argv[1], "server");
    struct rdma_addrinfo hints = {.ai_flags = is_server ? RAI_PASSIVE : 0};
    assert(!rdma_getaddrinfo(argv[2], "7174", &hints, &address));
    assert((channel = rdma_create_event_channel()));
    if (is_server) {
        struct rdma_cm_id *listener;
        assert(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
        assert(!rdma_bind_addr(listener, address->ai_src_addr) && !rdma_listen(listener, 1));
    }
    dprintf(1, "ready\n");
    for (int count; scanf("%d", &count) == 1;) {
        /* When the last connection has left timewait, so have all the others. */
        for (int serial = 1; serial <= count; serial++)
            (is_server ? serve : call)(serial, serial == count);
        dprintf(1, "after %d: %zu\n", count, heap_in_use());
    }
}
