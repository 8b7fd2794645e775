/* The connection manager: ECE, the application's own events, and look-ups in the background. */
#include "cm.h"

#include <netdb.h>

#define VENDOR 0xa1b2c3

static void check_peers_ece(struct rdma_cm_id *id, uint32_t vendor, uint32_t options)
{
    struct ibv_ece ece = {1, 1, 1};
    CHECK_EQ(rdma_get_remote_ece(id, &ece), 0);
    CHECK_EQ(ece.vendor_id, vendor);
    CHECK_EQ(ece.options, options);
    CHECK_EQ(ece.comp_mask, 0);
}

CASE(ece_options_pass_through_under_the_requesters_vendor, EVERYWHERE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    if (s->requester) {
        check_peers_ece(l->active, 0, 0);
        CHECK_EQ(rdma_set_local_ece(l->active, &(struct ibv_ece){VENDOR, 0x80000001}), 0);
        CHECK_EQ(rdma_connect(l->active, &(struct rdma_conn_param){.qp_num = 101}), 0);
    }
    if (s->responder) {
        CHECK_EQ(rdma_ack_cm_event(take_request(l)), 0);
        check_peers_ece(l->passive, VENDOR, 0x80000001);
        CHECK_EQ(rdma_set_local_ece(l->passive, &(struct ibv_ece){7, 0x12345678}), 0);
        CHECK_EQ(rdma_accept(l->passive, &(struct rdma_conn_param){.qp_num = 102}), 0);
    }
    if (s->requester) {
        EXPECT_CM(l->client, CONNECT_RESPONSE, 0);
        check_peers_ece(l->active, VENDOR, 0x12345678);
    }
}

CASE(ece_is_for_the_applications_own_qp, ALONE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    CHECK_FAILS(rdma_set_local_ece(l->active, &(struct ibv_ece){0, 1}), -1, EINVAL);
    CHECK_FAILS(rdma_set_local_ece(l->active, &(struct ibv_ece){VENDOR, 1, 1}), -1, EINVAL);
    send_request(l);
    CHECK_FAILS(rdma_set_local_ece(l->active, &(struct ibv_ece){VENDOR, 1}), -1, EINVAL);
    CHECK_FAILS(rdma_get_remote_ece(l->passive, &(struct ibv_ece){0}), -1, EINVAL);

    CHECK_EQ(rdma_reject_ece(l->passive, "no", 3), 0);
    struct rdma_cm_event *event = TAKE_CM(l->client, REJECTED, REJECT_VENDOR_OPTION);
    check_private_data(event->param.conn.private_data, event->param.conn.private_data_len, "no",
                       148);
    CHECK_EQ(rdma_ack_cm_event(event), 0);
}

CASE(a_user_event_is_an_event_like_any_other, ALONE, NEWER_THAN_RXE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    int (*write)(struct rdma_cm_id *, int, int, uint64_t) = newer_call("rdma_write_cm_event");
    CHECK_FAILS(write(l->active, RDMA_CM_EVENT_ESTABLISHED, 0, 0), -1, EINVAL);
    send_request(l);
    CHECK_FAILS(write_user_event(l->passive, 0, 0), -1, EINVAL);

    CHECK_EQ(write_user_event(l->active, -7, 0x1122334455667788), 0);
    CHECK_EQ(write_user_event(l->active, 0, 0), 0);
    struct rdma_cm_event *event = TAKE_CM(l->client, USER, -7);
    CHECK(event->id == l->active && argument_of(event) == 0x1122334455667788);
    struct background *destroy = start_background(destroy_id_call, &l->active);
    AWAIT(!readable_within(l->client->fd, 0));
    CHECK(still_blocked(destroy));
    CHECK_EQ(rdma_ack_cm_event(event), 0);
    CHECK_EQ(finish_background(destroy), 0);
}

CASE(only_a_request_comes_out_of_get_request, ALONE, NEWER_THAN_RXE)
{
    struct rdma_cm_id *listener = bound_id(NULL, s->address, RDMA_PS_TCP), *id;
    CHECK(!rdma_listen(listener, 1) && !write_user_event(listener, 0, 5));
    CHECK_FAILS(rdma_get_request(listener, &id), -1, EINVAL);
    CHECK_EQ(argument_of(listener->event), 5);
    destroy_id(&listener);
}

static int look_up(struct rdma_cm_id *id, const char *node)
{
    int (*call)(struct rdma_cm_id *, const char *, const char *, const struct rdma_addrinfo *) =
        newer_call("rdma_resolve_addrinfo");
    struct rdma_addrinfo hints = {.ai_flags = RAI_NUMERICHOST, .ai_port_space = RDMA_PS_UDP};
    return call(id, node, "7471", &hints);
}

static int query(struct rdma_cm_id *id, struct rdma_addrinfo **info)
{
    int (*call)(struct rdma_cm_id *, struct rdma_addrinfo **) = newer_call("rdma_query_addrinfo");
    return call(id, info);
}

CASE(a_look_up_ends_in_an_event, ALONE, NEWER_THAN_RXE)
{
    struct rdma_event_channel *channel = open_channel(s);
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_UDP);
    struct rdma_addrinfo *info;
    CHECK_EQ(look_up(id, "no address"), 0);
    EXPECT_CM(channel, ADDRINFO_ERROR, EAI_NONAME);
    CHECK_FAILS(query(id, &info), -1, ENOENT);

    CHECK_EQ(look_up(id, s->address), 0);
    EXPECT_CM(channel, ADDRINFO_RESOLVED, 0);
    for (int copies = 0; copies < 2; copies++) {
        CHECK_EQ(query(id, &info), 0);
        CHECK(same_address(info->ai_dst_addr, ADDRESS(s->address, 7471)));
        CHECK(info->ai_qp_type == IBV_QPT_UD && !info->ai_src_addr && !info->ai_next);
        rdma_freeaddrinfo(info);
    }
    CHECK_EQ(rdma_migrate_id(id, NULL), 0);
    CHECK(!look_up(id, s->address) && id->event->event == RDMA_CM_EVENT_ADDRINFO_RESOLVED);
    destroy_id(&id);

    for (int round = 0; round < 100; round++) {
        id = new_id(channel, RDMA_PS_UDP);
        CHECK_EQ(look_up(id, s->address), 0);
        destroy_id(&id);
    }
    CHECK(!readable_within(channel->fd, QUIET_MS));
}
