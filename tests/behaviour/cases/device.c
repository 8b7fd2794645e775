/* What a device says about itself. */
#include "cm.h"
#include "end.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <net/if.h>

/* Linux reserves 1,024 slots and we 64, and a test host fills only the first few. */
#define EMPTY_SLOT 50

CASE(list_is_counted_and_terminated, ALONE)
{
    int count = 0;
    struct ibv_device **list = ibv_get_device_list(&count);
    CHECK(list && count > 0 && list[count - 1] && !list[count]);
    CHECK(list[0]->node_type == IBV_NODE_CA && list[0]->transport_type == IBV_TRANSPORT_IB);
    ibv_free_device_list(list);
}

CASE(every_list_has_the_same_devices_and_they_outlive_it, ALONE)
{
    struct ibv_device **first = ibv_get_device_list(NULL), **second = ibv_get_device_list(NULL);
    CHECK(first && second && first[0] == second[0]);
    struct ibv_device *device = first[0];
    uint64_t guid = ibv_get_device_guid(device);
    ibv_free_device_list(first);
    ibv_free_device_list(second);

    CHECK(ibv_get_device_guid(device) == guid);
    struct ibv_context *context = ibv_open_device(device);
    CHECK(context && context->device == device);
    CHECK_EQ(ibv_close_device(context), 0);
}

CASE(attributes_agree, ALONE)
{
    struct end *e = open_end(s, OPTIONS(.channel = true));
    struct ibv_device_attr attr;
    struct ibv_device_attr_ex extended;
    CHECK_EQ(ibv_query_device(e->context, &attr), 0);
    CHECK_EQ(ibv_query_device_ex(e->context, NULL, &extended), 0);
    CHECK(attr.node_guid && attr.node_guid == ibv_get_device_guid(e->context->device));
    CHECK(extended.orig_attr.node_guid == attr.node_guid &&
          extended.orig_attr.max_qp == attr.max_qp);
    CHECK(attr.phys_port_cnt == 1 && attr.atomic_cap != IBV_ATOMIC_NONE);
    CHECK(e->port.state == IBV_PORT_ACTIVE && e->port.link_layer == IBV_LINK_LAYER_ETHERNET);
    CHECK(e->port.active_mtu >= IBV_MTU_256 && e->port.active_mtu <= e->port.max_mtu);
    CHECK(fcntl(e->context->async_fd, F_GETFD) == FD_CLOEXEC &&
          fcntl(e->channel->fd, F_GETFD) == FD_CLOEXEC);
}

CASE(old_callers_get_only_the_port_attributes_that_they_know, ALONE)
{
    struct end *e = open_end(s, OPTIONS());
    struct ibv_port_attr port = {.port_cap_flags2 = 0xabcd};
    CHECK_EQ((ibv_query_port)(e->context, 1, (void *)&port), 0);
    CHECK(port.state == IBV_PORT_ACTIVE && port.port_cap_flags2 == 0xabcd);
}

CASE(stated_limits_are_the_real_ones, ALONE)
{
    struct end *e = open_end(s, OPTIONS());
    struct ibv_device_attr limit;
    CHECK_EQ(ibv_query_device(e->context, &limit), 0);
    const struct ibv_qp_cap fits[] = {{limit.max_qp_wr, 1, 1, 1},
                                      {1, limit.max_qp_wr, 1, 1},
                                      {1, 1, limit.max_sge, 1},
                                      {1, 1, 1, limit.max_sge}};
    for (size_t i = 0; i < COUNT(fits); i++) {
        note("field %zu of the capacities", i);
        struct ibv_qp_init_attr init = {NULL, e->send_cq, e->recv_cq, .cap = fits[i],
                                        .qp_type = IBV_QPT_RC};
        struct ibv_qp_init_attr excessive = init;
        ((uint32_t *)&excessive.cap)[i]++;
        CHECK_FAILS(ibv_create_qp(e->pd, &excessive), NULL, EINVAL);
        struct ibv_qp *qp = ibv_create_qp(e->pd, &init);
        CHECK(qp);
        CHECK_EQ(ibv_destroy_qp(qp), 0);
    }
    CHECK_FAILS(ibv_create_cq(e->context, limit.max_cqe + 1, NULL, NULL, 0), NULL, EINVAL);
    CHECK_FAILS(
        ibv_create_srq(e->pd, (&(struct ibv_srq_init_attr){.attr = {limit.max_srq_wr + 1, 1}})),
        NULL, EINVAL);
    CHECK_FAILS(
        ibv_create_srq(e->pd, (&(struct ibv_srq_init_attr){.attr = {1, limit.max_srq_sge + 1}})),
        NULL, EINVAL);
}

CASE(gid_queries_agree, ALONE)
{
    struct end *e = open_end(s, OPTIONS());
    struct ibv_gid_entry entry, table[EMPTY_SLOT];
    char interface[IF_NAMESIZE];
    ssize_t count = ibv_query_gid_table(e->context, table, COUNT(table), 0);
    CHECK(count > s->gid_index);
    CHECK_EQ(ibv_query_gid_table(e->context, table, count - 1, 0), -EINVAL);
    CHECK_EQ(ibv_query_gid_table(e->context, table, count, 0), count);
    CHECK(IN6_IS_ADDR_LINKLOCAL((struct in6_addr *)&table[0].gid));
    for (ssize_t i = 0; i < count; i++) {
        union ibv_gid gid;
        CHECK_EQ(ibv_query_gid_ex(e->context, 1, table[i].gid_index, &entry, 0), 0);
        CHECK_EQ(ibv_query_gid(e->context, 1, entry.gid_index, &gid), 0);
        CHECK(!memcmp(&entry, &table[i], sizeof entry) && !memcmp(&gid, &entry.gid, sizeof gid));
        CHECK(entry.gid_type == IBV_GID_TYPE_ROCE_V2 && entry.port_num == 1);
        CHECK(if_indextoname(entry.ndev_ifindex, interface));
    }
}

CASE(empty_gid_slot_reads_as_zeros_and_cannot_be_used, ALONE)
{
    struct end *e = open_end(s, OPTIONS());
    struct ibv_gid_entry entry;
    union ibv_gid gid = e->mine.gid;
    CHECK_EQ(ibv_query_gid(e->context, 1, EMPTY_SLOT, &gid), 0);
    CHECK(is_zero(gid.raw, sizeof gid));
    CHECK_EQ(ibv_query_gid_ex(e->context, 1, EMPTY_SLOT, &entry, 0), ENODATA);
    CHECK_EQ(ibv_query_gid(e->context, 1, e->port.gid_tbl_len, &gid), -1);
    CHECK_EQ(ibv_query_gid_ex(e->context, 1, e->port.gid_tbl_len, &entry, 0), EINVAL);

    struct ibv_ah_attr path = attributes_for(e, IBV_QPS_RTR).ah_attr;
    path.grh.sgid_index = EMPTY_SLOT;
    CHECK_FAILS(ibv_create_ah(e->pd, &path), NULL, ENODATA);
    path.is_global = 0;
    CHECK_FAILS(ibv_create_ah(e->pd, &path), NULL, EINVAL);
}

CASE(only_the_default_partition_exists, ALONE)
{
    struct end *e = open_end(s, OPTIONS());
    __be16 pkey;
    CHECK_EQ(ibv_query_pkey(e->context, 1, 0, &pkey), 0);
    CHECK_EQ(pkey, 0xffff);
    CHECK_EQ(ibv_get_pkey_index(e->context, 1, pkey), 0);
    CHECK_EQ(ibv_get_pkey_index(e->context, 1, htons(0x8001)), -1);
    CHECK_EQ(ibv_query_pkey(e->context, 1, e->port.pkey_tbl_len, &pkey), -1);
}

CASE(plain_extended_create_makes_an_ordinary_qp, ALONE)
{
    struct end *e = open_end(s, OPTIONS());
    struct ibv_qp_init_attr_ex init = {e,
                                       e->send_cq,
                                       e->recv_cq,
                                       .cap = e->cap,
                                       .qp_type = IBV_QPT_RC,
                                       .comp_mask = IBV_QP_INIT_ATTR_PD,
                                       .pd = e->pd};
    CHECK_EQ(ibv_destroy_qp(e->qp), 0);
    CHECK(e->qp = ibv_create_qp_ex(e->context, &init));
    e->peer.qpn = e->qp->qp_num;
    bring_to(e, IBV_QPS_RTS);
    check_traffic(e);
}

CASE(the_speed_is_that_of_the_port, ALONE, NEWER_THAN_RXE)
{
    int (*query)(struct ibv_context *, uint32_t, uint64_t *) = newer_call("ibv_query_port_speed");
    struct end *e = open_end(s, OPTIONS());
    uint64_t speed;
    CHECK_EQ(query(e->context, 2, &speed), EINVAL);
    CHECK_EQ(query(e->context, 1, &speed), 0);
    CHECK(speed == 1000 && e->port.active_speed == 32 && e->port.active_width == 2);
}
