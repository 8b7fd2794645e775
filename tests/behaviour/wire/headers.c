/* Traffic whose lengths and IP headers the test counts. */
#include "end.h"

#include <netinet/ip.h>

/* As the test sets it. */
#define ROUTES_HOP_LIMIT 77

static const struct {
    uint8_t traffic_class, asked_hops, hops;
} paths[] = {{0x20, 9, 9}, {0x40, 0, ROUTES_HOP_LIMIT}, {0x60, 1, ROUTES_HOP_LIMIT}};

CASE(every_path_mtu, PROCESSES)
{
    const size_t size = 16 * KiB + 1;
    for (enum ibv_mtu mtu = IBV_MTU_256; mtu <= IBV_MTU_4096; mtu++) {
        note("MTU %d", 128 << mtu);
        struct end *e = connect_ends(s, OPTIONS(.path_mtu = mtu));
        if (s->requester) {
            fill(e->local, size, mtu);
            POST(e, request(e, IBV_WR_SEND, 1, size));
            EXPECT(e->send_cq, 1, SUCCESS);
            memset(e->local, 0, size);
            POST(e, request(e, IBV_WR_RDMA_READ, 2, size));
            EXPECT(e->send_cq, 2, SUCCESS);
            CHECK_FILLED(e->local, size, mtu);
        } else {
            RECEIVE(e, 1, 0, size);
            CHECK_EQ(EXPECT(e->recv_cq, 1, SUCCESS).byte_len, size);
        }
    }
}

static struct end *send_along(struct side *s, enum ibv_qp_type type, size_t path)
{
    note("path %zu", path);
    struct end *e =
        connect_ends(s, OPTIONS(.type = type, .traffic_class = paths[path].traffic_class,
                                .hop_limit = paths[path].asked_hops));
    check_traffic(e);
    return e;
}

CASE(connected_paths, PROCESSES)
{
    for (size_t i = 0; i < COUNT(paths); i++)
        send_along(s, IBV_QPT_RC, i);
}

CASE(datagram_paths, PROCESSES)
{
    for (size_t i = 0; i < COUNT(paths); i++) {
        struct end *e = send_along(s, IBV_QPT_UD, i);
        if (s->responder && IN6_IS_ADDR_V4MAPPED((struct in6_addr *)&e->mine.gid)) {
            const struct iphdr *ip = (void *)(e->exposed + GRH_SIZE - sizeof *ip);
            CHECK_EQ(ip->tos, paths[i].traffic_class);
            CHECK_EQ(ip->ttl, paths[i].hops);
        } else if (s->responder) {
            const struct ibv_grh *grh = (void *)e->exposed;
            CHECK_EQ(ntohl(grh->version_tclass_flow) >> 20 & 0xff, paths[i].traffic_class);
            CHECK_EQ(grh->hop_limit, paths[i].hops);
        }
    }
}
