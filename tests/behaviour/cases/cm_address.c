/* The connection manager: binding, ports, options and resolution. */
#include "cm.h"

#include <arpa/inet.h>

static int set_flag(struct rdma_cm_id *id, int option, int value)
{
    return rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof value);
}

CASE(only_a_specific_address_has_a_device, ALONE)
{
    struct rdma_event_channel *channel = open_channel(s);
    struct rdma_cm_id *wildcard = new_id(channel, RDMA_PS_TCP),
                      *bound = new_id(channel, RDMA_PS_TCP);
    CHECK_EQ(rdma_bind_addr(wildcard, ADDRESS(wildcard_for(s->address), 0)), 0);
    CHECK(!wildcard->verbs && port_of(wildcard));

    CHECK_FAILS(rdma_bind_addr(bound, ADDRESS("203.0.113.77", 0)), -1, EADDRNOTAVAIL);
    CHECK_EQ(rdma_bind_addr(bound, ADDRESS(s->address, 0)), 0);
    CHECK(bound->verbs && bound->pd && bound->pd->context == bound->verbs);
    CHECK_EQ(bound->port_num, 1);
    CHECK(same_address(rdma_get_local_addr(bound), ADDRESS(s->address, port_of(bound))));
    CHECK_FAILS(rdma_bind_addr(bound, ADDRESS(s->address, 0)), -1, EINVAL);

    int count, matches = 0;
    struct ibv_context **devices = rdma_get_devices(&count);
    CHECK(devices && !devices[count]);
    for (int i = 0; i < count; i++)
        matches += devices[i] == bound->verbs;
    CHECK_EQ(matches, 1);
    rdma_free_devices(devices);
    destroy_id(&wildcard);
    destroy_id(&bound);
}

CASE(a_port_has_one_holder_in_each_space, ALONE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    struct rdma_cm_id *rival = new_id(l->client, RDMA_PS_TCP),
                      *other = new_id(l->client, RDMA_PS_UDP);
    CHECK_FAILS(rdma_bind_addr(rival, ADDRESS(s->address, l->port)), -1, EADDRINUSE);
    CHECK_FAILS(rdma_bind_addr(rival, ADDRESS(wildcard_for(s->address), l->port)), -1,
                EADDRNOTAVAIL);
    CHECK_EQ(rdma_bind_addr(other, ADDRESS(s->address, l->port)), 0);

    send_request(l);
    destroy_id(&l->listener);
    CHECK_EQ(rdma_bind_addr(rival, ADDRESS(s->address, l->port)), 0);
    accept_request(l);
    destroy_id(&rival);
    destroy_id(&other);
}

CASE(a_shared_port_cannot_be_listened_on, ALONE)
{
    struct rdma_event_channel *channel = open_channel(s);
    struct rdma_cm_id *first = new_id(channel, RDMA_PS_TCP), *second = new_id(channel, RDMA_PS_TCP);
    CHECK_EQ(rdma_bind_addr(first, ADDRESS(s->address, 0)), 0);
    CHECK_EQ(set_flag(first, RDMA_OPTION_ID_REUSEADDR, 1), 0);
    CHECK_EQ(set_flag(second, RDMA_OPTION_ID_REUSEADDR, 1), 0);
    CHECK_EQ(rdma_bind_addr(second, ADDRESS(s->address, port_of(first))), 0);
    CHECK_FAILS(rdma_listen(first, 0), -1, EADDRINUSE);
    destroy_id(&second);
    CHECK_EQ(rdma_listen(first, 0), 0);
    destroy_id(&first);
}

CASE(options_check_their_size_and_state, ALONE)
{
    struct rdma_cm_id *id = new_id(open_channel(s), RDMA_PS_UDP);
    uint8_t byte = 14;
    CHECK_EQ(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &byte, 1), 0);
    CHECK_FAILS(set_flag(id, RDMA_OPTION_ID_TOS, 1), -1, EINVAL);
    CHECK_FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &byte, 1), -1,
                EINVAL);
    CHECK_FAILS(set_flag(id, 99, 1), -1, ENOSYS);
    CHECK_EQ(rdma_listen(id, 0), 0);
    CHECK(same_address(rdma_get_local_addr(id), ADDRESS("0.0.0.0", port_of(id))) && port_of(id));
    CHECK_FAILS(set_flag(id, RDMA_OPTION_ID_REUSEADDR, 1), -1, EINVAL);
    CHECK_FAILS(set_flag(id, RDMA_OPTION_ID_AFONLY, 1), -1, EINVAL);
    CHECK_FAILS(rdma_listen(id, 0), -1, EINVAL);
    destroy_id(&id);
}

CASE(a_call_out_of_turn_changes_nothing, ALONE)
{
    struct rdma_event_channel *channel = open_channel(s);
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
    struct rdma_conn_param param = {.qp_num = 77};
    CHECK_FAILS(rdma_reject(id, NULL, 0), -1, EINVAL);

    CHECK_EQ(rdma_resolve_addr(id, NULL, ADDRESS(s->address, 7), PATIENCE_MS), 0);
    EXPECT_CM(channel, ADDR_RESOLVED, 0);
    CHECK_FAILS(rdma_resolve_addr(id, NULL, ADDRESS(s->address, 8), PATIENCE_MS), -1, EINVAL);
    CHECK_FAILS(rdma_listen(id, 0), -1, EINVAL);
    CHECK_FAILS(rdma_connect(id, &param), -1, EINVAL);
    CHECK_FAILS(rdma_resolve_route(id, 0), -1, EINVAL);
    CHECK_EQ(rdma_resolve_route(id, PATIENCE_MS), 0);
    EXPECT_CM(channel, ROUTE_RESOLVED, 0);
    CHECK_EQ(ntohs(rdma_get_dst_port(id)), 7);
    CHECK_FAILS(rdma_connect(id, NULL), -1, EINVAL);
    CHECK_FAILS(rdma_accept(id, &param), -1, EINVAL);
    CHECK_FAILS(rdma_disconnect(id), -1, EINVAL);
    destroy_id(&id);
}

CASE(resolving_shows_the_destination_before_its_event, ALONE)
{
    struct rdma_event_channel *channel = open_channel(s);
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
    struct sockaddr *destination = ADDRESS(s->address, 7), no_family = {0};
    CHECK_FAILS(rdma_resolve_addr(id, &no_family, destination, PATIENCE_MS), -1, EINVAL);
    CHECK_EQ(rdma_get_dst_port(id), 0);

    CHECK_EQ(rdma_resolve_addr(id, NULL, destination, PATIENCE_MS), 0);
    CHECK(same_address(rdma_get_peer_addr(id), destination));
    EXPECT_CM(channel, ADDR_RESOLVED, 0);
    CHECK_FAILS(rdma_resolve_addr(id, NULL, ADDRESS(s->address, 8), PATIENCE_MS), -1, EINVAL);
    CHECK(same_address(rdma_get_peer_addr(id), destination));
    destroy_id(&id);
}

CASE(extended_creates_write_the_default_pd_back, ALONE)
{
    struct rdma_cm_id *id = open_link(s, RDMA_PS_TCP)->active;
    struct ibv_srq_init_attr_ex srq = {.attr = {4, 1}, .srq_type = IBV_SRQT_BASIC};
    CHECK_FAILS(rdma_create_srq_ex(id, &srq), -1, EINVAL);
    srq.comp_mask = IBV_SRQ_INIT_ATTR_TYPE;
    CHECK_EQ(rdma_create_srq_ex(id, &srq), 0);
    CHECK(srq.comp_mask & IBV_SRQ_INIT_ATTR_PD && srq.pd == id->srq->pd);

    struct ibv_qp_init_attr_ex qp = {.cap = {4, 4, 1, 1}, .qp_type = IBV_QPT_RC};
    CHECK_EQ(rdma_create_qp_ex(id, &qp), 0);
    CHECK(qp.comp_mask & IBV_QP_INIT_ATTR_PD && qp.pd == id->qp->pd);
    rdma_destroy_qp(id);
    rdma_destroy_srq(id);
}

CASE(a_route_has_the_ports_gid_and_mtu, ALONE)
{
    struct rdma_cm_id *id = open_link(s, RDMA_PS_TCP)->active;
    struct ibv_port_attr port;
    CHECK_EQ(ibv_query_port(id->verbs, id->port_num, &port), 0);
    CHECK_EQ(id->route.num_paths, 1);
    CHECK_EQ(id->route.path_rec->mtu, port.active_mtu);
    CHECK_EQ(id->route.path_rec->pkey, 0xffff);
    CHECK_EQ(id->route.path_rec->rate_selector, id->route.path_rec->mtu_selector);

    union ibv_gid gid;
    int matches = 0;
    for (int i = 0; i < port.gid_tbl_len && !ibv_query_gid(id->verbs, id->port_num, i, &gid); i++)
        matches += !memcmp(&gid, &id->route.path_rec->sgid, sizeof gid);
    CHECK_EQ(matches, 1);
}

CASE(getaddrinfo_fills_one_side, ALONE)
{
    struct rdma_addrinfo hints = {.ai_port_space = RDMA_PS_UDP}, *found;
    CHECK_EQ(rdma_getaddrinfo(s->address, "7", &hints, &found), 0);
    CHECK(same_address(found->ai_dst_addr, ADDRESS(s->address, 7)) && !found->ai_src_addr);
    CHECK_EQ(found->ai_qp_type, IBV_QPT_UD);
    rdma_freeaddrinfo(found);

    hints = (struct rdma_addrinfo){
        .ai_flags = RAI_PASSIVE, .ai_family = AF_INET, .ai_qp_type = IBV_QPT_RC};
    CHECK_EQ(rdma_getaddrinfo(NULL, "7", &hints, &found), 0);
    CHECK(same_address(found->ai_src_addr, ADDRESS("0.0.0.0", 7)) && !found->ai_dst_addr);
    CHECK_EQ(found->ai_src_len, sizeof(struct sockaddr_in));
    CHECK_EQ(found->ai_port_space, RDMA_PS_TCP);
    rdma_freeaddrinfo(found);

    hints.ai_flags = RAI_NUMERICHOST;
    CHECK(rdma_getaddrinfo("not a number", "7", &hints, &found) != 0);
    CHECK_FAILS(rdma_getaddrinfo(NULL, NULL, NULL, &found), -1, EINVAL);
}

CASE(getaddrinfo_keeps_only_the_passive_flag, ALONE)
{
    struct rdma_addrinfo hints = {.ai_flags = RAI_PASSIVE | RAI_NUMERICHOST | RAI_NOROUTE}, *found;
    CHECK_EQ(rdma_getaddrinfo(s->address, "7", &hints, &found), 0);
    CHECK_EQ(found->ai_flags, RAI_PASSIVE);
    rdma_freeaddrinfo(found);
}

CASE(bad_arguments_give_an_errno, ALONE, .not_on_rxe = "librdmacm crashes on a null pointer")
{
    struct rdma_event_channel *channel = open_channel(s);
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP), *none;
    struct rdma_cm_event *event;
    CHECK_FAILS(rdma_create_id(channel, NULL, NULL, RDMA_PS_TCP), -1, EINVAL);
    CHECK_FAILS(rdma_create_id(channel, &none, NULL, 0x999), -1, EINVAL);
    CHECK_FAILS(rdma_create_ep(&none, NULL, NULL, NULL), -1, EINVAL);
    CHECK_FAILS(rdma_get_cm_event(NULL, &event), -1, EINVAL);
    CHECK_FAILS(rdma_get_cm_event(channel, NULL), -1, EINVAL);
    CHECK_FAILS(rdma_ack_cm_event(NULL), -1, EINVAL);
    CHECK_FAILS(rdma_destroy_id(NULL), -1, EINVAL);
    CHECK_FAILS(rdma_listen(NULL, 0), -1, EINVAL);
    CHECK_FAILS(rdma_disconnect(NULL), -1, EINVAL);
    CHECK_FAILS(rdma_connect(id, &(struct rdma_conn_param){0}), -1, EINVAL);
    CHECK_FAILS(rdma_resolve_route(id, 1), -1, EINVAL);
    CHECK_FAILS(rdma_bind_addr(id, NULL), -1, EINVAL);
    CHECK_FAILS(rdma_bind_addr(id, &(struct sockaddr){AF_UNIX}), -1, EINVAL);
    CHECK_FAILS(rdma_bind_addr(id, ADDRESS("fe80::1", 0)), -1, EINVAL);
    CHECK_FAILS(rdma_resolve_addr(id, NULL, NULL, 1), -1, EINVAL);
    CHECK_FAILS(rdma_resolve_addr(id, ADDRESS("::", 0), ADDRESS("127.0.0.1", 7), 1), -1, EINVAL);
    CHECK_FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, NULL, 1), -1, EINVAL);
    CHECK_FAILS(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC}), -1,
                EINVAL);
    resolve(id, s->address, 7);
    CHECK_FAILS(rdma_create_qp(id, NULL, NULL), -1, EINVAL);
    CHECK_FAILS(rdma_init_qp_attr(id, NULL, NULL), -1, EINVAL);
    CHECK_FAILS(rdma_getaddrinfo(s->address, "7", NULL, NULL), -1, EINVAL);
    rdma_destroy_qp(id);
    rdma_destroy_srq(id);
    rdma_destroy_event_channel(NULL);
    rdma_freeaddrinfo(NULL);
    rdma_free_devices(NULL);
    destroy_id(&id);
}
