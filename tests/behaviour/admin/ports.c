/* Ports and devices, as their interfaces change. */
#include "interface.h"

static struct ibv_port_attr port_of_end(struct end *e)
{
    CHECK_EQ(ibv_query_port(e->context, 1, &e->port), 0);
    return e->port;
}

CASE(the_port_follows_its_interface_and_its_cable, PROCESSES)
{
    make_interface(s);
    struct end *e = connect_ends(s, OPTIONS());
    for (int cable = 0; cable < 2; cable++) {
        for (int up = 0; up < 2; up++) {
            note("cable %d, up %d", cable, up);
            if (s->requester)
                shell("ip link set %s %s", cable ? CABLE_END : INTERFACE, up ? "up" : "down");
            await_port_event(e->context, up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
            CHECK_EQ(port_of_end(e).state, up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN);
            meet(s);
        }
    }
    if (!rxe_differs("it flushes this send"))
        check_traffic(e);
}

CASE(the_active_mtu_follows_the_interface, ALONE)
{
    make_interface(s);
    struct end *e = open_end(s, OPTIONS(.type = IBV_QPT_UD));
    bring_to(e, IBV_QPS_RTS);
    CHECK_EQ(port_of_end(e).active_mtu, IBV_MTU_1024);
    shell("ip link set " INTERFACE " mtu 9000");
    AWAIT(port_of_end(e).active_mtu == IBV_MTU_4096);
    RECEIVE(e, 1, 0, GRH_SIZE + 4096);
    POST(e, request(e, IBV_WR_SEND, 2, 4096));
    EXPECT(e->send_cq, 2, SUCCESS);
    CHECK_EQ(EXPECT(e->recv_cq, 1, SUCCESS).byte_len, GRH_SIZE + 4096);
}

CASE(a_device_goes_with_its_interface_and_comes_with_the_next, PROCESSES,
     .not_on_rxe = "it keeps an interface until every program has closed its device")
{
    make_interface(s);
    struct end *e = connect_ends(s, OPTIONS());
    struct rdma_event_channel *channel = open_channel(s);
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
    CHECK_EQ(rdma_bind_addr(id, ADDRESS(IP(1), 0)), 0);
    RECEIVE(e, 1, 0, 8);
    meet(s);
    if (s->requester)
        shell("ip link delete " INTERFACE);
    EXPECT_CM(channel, DEVICE_REMOVAL, 0);
    EXPECT(e->recv_cq, 1, WR_FLUSH_ERR);
    struct ibv_async_event event, last = {0};
    while (!ibv_get_async_event(e->context, &event))
        ibv_ack_async_event((last = event, &event));
    CHECK_EQ(errno, EIO);
    CHECK_EQ(last.event_type, IBV_EVENT_DEVICE_FATAL);
    CHECK(!is_listed());
    destroy_id(&id);
    meet(s);

    make_interface(s);
    check_link_traffic(connect_link(s));
}

CASE(a_wildcard_listener_covers_a_device_that_comes_later, ALONE,
     .not_on_rxe = "it cannot replace the last case's device while librdmacm has that open")
{
    struct rdma_event_channel *server = open_channel(s);
    struct rdma_cm_id *listener = bound_id(server, "0.0.0.0", RDMA_PS_TCP);
    CHECK_EQ(rdma_listen(listener, 0), 0);
    make_interface(s);
    struct link l = {s, port_of(listener), open_channel(s), server, .listener = listener};
    l.active = new_id(l.client, RDMA_PS_TCP);
    resolve(l.active, IP(1), l.port);
    send_request(&l);
    accept_request(&l);
    CHECK_EQ(strcmp(ibv_get_device_name(l.passive->verbs->device), DEVICE), 0);
    check_link_traffic(&l);
    destroy_id(&l.active);
    destroy_id(&l.passive);
    destroy_id(&listener);
}
