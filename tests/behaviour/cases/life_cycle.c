/* Devices that fail or go, and ports that go down, by `softverbs fault`. */
#include <fcntl.h>

#include "cm.h"
#include "end.h"
#include "outside.h"

/* Gives up on a silent peer after some 30 ms. */
#define IMPATIENT .timeout = 12, .retry_cnt = 1

static enum ibv_port_state port_state(struct end *e)
{
    CHECK_EQ(ibv_query_port(e->context, 1, &e->port), 0);
    return e->port.state;
}

static void expect_port_event(struct end *e, enum ibv_event_type type)
{
    struct ibv_async_event event;
    CHECK(readable_within(e->context->async_fd, 0));
    CHECK_EQ(ibv_get_async_event(e->context, &event), 0);
    CHECK_EQ(event.event_type, type);
    CHECK_EQ(event.element.port_num, 1);
    ibv_ack_async_event(&event);
}

/* The end's cleanup then checks that every destroy succeeds. */
static struct end *lose_device(struct side *s, const char *fault)
{
    struct end *e = connect_ends(s, OPTIONS(.channel = true));
    warm_up(e, IBV_WR_RDMA_WRITE, 4 * KiB);
    if (s->responder) {
        RECEIVE(e, 1, 0, 8);
        CHECK_EQ(ibv_req_notify_cq(e->recv_cq, 0), 0);
        inject(fault);
        CHECK(readable_within(e->context->async_fd, 0) && readable_within(e->channel->fd, 0));
        EXPECT_EVENT(e, DEVICE_FATAL, NULL);
        EXPECT(e->recv_cq, 1, WR_FLUSH_ERR);
        POST(e, request(e, IBV_WR_SEND, 2, 8));
        EXPECT(e->send_cq, 2, WR_FLUSH_ERR);
        CHECK_FAILS(ibv_alloc_pd(e->context), NULL, EIO);
        CHECK_FAILS(ibv_reg_mr(e->pd, e->local, 8, 0), NULL, EIO);
    }
    meet(s);
    if (!s->responder) {
        fill(e->local, 4 * KiB, 1);
        POST(e, request(e, IBV_WR_RDMA_WRITE, 3, 4 * KiB));
        CHECK(stays_empty(e->send_cq) && no_event_comes(e));
    }
    meet(s);
    CHECK(is_zero(e->exposed, 4 * KiB));
    return e;
}

CASE(a_failed_device_flushes_and_can_be_opened_again, PROCESSES | ALONE, NEEDS_FAULTS)
{
    struct end *e = lose_device(s, "fatal");
    if (s->responder) {
        move_to(e, IBV_QPS_RESET);
        struct ibv_qp_attr attr = attributes_for(e, IBV_QPS_INIT);
        int mask = IBV_QP_STATE | required_mask(IBV_QPT_RC, IBV_QPS_INIT);
        CHECK_EQ(ibv_modify_qp(e->qp, &attr, mask), EIO);
    }
    check_traffic(connect_ends(s, OPTIONS()));
}

CASE(a_removed_device_is_gone_for_good, PROCESSES | ALONE, NEEDS_FAULTS)
{
    struct end *e = lose_device(s, "remove");
    int count;
    ibv_free_device_list(ibv_get_device_list(&count));
    CHECK_EQ(count == 0, s->responder);
    if (s->responder) {
        CHECK_FAILS(ibv_get_async_event(e->context, &(struct ibv_async_event){0}), -1, EIO);
        CHECK_EQ(ibv_query_port(e->context, 1, &e->port), EIO);
        CHECK_FAILS(ibv_open_device(e->context->device), NULL, EIO);
    }
}

CASE(removal_ends_bound_ids_and_tells_their_peers, PROCESSES, NEEDS_FAULTS)
{
    struct link *l = connect_link(s);
    if (s->requester) {
        EXPECT_CM(l->client, DISCONNECTED, 0);
        return;
    }
    struct rdma_cm_id *wildcard = new_id(l->server, RDMA_PS_TCP);
    CHECK_EQ(rdma_bind_addr(wildcard, ADDRESS(wildcard_for(s->address), 0)), 0);
    CHECK_EQ(rdma_listen(wildcard, 0), 0);
    inject("remove");
    for (struct rdma_cm_id **id = (struct rdma_cm_id *[]){l->listener, l->passive, 0}; *id; id++) {
        struct rdma_cm_event *event = TAKE_CM(l->server, DEVICE_REMOVAL, 0);
        CHECK(event->id == *id);
        CHECK_EQ(rdma_ack_cm_event(event), 0);
    }
    CHECK(!readable_within(l->server->fd, QUIET_MS));
    CHECK_FAILS(rdma_listen(l->listener, 0), -1, ENXIO);
    destroy_id(&wildcard);
}

CASE(retries_bridge_a_short_outage, PROCESSES, NEEDS_FAULTS)
{
    for (int at_requester = 0; at_requester < 2; at_requester++) {
        note("the port of the %s", at_requester ? "requester" : "responder");
        /* Each try takes a second, so that the outage cannot use up all eight. */
        struct end *e = connect_ends(s, OPTIONS(.timeout = 18, .retry_cnt = 7));
        bool is_hit = s->requester == at_requester;
        warm_up(e, IBV_WR_RDMA_WRITE, 4 * KiB);
        if (is_hit) {
            inject("port-down");
            expect_port_event(e, IBV_EVENT_PORT_ERR);
        }
        meet(s);
        CHECK_EQ(port_state(e), is_hit ? IBV_PORT_DOWN : IBV_PORT_ACTIVE);
        if (s->requester) {
            fill(e->local, 4 * KiB, 1);
            POST(e, request(e, IBV_WR_RDMA_WRITE, 1, 4 * KiB));
            CHECK(stays_empty(e->send_cq));
        }
        meet(s);
        CHECK(is_zero(e->exposed, 4 * KiB));
        if (is_hit) {
            inject("port-up");
            expect_port_event(e, IBV_EVENT_PORT_ACTIVE);
        }
        if (s->requester)
            EXPECT(e->send_cq, 1, SUCCESS);
        meet(s);
        if (s->responder)
            CHECK_FILLED(e->exposed, 4 * KiB, 1);
        CHECK_EQ(port_state(e), IBV_PORT_ACTIVE);
    }
}

CASE(a_long_outage_exhausts_the_retries, PROCESSES | ALONE, NEEDS_FAULTS)
{
    struct end *e = connect_ends(s, OPTIONS(IMPATIENT));
    if (s->responder)
        inject("port-down");
    meet(s);
    POST(e, request(e, IBV_WR_RDMA_WRITE, 1, 8));
    EXPECT(e->send_cq, 1, RETRY_EXC_ERR);
}

CASE(datagrams_are_lost_while_the_port_is_down, PROCESSES, NEEDS_FAULTS)
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UD));
    RECEIVE(e, 1, 0, 100);
    if (s->responder)
        inject("port-down");
    meet(s);
    POST(e, request(e, IBV_WR_SEND, 2, 8));
    EXPECT(e->send_cq, 2, SUCCESS);
    meet(s);
    CHECK(stays_empty(e->recv_cq));
    meet(s);
    if (s->responder)
        inject("port-up");
    meet(s);
    POST(e, request(e, IBV_WR_SEND, 3, 16));
    CHECK_EQ(EXPECT(e->recv_cq, 1, SUCCESS).byte_len, GRH_SIZE + 16);
}

CASE(a_qp_in_a_multicast_group_can_be_destroyed_after_removal, ALONE, NEEDS_FAULTS)
{
    struct rdma_cm_id *id = bound_id(open_channel(s), s->address, RDMA_PS_UDP);
    union address group = group_for(s->address, 1);
    give_qp(id);
    CHECK_EQ(rdma_join_multicast(id, &group.any, NULL), 0);
    EXPECT_CM(id->channel, MULTICAST_JOIN, 0);
    CHECK_EQ(ibv_destroy_qp(id->qp), EBUSY);
    inject("remove");
    EXPECT_CM(id->channel, DEVICE_REMOVAL, 0);
    CHECK_FAILS(rdma_leave_multicast(id, &group.any), -1, ENXIO);
    int fd = id->send_cq_channel->fd;
    destroy_id(&id);
    /* The QP's channel could go only if its CQ did, and that only if the QP did. */
    CHECK_FAILS(fcntl(fd, F_GETFD), -1, EBADF);
}
