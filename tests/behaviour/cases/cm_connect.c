/* The connection manager: the ways to connect, and to be refused. */
#include "cm.h"

#include <stdio.h>

#define GRH_SIZE 40

static const char oversized[255];

static struct rdma_conn_param with_text(const char *text)
{
    return (struct rdma_conn_param){.private_data = text, .private_data_len = strlen(text)};
}

static void check_qp(struct rdma_cm_id *id, int serves, int issues, int rnr_retry)
{
    struct ibv_qp_attr now;
    int mask = IBV_QP_STATE | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MAX_QP_RD_ATOMIC |
               IBV_QP_RNR_RETRY | IBV_QP_RETRY_CNT | IBV_QP_MIN_RNR_TIMER | IBV_QP_PATH_MTU;
    CHECK_EQ(ibv_query_qp(id->qp, &now, mask, &(struct ibv_qp_init_attr){0}), 0);
    CHECK_EQ(now.qp_state, IBV_QPS_RTS);
    CHECK_EQ(now.max_dest_rd_atomic, serves);
    CHECK_EQ(now.max_rd_atomic, issues);
    CHECK_EQ(now.rnr_retry, rnr_retry);
    CHECK_EQ(now.retry_cnt, 5);
    CHECK_EQ(now.min_rnr_timer, 0);
    CHECK_EQ(now.path_mtu, id->route.path_rec->mtu);
}

CASE(each_side_sees_the_others_parameters, EVERYWHERE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    union address client = {0};
    if (s->requester) {
        give_qp(l->active);
        CHECK_EQ(qp_state_of(l->active), IBV_QPS_INIT);
        struct rdma_conn_param param = {"request",
                                        7,
                                        .responder_resources = 8,
                                        .initiator_depth = 4,
                                        .retry_count = 5,
                                        .rnr_retry_count = 3};
        CHECK_EQ(rdma_connect(l->active, &param), 0);
        memcpy(&client, rdma_get_local_addr(l->active), sizeof client);
    }
    trade(s, &client, &client, sizeof client);
    if (s->responder) {
        struct rdma_cm_event *event = take_request(l);
        struct rdma_conn_param seen = event->param.conn;
        CHECK(event->listen_id == l->listener && l->passive->context == l);
        CHECK(l->passive->channel == l->server && l->passive->verbs == l->listener->verbs);
        CHECK(same_address(rdma_get_peer_addr(l->passive), &client.any));
        CHECK(same_address(rdma_get_local_addr(l->passive), ADDRESS(s->address, l->port)));
        check_private_data(seen.private_data, seen.private_data_len, "request", 56);
        CHECK(seen.responder_resources == 4 && seen.initiator_depth == 8);
        CHECK(seen.retry_count == 5 && seen.rnr_retry_count == 3);
        CHECK_EQ(rdma_ack_cm_event(event), 0);

        give_qp(l->passive);
        struct rdma_conn_param param = {"reply", 5, .responder_resources = 2, .initiator_depth = 1,
                                        .rnr_retry_count = 6};
        CHECK_EQ(rdma_accept(l->passive, &param), 0);
        check_qp(l->passive, 2, 1, 3);
    }
    if (s->requester) {
        struct rdma_cm_event *event = TAKE_CM(l->client, ESTABLISHED, 0);
        struct rdma_conn_param seen = event->param.conn;
        check_private_data(seen.private_data, seen.private_data_len, "reply", 196);
        CHECK(seen.responder_resources == 1 && seen.initiator_depth == 2 &&
              seen.rnr_retry_count == 6);
        CHECK_EQ(rdma_ack_cm_event(event), 0);
        check_qp(l->active, 1, 2, 6);
    }
    if (s->responder) {
        struct rdma_cm_event *event = TAKE_CM(l->server, ESTABLISHED, 0);
        CHECK(event->id == l->passive && !event->param.conn.private_data);
        CHECK_EQ(rdma_ack_cm_event(event), 0);
    }
    check_link_traffic(l);
}

CASE(a_rejection_carries_its_data, EVERYWHERE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    send_request(l);
    if (s->responder) {
        CHECK_FAILS(rdma_reject(l->passive, oversized, 149), -1, EINVAL);
        CHECK_EQ(rdma_reject(l->passive, "no thanks", 9), 0);
        CHECK_FAILS(rdma_accept(l->passive, NULL), -1, EINVAL);
    }
    if (s->requester) {
        struct rdma_cm_event *event = TAKE_CM(l->client, REJECTED, REJECT_CONSUMER);
        struct rdma_conn_param seen = event->param.conn;
        check_private_data(seen.private_data, seen.private_data_len, "no thanks", 148);
        CHECK_EQ(rdma_ack_cm_event(event), 0);
        CHECK_EQ(qp_state_of(l->active), IBV_QPS_ERR);
        CHECK_FAILS(rdma_connect(l->active, NULL), -1, EINVAL);
    }
}

CASE(nobody_listens, ALONE)
{
    struct link *connected = open_link(s, RDMA_PS_TCP), *datagram = open_link(s, RDMA_PS_UDP);
    destroy_id(&connected->listener);
    destroy_id(&datagram->listener);
    give_qp(connected->active);
    CHECK_EQ(rdma_connect(connected->active, NULL), 0);
    EXPECT_CM(connected->client, REJECTED, REJECT_NO_SERVICE);
    CHECK_EQ(rdma_connect(datagram->active, NULL), 0);
    EXPECT_CM(datagram->client, UNREACHABLE, 1);
}

CASE(too_much_is_refused, ALONE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    CHECK_FAILS(rdma_connect(l->active, &(struct rdma_conn_param){oversized, 57}), -1, EINVAL);
    CHECK_FAILS(rdma_connect(l->active, &(struct rdma_conn_param){.initiator_depth = 254}), -1,
                EINVAL);
    send_request(l);
    CHECK_FAILS(rdma_accept(l->passive, &(struct rdma_conn_param){oversized, 197}), -1, EINVAL);
    CHECK_EQ(qp_state_of(l->passive), IBV_QPS_ERR);
    EXPECT_CM(l->client, REJECTED, REJECT_CONSUMER);
}

CASE(a_wildcard_listener_takes_any_address, ALONE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    destroy_id(&l->listener);
    l->listener = new_id(l->server, RDMA_PS_TCP);
    CHECK_EQ(rdma_bind_addr(l->listener, ADDRESS("::", l->port)), 0);
    CHECK_EQ(rdma_listen(l->listener, 1), 0);
    send_request(l);
    CHECK(same_address(rdma_get_local_addr(l->passive), ADDRESS(s->address, l->port)));
    CHECK(!l->listener->verbs);
    accept_request(l);
    check_link_traffic(l);
}

static void move_own_qp(struct rdma_cm_id *id, struct ibv_qp *qp, enum ibv_qp_state state)
{
    struct ibv_qp_attr attributes = {.qp_state = state};
    int mask;
    CHECK_EQ(rdma_init_qp_attr(id, &attributes, &mask), 0);
    CHECK_EQ(ibv_modify_qp(qp, &attributes, mask), 0);
}

CASE(the_application_may_move_its_own_qp, ALONE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    give_qp(l->active);
    struct ibv_qp *qp = l->active->qp;
    l->active->qp = NULL;
    CHECK_EQ(
        rdma_connect(l->active, &(struct rdma_conn_param){.qp_num = qp->qp_num, .retry_count = 7}),
        0);
    int mask;
    CHECK_FAILS(rdma_init_qp_attr(l->active, &(struct ibv_qp_attr){IBV_QPS_RTR}, &mask), -1,
                EINVAL);
    CHECK_EQ(rdma_ack_cm_event(take_request(l)), 0);
    give_qp(l->passive);
    CHECK_EQ(rdma_accept(l->passive, NULL), 0);

    struct rdma_cm_event *event = TAKE_CM(l->client, CONNECT_RESPONSE, 0);
    CHECK_EQ(event->param.conn.qp_num, l->passive->qp->qp_num);
    CHECK_EQ(rdma_ack_cm_event(event), 0);
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
        move_own_qp(l->active, qp, state);
    CHECK(!readable_within(l->server->fd, QUIET_MS));
    CHECK_EQ(rdma_establish(l->active), 0);
    EXPECT_CM(l->server, ESTABLISHED, 0);
    CHECK(!readable_within(l->client->fd, QUIET_MS));
    l->active->qp = qp;
    check_link_traffic(l);
}

CASE(a_first_packet_stands_in_for_the_rtu, ALONE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    send_request(l);
    CHECK_FAILS(rdma_notify(l->passive, IBV_EVENT_COMM_EST), -1, EINVAL);
    CHECK_EQ(rdma_accept(l->passive, NULL), 0);
    CHECK_FAILS(rdma_notify(l->passive, IBV_EVENT_SQ_DRAINED), -1, EINVAL);
    CHECK_EQ(rdma_notify(l->passive, IBV_EVENT_COMM_EST), 0);
    EXPECT_CM(l->server, ESTABLISHED, 0);
    CHECK_FAILS(rdma_notify(l->passive, IBV_EVENT_COMM_EST), -1, EISCONN);
    EXPECT_CM(l->client, ESTABLISHED, 0);
    CHECK(!readable_within(l->server->fd, QUIET_MS));
}

CASE(receives_may_come_from_an_srq, ALONE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    give_qp(l->active);
    CHECK_EQ(rdma_connect(l->active, NULL), 0);
    CHECK_EQ(rdma_ack_cm_event(take_request(l)), 0);
    CHECK_EQ(rdma_create_srq(l->passive, NULL, &(struct ibv_srq_init_attr){.attr = {4, 1}}), 0);
    give_qp(l->passive);
    CHECK(l->passive->srq && l->passive->qp->srq == l->passive->srq);
    accept_request(l);
    check_link_traffic(l);
    rdma_destroy_qp(l->passive);
    rdma_destroy_srq(l->passive);
    CHECK(!l->passive->srq && !l->passive->recv_cq && !l->passive->send_cq_channel);
}

CASE(a_length_without_data_is_no_private_data, EVERYWHERE)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    if (s->requester) {
        give_qp(l->active);
        CHECK_EQ(rdma_connect(l->active, &(struct rdma_conn_param){.private_data_len = 200}), 0);
    }
    if (s->responder) {
        CHECK_EQ(rdma_ack_cm_event(take_request(l)), 0);
        CHECK_EQ(rdma_reject(l->passive, NULL, 200), 0);
    }
    if (s->requester)
        EXPECT_CM(l->client, REJECTED, REJECT_CONSUMER);
}

static struct rdma_cm_id *endpoint(enum rdma_port_space space, const char *ip, uint16_t port,
                                   int flags)
{
    struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = space}, *found;
    struct ibv_qp_init_attr wanted = {.cap = {4, 4, 1, 1}};
    struct rdma_cm_id *id;
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    CHECK_EQ(rdma_getaddrinfo(ip, service, &hints, &found), 0);
    CHECK_EQ(rdma_create_ep(&id, found, NULL, &wanted), 0);
    rdma_freeaddrinfo(found);
    return id;
}

CASE(synchronous_endpoints, PAIRS)
{
    struct link l = {.side = s};
    if (s->responder) {
        l.listener = endpoint(RDMA_PS_TCP, s->address, 0, RAI_PASSIVE);
        CHECK_EQ(rdma_listen(l.listener, 0), 0);
        l.port = port_of(l.listener);
    }
    trade(s, &l.port, &l.port, sizeof l.port);
    if (s->requester) {
        l.active = endpoint(RDMA_PS_TCP, s->peer_address, l.port, 0);
        CHECK_FAILS(rdma_connect(l.active, NULL), -1, ECONNREFUSED);
        CHECK_EQ(l.active->event->status, REJECT_CONSUMER);
        rdma_destroy_ep(l.active);
        l.active = endpoint(RDMA_PS_TCP, s->peer_address, l.port, 0);
        CHECK_EQ(rdma_connect(l.active, NULL), 0);
        CHECK_EQ(l.active->event->event, RDMA_CM_EVENT_ESTABLISHED);
    } else {
        CHECK_EQ(rdma_get_request(l.listener, &l.passive), 0);
        rdma_destroy_ep(l.passive);
        CHECK_EQ(rdma_get_request(l.listener, &l.passive), 0);
        CHECK(l.passive->qp && l.passive->channel != l.listener->channel);
        CHECK_EQ(l.passive->event->event, RDMA_CM_EVENT_CONNECT_REQUEST);
        CHECK_EQ(rdma_accept(l.passive, NULL), 0);
        rdma_destroy_ep(l.listener);
    }
    check_link_traffic(&l);
    struct rdma_cm_id *id = s->requester ? l.active : l.passive;
    if (s->responder)
        CHECK(readable_within(id->channel->fd, PATIENCE_MS));
    CHECK_EQ(rdma_disconnect(id), 0);
    CHECK_EQ(id->event->event, RDMA_CM_EVENT_DISCONNECTED);
    rdma_destroy_ep(id);
}

CASE(a_synchronous_ud_server_holds_no_event_once_it_has_accepted, PAIRS,
     .rxe_differs = "release 44 of librdmacm keeps the event")
{
    struct link l = {.side = s};
    if (s->responder) {
        l.listener = endpoint(RDMA_PS_UDP, s->address, 0, RAI_PASSIVE);
        CHECK_EQ(rdma_listen(l.listener, 0), 0);
        l.port = port_of(l.listener);
    }
    trade(s, &l.port, &l.port, sizeof l.port);
    if (s->requester) {
        l.active = endpoint(RDMA_PS_UDP, s->peer_address, l.port, 0);
        CHECK_EQ(rdma_connect(l.active, NULL), 0);
        rdma_destroy_ep(l.active);
    } else {
        CHECK_EQ(rdma_get_request(l.listener, &l.passive), 0);
        CHECK_EQ(rdma_accept(l.passive, NULL), 0);
        CHECK(!l.passive->event);
        rdma_destroy_ep(l.listener);
        rdma_destroy_ep(l.passive);
    }
}

CASE(a_lookup_finds_a_ud_qp, EVERYWHERE)
{
    struct link *l = open_link(s, RDMA_PS_UDP);
    char sent[] = "datagram", received[GRH_SIZE + sizeof sent];
    struct ibv_mr *from = NULL, *to = NULL;
    struct ibv_wc wc;
    if (s->requester) {
        give_qp(l->active);
        CHECK_EQ(qp_state_of(l->active), IBV_QPS_RTS);
        CHECK_FAILS(rdma_connect(l->active, &(struct rdma_conn_param){oversized, 181}), -1, EINVAL);
        CHECK_EQ(rdma_connect(l->active, (struct rdma_conn_param[]){with_text("where")}), 0);
    }
    if (s->responder) {
        struct rdma_cm_event *event = take_request(l);
        check_private_data(event->param.ud.private_data, event->param.ud.private_data_len, "where",
                           180);
        CHECK_EQ(rdma_ack_cm_event(event), 0);
        give_qp(l->passive);
        CHECK(to = rdma_reg_msgs(l->passive, received, sizeof received));
        CHECK_EQ(rdma_post_recv(l->passive, NULL, received, sizeof received, to), 0);
        CHECK_EQ(rdma_accept(l->passive, (struct rdma_conn_param[]){with_text("here")}), 0);
    }
    if (s->requester) {
        struct rdma_cm_event *event = TAKE_CM(l->client, ESTABLISHED, 0);
        struct rdma_ud_param *found = &event->param.ud;
        check_private_data(found->private_data, found->private_data_len, "here", 136);
        CHECK_EQ(found->qkey, RDMA_UDP_QKEY);
        struct ibv_ah *ah = ibv_create_ah(l->active->pd, &found->ah_attr);
        CHECK(ah && (from = rdma_reg_msgs(l->active, sent, sizeof sent)));
        CHECK_EQ(rdma_post_ud_send(l->active, NULL, sent, sizeof sent, from, 0, ah, found->qp_num),
                 0);
        CHECK(rdma_get_send_comp(l->active, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
        CHECK(!ibv_destroy_ah(ah) && !rdma_dereg_mr(from) && !rdma_ack_cm_event(event));
    }
    if (s->responder) {
        CHECK(rdma_get_recv_comp(l->passive, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
        CHECK_EQ(strcmp(received + GRH_SIZE, sent), 0);
        CHECK_EQ(rdma_dereg_mr(to), 0);
        CHECK(!readable_within(l->server->fd, QUIET_MS));
    }
}

CASE(a_refused_lookup_is_unreachable, ALONE)
{
    struct link *l = open_link(s, RDMA_PS_UDP);
    send_request(l);
    CHECK_EQ(rdma_reject(l->passive, NULL, 0), 0);
    EXPECT_CM(l->client, UNREACHABLE, 2);
}

CASE(a_request_beyond_the_backlog_comes_when_there_is_room, ALONE,
     .not_on_rxe = "Linux drops it, and it comes again after 4.6 s")
{
    struct rdma_event_channel *client = open_channel(s), *server = open_channel(s);
    struct rdma_cm_id *listener = bound_id(server, s->address, RDMA_PS_TCP), *ids[4];
    CHECK_EQ(rdma_listen(listener, 1), 0);
    for (size_t i = 0; i < COUNT(ids); i++) {
        ids[i] = new_id(client, RDMA_PS_TCP);
        resolve(ids[i], s->address, port_of(listener));
        CHECK_EQ(rdma_connect(ids[i], &(struct rdma_conn_param){.qp_num = 100 + i}), 0);
    }
    /* Its reply follows those requests, so they have all arrived. */
    struct rdma_cm_id *witness = bound_id(client, s->address, RDMA_PS_TCP);
    sleep_ms(QUIET_MS);
    struct rdma_cm_id *requests[2];
    for (size_t i = 0; i < COUNT(requests); i++) {
        CHECK(readable_within(server->fd, 2000));
        struct rdma_cm_event *event = TAKE_CM(server, CONNECT_REQUEST, 0);
        CHECK_EQ(event->param.conn.qp_num, 100 + i);
        requests[i] = event->id;
        CHECK_EQ(rdma_ack_cm_event(event), 0);
    }
    destroy_id(&listener);
    EXPECT_CM(client, REJECTED, REJECT_CONSUMER);
    EXPECT_CM(client, REJECTED, REJECT_CONSUMER);
    CHECK(!readable_within(client->fd, QUIET_MS));
    for (size_t i = 0; i < COUNT(requests); i++)
        destroy_id(&requests[i]);
    for (size_t i = 0; i < COUNT(ids); i++)
        destroy_id(&ids[i]);
    destroy_id(&witness);
}

CASE(offering_a_connected_qp_again_ends_its_connection, EVERYWHERE)
{
    struct link *l = connect_link(s);
    if (s->requester) {
        struct rdma_cm_id *again = new_id(open_channel(s), RDMA_PS_TCP);
        resolve(again, s->peer_address, l->port);
        CHECK_EQ(rdma_connect(again, &(struct rdma_conn_param){.qp_num = l->active->qp->qp_num}),
                 0);
        EXPECT_CM(again->channel, REJECTED, REJECT_STALE);
        EXPECT_CM(l->client, DISCONNECTED, 0);
        destroy_id(&again);
    }
}
