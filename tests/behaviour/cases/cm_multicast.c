/* Multicast. Ids choose the device, so with the default address nothing leaves loopback. */
#include "cm.h"
#include "end.h"

#include <signal.h>
#include <stdlib.h>

#define DEPTH 8
#define PAYLOAD 1000

struct member {
    struct rdma_cm_id *id;
    struct ibv_mr *mr;
    struct ibv_ah *ah;
    union ibv_gid gid;
    struct sockaddr *joined;
    union address group;
    uint8_t outgoing[PAYLOAD], incoming[DEPTH][GRH_SIZE + PAYLOAD];
};

static void post_receive(struct member *m, uintptr_t slot)
{
    CHECK_EQ(rdma_post_recv(m->id, (void *)slot, m->incoming[slot], GRH_SIZE + PAYLOAD, m->mr), 0);
}

static void leave(struct member *m)
{
    CHECK_EQ(rdma_leave_multicast(m->id, m->joined), 0);
    m->joined = NULL;
}

static void close_member(void *argument)
{
    struct member *m = argument;
    if (m->joined)
        leave(m);
    CHECK(!ibv_destroy_ah(m->ah) && !rdma_dereg_mr(m->mr));
    destroy_id(&m->id);
    free(m);
}

static struct member *join(struct side *s, int group, enum rdma_cm_mc_join_flags flags)
{
    struct member *m = calloc(1, sizeof *m);
    CHECK(m);
    m->id = bound_id(open_channel(s), s->address, RDMA_PS_UDP);
    struct ibv_qp_init_attr wanted = {.cap = {1, DEPTH, 1, 1}, .qp_type = IBV_QPT_UD};
    CHECK_EQ(rdma_create_qp(m->id, NULL, &wanted), 0);
    CHECK(m->mr = rdma_reg_msgs(m->id, m, sizeof *m));
    for (int slot = 0; slot < DEPTH; slot++)
        post_receive(m, slot);

    m->group = group_for(s->address, group);
    m->joined = &m->group.any;
    struct rdma_cm_join_mc_attr_ex attr = {
        RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS, flags, m->joined};
    CHECK_EQ(rdma_join_multicast_ex(m->id, &attr, m), 0);
    struct rdma_cm_event *event = TAKE_CM(m->id->channel, MULTICAST_JOIN, 0);
    struct rdma_ud_param *way = &event->param.ud;
    CHECK(way->private_data == m && way->qp_num == 0xffffff && way->qkey == RDMA_UDP_QKEY);
    CHECK(way->ah_attr.is_global && way->ah_attr.grh.hop_limit == 64);
    CHECK(m->ah = ibv_create_ah(m->id->pd, &way->ah_attr));
    m->gid = way->ah_attr.grh.dgid;
    CHECK_EQ(rdma_ack_cm_event(event), 0);
    defer(s, close_member, m);
    return m;
}

static struct member *join_fully(struct side *s, int group)
{
    return join(s, group, RDMA_MC_JOIN_FLAG_FULLMEMBER);
}

static void send_to_group(struct member *m, unsigned seed)
{
    fill(m->outgoing, PAYLOAD, seed);
    CHECK_EQ(rdma_post_ud_send(m->id, NULL, m->outgoing, PAYLOAD, m->mr, IBV_SEND_SIGNALED, m->ah,
                               0xffffff),
             0);
    EXPECT(m->id->send_cq, 0, SUCCESS);
}

static void expect_datagram(struct member *m, unsigned seed)
{
    struct ibv_wc wc = NEXT_COMPLETION(m->id->recv_cq);
    CHECK(wc.status == IBV_WC_SUCCESS && wc.byte_len == GRH_SIZE + PAYLOAD);
    CHECK(wc.qp_num == m->id->qp->qp_num && wc.wc_flags & IBV_WC_GRH);
    uint8_t *header = m->incoming[wc.wr_id];
    /* Either kind of IP header ends with the destination. */
    CHECK_EQ(memcmp(header + GRH_SIZE - 4, m->gid.raw + 12, 4), 0);
    CHECK_FILLED(header + GRH_SIZE, PAYLOAD, seed);
    post_receive(m, wc.wr_id);
}

CASE(every_member_gets_each_datagram_once, EVERYWHERE)
{
    struct member *members[] = {join_fully(s, 1), join_fully(s, 1)}, *outsider = join_fully(s, 2);
    for (unsigned round = 0; round < 4; round++) {
        meet(s);
        if (round % 2 ? s->responder : s->requester)
            send_to_group(members[0], round);
        expect_datagram(members[0], round);
        expect_datagram(members[1], round);
    }
    CHECK(stays_empty(members[0]->id->recv_cq) && stays_empty(members[1]->id->recv_cq));
    CHECK(stays_empty(outsider->id->recv_cq));
}

CASE(a_send_only_member_gets_nothing, EVERYWHERE)
{
    struct member *receiver = s->responder ? join_fully(s, 1) : NULL;
    meet(s);
    if (s->requester) {
        struct member *sender = join(s, 1, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);
        send_to_group(sender, 1);
        CHECK(stays_empty(sender->id->recv_cq));
    }
    if (s->responder)
        expect_datagram(receiver, 1);
}

CASE(attaching_and_detaching_take_effect_at_once, EVERYWHERE,
     .rxe_differs = "Linux subscribes to a group only when an id joins it as a full member")
{
    struct member *sender = s->requester ? join(s, 1, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER) : NULL;
    struct member *m = s->responder ? join(s, 1, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER) : NULL;
    for (unsigned round = 0; round < 50; round++) {
        if (s->responder)
            CHECK_EQ(ibv_attach_mcast(m->id->qp, &m->gid, 0), 0);
        meet(s);
        if (s->requester)
            send_to_group(sender, round);
        if (s->responder) {
            expect_datagram(m, round);
            CHECK_EQ(ibv_detach_mcast(m->id->qp, &m->gid, 0), 0);
        }
    }
    meet(s);
    if (s->requester)
        send_to_group(sender, 99);
    meet(s);
    if (s->responder)
        CHECK(stays_empty(m->id->recv_cq));
}

CASE(leaving_detaches_only_that_qp, ALONE)
{
    struct member *leaver = join_fully(s, 1), *stayer = join_fully(s, 1);
    leave(leaver);
    send_to_group(leaver, 1);
    expect_datagram(stayer, 1);
    CHECK(stays_empty(leaver->id->recv_cq));
}

CASE(a_stopped_or_dead_member_costs_the_others_nothing, PROCESSES, .responder_dies = true)
{
    /* The sender serves processes in the order in which they came, and the stopped one is last. */
    struct member *m = s->requester ? join_fully(s, 1) : NULL;
    meet(s);
    if (s->responder)
        join_fully(s, 1);
    pid_t peer = trade_pids(s);
    if (s->responder)
        sleep_ms(3 * PATIENCE_MS);
    stop_process(peer);
    for (unsigned round = 0; round < 3000; round++) {
        if (round == 2900)
            kill_process(peer);
        send_to_group(m, round);
        expect_datagram(m, round);
    }
}

CASE(an_attached_qp_cannot_be_destroyed, ALONE)
{
    struct member *m = join_fully(s, 1);
    struct ibv_qp *qp = m->id->qp;
    union ibv_gid other = m->gid, unicast = m->id->route.addr.addr.ibaddr.sgid;
    other.raw[15]++;
    CHECK_EQ(ibv_destroy_qp(qp), EBUSY);
    CHECK_EQ(ibv_attach_mcast(qp, &m->gid, 0), 0);
    CHECK_EQ(ibv_detach_mcast(qp, &other, 0), EINVAL);
    CHECK_EQ(ibv_attach_mcast(qp, &unicast, 0), EINVAL);
    CHECK_EQ(ibv_detach_mcast(qp, &m->gid, 0), 0);
    CHECK_EQ(ibv_detach_mcast(qp, &m->gid, 0), EINVAL);

    struct rdma_cm_id *connected = bound_id(m->id->channel, s->address, RDMA_PS_TCP);
    give_qp(connected);
    CHECK_EQ(ibv_attach_mcast(connected->qp, &m->gid, 0), EINVAL);
    destroy_id(&connected);
}

CASE(the_advertised_limits_hold, ALONE, .not_on_rxe = "thousands of groups take minutes there")
{
    struct member *m = join(s, 0, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);
    struct ibv_device_attr limits;
    CHECK_EQ(ibv_query_device(m->id->verbs, &limits), 0);
    CHECK(limits.max_mcast_grp > 0 && limits.max_mcast_qp_attach > 0);
    union ibv_gid gid = m->gid;
    for (int pass = 0; pass < 2; pass++) {
        for (int i = 0; i <= limits.max_mcast_grp; i++) {
            gid.raw[14] = i >> 8, gid.raw[15] = i;
            int refusal = i < limits.max_mcast_grp ? 0 : pass ? EINVAL : ENOMEM;
            CHECK_EQ((pass ? ibv_detach_mcast : ibv_attach_mcast)(m->id->qp, &gid, 0), refusal);
        }
    }
    struct ibv_qp *qps[limits.max_mcast_qp_attach + 1];
    struct ibv_qp_init_attr wanted = {
        .send_cq = m->id->send_cq, .recv_cq = m->id->recv_cq, .qp_type = IBV_QPT_UD};
    for (int i = 0; i <= limits.max_mcast_qp_attach; i++) {
        CHECK(qps[i] = ibv_create_qp(m->id->pd, &wanted));
        CHECK_EQ(ibv_attach_mcast(qps[i], &gid, 0), i < limits.max_mcast_qp_attach ? 0 : ENOMEM);
    }
    for (size_t i = 0; i < COUNT(qps); i++) {
        ibv_detach_mcast(qps[i], &gid, 0);
        CHECK_EQ(ibv_destroy_qp(qps[i]), 0);
    }
}

CASE(only_a_ud_id_with_a_device_joins, ALONE)
{
    struct rdma_event_channel *channel = open_channel(s);
    union address group = group_for(s->address, 1);
    struct rdma_cm_id *ids[] = {new_id(channel, RDMA_PS_UDP),
                                bound_id(channel, wildcard_for(s->address), RDMA_PS_UDP),
                                bound_id(channel, s->address, RDMA_PS_TCP)};
    for (size_t i = 0; i < COUNT(ids); i++) {
        note("id %zu", i);
        CHECK_FAILS(rdma_join_multicast(ids[i], &group.any, NULL), -1, EINVAL);
        CHECK_FAILS(rdma_leave_multicast(ids[i], &group.any), -1, EADDRNOTAVAIL);
        destroy_id(&ids[i]);
    }
    struct rdma_cm_id *id = bound_id(channel, s->address, RDMA_PS_UDP);
    struct rdma_cm_join_mc_attr_ex attr = {RDMA_CM_JOIN_MC_ATTR_ADDRESS, 0, &group.any};
    CHECK_FAILS(rdma_join_multicast_ex(id, &attr, NULL), -1, EINVAL);
    attr.comp_mask = RDMA_CM_JOIN_MC_ATTR_RESERVED;
    CHECK_FAILS(rdma_join_multicast_ex(id, &attr, NULL), -1, EOPNOTSUPP);
    CHECK(!readable_within(channel->fd, QUIET_MS));
    destroy_id(&id);
}

struct departure {
    struct rdma_cm_id *id;
    union address group;
};

static int depart(void *argument)
{
    struct departure *departure = argument;
    return rdma_leave_multicast(departure->id, &departure->group.any);
}

CASE(leaving_drops_an_unread_event_and_waits_only_for_its_own, ALONE)
{
    struct rdma_event_channel *channel = open_channel(s);
    struct rdma_cm_id *id = bound_id(channel, s->address, RDMA_PS_UDP);
    struct departure read = {id, group_for(s->address, 1)}, unread = {id, group_for(s->address, 2)};
    CHECK_EQ(rdma_join_multicast(id, &read.group.any, NULL), 0);
    struct rdma_cm_event *event = TAKE_CM(channel, MULTICAST_JOIN, 0);
    CHECK_EQ(rdma_join_multicast(id, &unread.group.any, NULL), 0);
    CHECK(readable_within(channel->fd, PATIENCE_MS));
    CHECK_EQ(depart(&unread), 0);
    CHECK(!readable_within(channel->fd, 0));

    struct background *leaving = start_background(depart, &read);
    CHECK(still_blocked(leaving));
    CHECK_EQ(rdma_ack_cm_event(event), 0);
    CHECK_EQ(finish_background(leaving), 0);
    destroy_id(&id);
}

CASE(a_synchronous_id_joins_and_leaves, ALONE,
     .not_on_rxe = "librdmacm waits for the event that the id itself holds")
{
    struct rdma_cm_id *id = bound_id(NULL, s->address, RDMA_PS_UDP);
    union address group = group_for(s->address, 1);
    CHECK_EQ(rdma_join_multicast(id, &group.any, NULL), 0);
    CHECK_EQ(id->event->event, RDMA_CM_EVENT_MULTICAST_JOIN);
    CHECK_EQ(rdma_leave_multicast(id, &group.any), 0);
    destroy_id(&id);
}
