#include "interface.h"

#include <arpa/inet.h>

bool is_listed(void)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    bool found = false;
    CHECK(list);
    for (struct ibv_device **device = list; *device; device++)
        found |= !strcmp(ibv_get_device_name(*device), DEVICE);
    ibv_free_device_list(list);
    return found;
}

static bool is_ready(struct ibv_context *context)
{
    struct ibv_port_attr port;
    CHECK_EQ(ibv_query_port(context, 1, &port), 0);
    return port.state == IBV_PORT_ACTIVE && index_of(context, IP(1)) == 1;
}

void make_interface(struct side *s)
{
    /* The last case left its own, as rxe lets none go while librdmacm has the device open. */
    if (s->requester) {
        shell("ip link delete " INTERFACE " 2>/dev/null; ip -batch - <<END\n"
              "link add " INTERFACE " type veth peer name " CABLE_END "\n"
              "link set " INTERFACE " addrgenmode none\n"
              "address add %s/24 dev " INTERFACE "\n"
              "link set " CABLE_END " up\n"
              "link set " INTERFACE " up\nEND\n",
              IP(1));
        if (rxe_differs("its devices are made by hand"))
            shell("rdma link add " DEVICE " type rxe netdev " INTERFACE);
    }
    meet(s);
    s->device = DEVICE;
    s->address = s->peer_address = IP(1);
    AWAIT(is_listed());
    struct ibv_context *context = open_device(s);
    AWAIT(is_ready(context));
    CHECK_EQ(ibv_close_device(context), 0);
    meet(s);
}

int index_of(struct ibv_context *context, const char *ip)
{
    union ibv_gid wanted = {.raw = {[10] = 0xff, 0xff}}, gid;
    CHECK_EQ(inet_pton(AF_INET, ip, wanted.raw + 12), 1);
    for (int index = 0; index < 8; index++) {
        CHECK_EQ(ibv_query_gid(context, 1, index, &gid), 0);
        if (!memcmp(&gid, &wanted, sizeof gid))
            return index;
    }
    return -1;
}

int add_address(struct ibv_context *context, const char *ip)
{
    shell("ip address add %s/24 dev " INTERFACE, ip);
    AWAIT(index_of(context, ip) >= 0);
    return index_of(context, ip);
}

void delete_address(struct ibv_context *context, const char *ip)
{
    shell("ip address delete %s/24 dev " INTERFACE, ip);
    AWAIT(index_of(context, ip) < 0);
}

void await_port_event(struct ibv_context *context, enum ibv_event_type type)
{
    struct ibv_async_event event;
    do {
        if (!readable_within(context->async_fd, PATIENCE_MS))
            FAIL("no \"%s\" event came", ibv_event_type_str(type));
        CHECK_EQ(ibv_get_async_event(context, &event), 0);
        ibv_ack_async_event(&event);
    } while (event.event_type != type);
    CHECK_EQ(event.element.port_num, 1);
}
