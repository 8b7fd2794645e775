/* The requester crafts packets, and only the responder uses the library. */
#include "craft.h"
#include "sockets.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>

#define GUARD (4 * KiB)
#define REGION (4 * KiB)
#define FIRST_PSN 1000
/* The test gives the requester's host this address too. */
#define STRANGER "10.99.0.3"

/* A QP of the responder. Peers may touch only a region in the middle of its `exposed`. */
struct target {
    struct end *end;  /* on the responder */
    struct card card; /* with the PSN that it expects */
};

static void deregister(void *mr) { CHECK_EQ(ibv_dereg_mr(mr), 0); }

/* Its peer is the QP of the same number on the requester's host. */
static struct target open_target(struct side *s, enum ibv_qp_type type)
{
    struct target t = {0};
    if (s->responder) {
        struct end *e = t.end = open_end(s, OPTIONS(.type = type, .size = REGION + 2 * GUARD));
        deregister(e->exposed_mr);
        CHECK(e->exposed_mr = ibv_reg_mr(e->pd, e->exposed + GUARD, REGION, FULL_ACCESS));
        if (type != IBV_QPT_UD)
            CHECK_EQ(inet_pton(AF_INET, s->peer_address, e->peer.gid.raw + 12), 1);
        e->peer.psn = FIRST_PSN;
        bring_to(e, IBV_QPS_RTS);
        t.card = (struct card){.qpn = e->mine.qpn,
                               .psn = FIRST_PSN,
                               .address = e->mine.address + GUARD,
                               .rkey = e->exposed_mr->rkey};
    }
    struct card theirs;
    trade(s, &t.card, &theirs, sizeof theirs);
    if (s->requester)
        t.card = theirs;
    return t;
}

static bool guards_are_intact(const struct target *t)
{
    return is_zero(t->end->exposed, GUARD) && is_zero(t->end->exposed + GUARD + REGION, GUARD);
}

/* Writes the first 8 bytes of the region. Every good packet does just that. */
static struct packet good_write(const struct target *t)
{
    return rdma_packet(RC_WRITE_ONLY, &t->card, t->card.address, 8, 8);
}

/* Checks that the packets since the last call got no answer and used up no PSN. */
static void check_ignored(const struct crafter *c, struct target *t, const char *what)
{
    note("after %s", what);
    send_sealed(c, good_write(t));
    check_answer(next_packet(c), ACK, t->card.psn++);
}

static struct packet unwanted_write(const struct target *t)
{
    return rdma_packet(RC_WRITE_ONLY, &t->card, t->card.address + 64, 16, 16);
}

/* The test checks the totals that these leave. */
static void send_droppable_packets(struct side *s, struct target *rc, const struct target *ud)
{
    struct crafter c = open_crafter(s, s->address), stranger = open_crafter(s, STRANGER);
    struct packet p = sealed(&c, unwanted_write(rc));
    p.size = BTH_SIZE;
    send_raw(&c, p);
    check_ignored(&c, rc, "a truncated packet");

    p = sealed(&c, unwanted_write(rc));
    p.bytes[p.size - ICRC_SIZE - 1] ^= 1;
    send_raw(&c, p);
    check_ignored(&c, rc, "a wrong ICRC");

    p = unwanted_write(rc);
    p.bytes[7] ^= 0x80;
    send_sealed(&c, p);
    check_ignored(&c, rc, "an unknown QP");

    p = unwanted_write(rc);
    p.bytes[0] = 0xff;
    send_sealed(&c, p);
    p.bytes[0] = UC_WRITE_ONLY;
    send_sealed(&c, p);
    check_ignored(&c, rc, "an unknown opcode, and one of another transport");

    p = unwanted_write(rc);
    p.bytes[3] = 0x12;
    send_sealed(&c, p);
    check_ignored(&c, rc, "a wrong P_Key");

    send_sealed(&stranger, unwanted_write(rc));
    check_ignored(&c, rc, "a stranger's packet");

    send_sealed(&c, rdma_packet(RC_READ_REQUEST, &rc->card, rc->card.address, 8, 8));
    check_ignored(&c, rc, "a READ with a payload");

    send_sealed(&c, datagram(&ud->card, QKEY + 1, 16));
    send_sealed(&c, datagram(&ud->card, QKEY, 8));
    check_ignored(&c, rc, "a wrong Q_Key");
}

CASE(dropped, PROCESSES)
{
    struct target rc = open_target(s, IBV_QPT_RC), ud = open_target(s, IBV_QPT_UD);
    if (s->responder)
        RECEIVE(ud.end, 1, GUARD, REGION);
    meet(s);
    if (s->requester)
        send_droppable_packets(s, &rc, &ud);
    meet(s);
    if (s->responder) {
        CHECK_EQ(EXPECT(ud.end->recv_cq, 1, SUCCESS).byte_len, GRH_SIZE + 8);
        CHECK_FILLED(rc.end->exposed + GUARD, 8, 8);
        CHECK(is_zero(rc.end->exposed + GUARD + 8, REGION - 8));
        CHECK(guards_are_intact(&rc) && guards_are_intact(&ud));
    }
}

CASE(refused, PROCESSES)
{
    static const struct {
        const char *what;
        enum syndrome answer;
        enum opcode opcode;
        int64_t offset;
        uint32_t claimed, size;
    } requests[] = {
        {"a WRITE over the end", NAK_REMOTE_ACCESS, RC_WRITE_ONLY, REGION - 8, 16, 16},
        {"a WRITE before the start", NAK_REMOTE_ACCESS, RC_WRITE_ONLY, -8, 16, 16},
        {"a long WRITE over the end", NAK_REMOTE_ACCESS, RC_WRITE_FIRST, REGION - 8, 2048, 1024},
        {"a READ over the end", NAK_REMOTE_ACCESS, RC_READ_REQUEST, REGION - 8, 16, 0},
        {"more than it claims", NAK_INVALID_REQUEST, RC_WRITE_ONLY, REGION - 8, 8, 16},
        {"less than it claims", NAK_INVALID_REQUEST, RC_WRITE_ONLY, 0, 16, 8},
        {"more than the MTU", NAK_INVALID_REQUEST, RC_WRITE_ONLY, 0, 1028, 1028},
        {"a short first packet", NAK_INVALID_REQUEST, RC_WRITE_FIRST, 0, 2048, 512},
        {"a middle with no first", NAK_INVALID_REQUEST, RC_WRITE_MIDDLE, 0, 0, 1024 - 16},
    };
    struct target bystander = open_target(s, IBV_QPT_RC);
    struct crafter c = s->requester ? open_crafter(s, s->address) : (struct crafter){0};
    for (size_t i = 0; i < COUNT(requests); i++) {
        note("%s", requests[i].what);
        struct target t = open_target(s, IBV_QPT_RC);
        if (s->requester) {
            uint64_t address = t.card.address + requests[i].offset;
            send_sealed(&c, rdma_packet(requests[i].opcode, &t.card, address, requests[i].claimed,
                                        requests[i].size));
            check_answer(next_packet(&c), requests[i].answer, FIRST_PSN);
            check_ignored(&c, &bystander, requests[i].what);
        }
        meet(s);
        if (s->responder) {
            CHECK_EQ(state_of(t.end->qp), IBV_QPS_ERR);
            CHECK(is_zero(t.end->exposed, REGION + 2 * GUARD));
        }
    }
}

CASE(ahead_of_sequence, PROCESSES)
{
    struct target t = open_target(s, IBV_QPT_RC), ahead = t;
    if (s->requester) {
        struct crafter c = open_crafter(s, s->address);
        ahead.card.psn += 5;
        send_sealed(&c, unwanted_write(&ahead));
        check_answer(next_packet(&c), NAK_SEQUENCE, FIRST_PSN);
        check_ignored(&c, &t, "a sequence NAK");
    }
    meet(s);
    if (s->responder)
        CHECK(is_zero(t.end->exposed + GUARD + 8, REGION - 8));
}

CASE(a_repeated_read_of_a_deregistered_region, PROCESSES)
{
    struct target t = open_target(s, IBV_QPT_RC);
    struct crafter c = s->requester ? open_crafter(s, s->address) : (struct crafter){0};
    struct packet read = rdma_packet(RC_READ_REQUEST, &t.card, t.card.address, 8, 0);
    for (int copy = 0; s->requester && copy < 2; copy++) {
        send_sealed(&c, read);
        CHECK_EQ(next_packet(&c).bytes[0], RC_READ_RESPONSE_ONLY);
    }
    meet(s);
    if (s->responder) {
        deregister(t.end->exposed_mr);
        t.end->exposed_mr = NULL;
    }
    meet(s);
    if (s->requester) {
        send_sealed(&c, read);
        /* A WRITE of no bytes needs no key. */
        t.card.psn++;
        send_sealed(&c, rdma_packet(RC_WRITE_ONLY, &t.card, 0, 0, 0));
        check_answer(next_packet(&c), ACK, t.card.psn);
    }
    meet(s);
    if (s->responder)
        CHECK_EQ(state_of(t.end->qp), IBV_QPS_RTS);
}

/* Replaces the end's QP with an XRC target, and gives it an SRQ that its one receive will drain. */
static struct ibv_xrcd *become_xrc(struct end *e)
{
    uint32_t by_file = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
    struct ibv_xrcd *domain =
        ibv_open_xrcd(e->context, &(struct ibv_xrcd_init_attr){by_file, -1, O_CREAT});
    struct ibv_srq_init_attr_ex srq = {
        .attr = {8, 1},
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |
                     IBV_SRQ_INIT_ATTR_CQ,
        .srq_type = IBV_SRQT_XRC,
        .pd = e->pd,
        .xrcd = domain,
        .cq = e->recv_cq,
    };
    struct ibv_qp_init_attr_ex target = {
        .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain};
    CHECK_EQ(ibv_destroy_qp(e->qp), 0);
    CHECK(e->qp = ibv_create_qp_ex(e->context, &target));
    CHECK(e->srq = ibv_create_srq_ex(e->context, &srq));
    RECEIVE(e, 1, GUARD, 8);
    CHECK_EQ(ibv_modify_srq(e->srq, &(struct ibv_srq_attr){.srq_limit = 1}, IBV_SRQ_LIMIT), 0);
    bring_to(e, IBV_QPS_RTR);
    return domain;
}

CASE(the_rest_of_a_write_for_a_destroyed_xrc_srq, PROCESSES)
{
    struct target t = open_target(s, IBV_QPT_RC);
    struct ibv_xrcd *domain = s->responder ? become_xrc(t.end) : NULL;
    struct {
        uint32_t qpn, srq;
    } mine = {0}, theirs;
    if (s->responder) {
        mine.qpn = t.end->qp->qp_num;
        CHECK_EQ(ibv_get_srq_num(t.end->srq, &mine.srq), 0);
    }
    trade(s, &mine, &theirs, sizeof mine);

    struct crafter c = s->requester ? open_crafter(s, s->address) : (struct crafter){0};
    if (s->requester) {
        struct packet first = start_packet(XRC_WRITE_FIRST, theirs.qpn, FIRST_PSN);
        put(&first, theirs.srq, 4);
        put(&first, t.card.address, 8);
        put(&first, t.card.rkey, 4);
        put(&first, 1024 + 8, 4);
        put_payload(&first, 1024, 1);
        send_sealed(&c, first);
        CHECK_EQ(next_packet(&c).bytes[0], XRC_ACKNOWLEDGE);
    }
    meet(s);
    if (s->responder) {
        CHECK_EQ(ibv_destroy_srq(t.end->srq), 0);
        t.end->srq = NULL;
    }
    meet(s);
    if (s->requester) {
        struct packet last = start_packet(XRC_WRITE_LAST_WITH_IMMEDIATE, theirs.qpn, FIRST_PSN + 1);
        put(&last, theirs.srq, 4);
        put(&last, 77, 4);
        put_payload(&last, 8, 1);
        send_sealed(&c, last);
        CHECK_EQ(next_packet(&c).bytes[BTH_SIZE], NAK_INVALID_REQUEST);
    } else {
        EXPECT_EVENT(t.end, COMM_EST, t.end->qp);
        EXPECT_EVENT(t.end, QP_REQ_ERR, t.end->qp);
        CHECK(no_event_comes(t.end) && stays_empty(t.end->recv_cq));
        CHECK_EQ(ibv_destroy_qp(t.end->qp), 0);
        t.end->qp = NULL;
        CHECK_EQ(ibv_close_xrcd(domain), 0);
    }
}

/* A good request for the very end of the region, with a few bits or its length changed. */
static struct packet mutant(const struct target *t, enum ibv_qp_type type)
{
    const uint64_t end = t->card.address + REGION;
    struct packet p;
    switch (type == IBV_QPT_UD ? -1 : random() % (type == IBV_QPT_RC ? 5 : 3)) {
    case 0: p = rdma_packet(RC_WRITE_ONLY, &t->card, end - 64, 64, 64); break;
    case 1: p = rdma_packet(RC_WRITE_FIRST, &t->card, end - 2048, 2048, 1024); break;
    case 2:
        p = start_packet(RC_SEND_ONLY, t->card.qpn, t->card.psn);
        put_payload(&p, 64, 1);
        break;
    case 3: p = rdma_packet(RC_READ_REQUEST, &t->card, end - 64, 64, 0); break;
    case 4: p = rdma_packet(RC_FETCH_ADD, &t->card, end - 8, 1, 12); break;
    default: p = datagram(&t->card, QKEY, 64 - GRH_SIZE);
    }
    if (type == IBV_QPT_UC)
        p.bytes[0] |= 0x20;
    for (int flips = random() % 3; flips > 0; flips--) {
        /* Spares the QP number, so that the bystander is never hit. */
        size_t byte = random() % (BTH_SIZE + 16 - 3);
        p.bytes[byte < 5 ? byte : byte + 3] ^= 1 << random() % 8;
    }
    if (random() % 4 == 0)
        p.size = 8 + random() % (p.size + 64);
    return p;
}

/* Most mutants that get far also break their QP, so it is set up afresh every few packets. */
static void revive(const struct target *t)
{
    move_to(t->end, IBV_QPS_RESET);
    for (struct ibv_wc wc; ibv_poll_cq(t->end->recv_cq, 1, &wc) > 0;)
        continue;
    bring_to(t->end, IBV_QPS_RTS);
    for (int id = 0; id < 4; id++)
        RECEIVE(t->end, id, GUARD + REGION - 64, 64);
}

CASE(mutated, PROCESSES)
{
    static const enum ibv_qp_type types[] = {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};
    struct target bystander = open_target(s, IBV_QPT_RC), targets[COUNT(types)];
    for (size_t i = 0; i < COUNT(types); i++)
        targets[i] = open_target(s, types[i]);
    struct crafter c = s->requester ? open_crafter(s, s->address) : (struct crafter){0};
    srandom(4791);
    for (int round = 0; round < 3000; round++) {
        note("round %d", round);
        const struct target *t = &targets[round % COUNT(types)];
        if (s->responder)
            revive(t);
        meet(s);
        if (s->requester) {
            for (int i = 0; i < 4; i++)
                send_sealed(&c, mutant(t, types[round % COUNT(types)]));
            send_sealed(&c, good_write(&bystander));
            struct packet answer;
            do
                answer = next_packet(&c);
            while (destination_of(&answer) != bystander.card.qpn);
            check_answer(answer, ACK, bystander.card.psn++);
        }
        meet(s);
        if (s->responder)
            CHECK(guards_are_intact(t));
    }
    /* Some got as far as memory. */
    for (size_t i = 0; s->responder && i < COUNT(types); i++)
        CHECK(!is_zero(targets[i].end->exposed + GUARD, REGION));
}

/* Runs under --local --link udp, so that the port is open. */
CASE(from_another_host, PROCESSES)
{
    struct target t = open_target(s, IBV_QPT_UD);
    if (s->responder)
        RECEIVE(t.end, 1, GUARD, REGION);
    meet(s);
    if (s->requester) {
        struct crafter c = open_crafter(s, s->address), forger = open_crafter(s, STRANGER);
        send_sealed(&c, datagram(&t.card, QKEY, 16));
        send_sealed(&forger, datagram(&t.card, QKEY, 16));
    }
    meet(s);
    if (s->responder) {
        CHECK(stays_empty(t.end->recv_cq));
        POST(t.end, request(t.end, IBV_WR_SEND, 2, 8));
        CHECK_EQ(EXPECT(t.end->recv_cq, 1, SUCCESS).byte_len, GRH_SIZE + 8);
    }
}

CASE(congestion_is_reported_both_ways, PROCESSES)
{
    const int congestion_experienced = 3;
    struct target t = open_target(s, IBV_QPT_RC);
    if (s->responder)
        return;
    struct crafter c = open_crafter(s, s->address);
    struct packet cnp = start_packet(CNP, t.card.qpn, 0);
    put(&cnp, 0, 8);
    put(&cnp, 0, 8);
    send_sealed(&c, cnp);
    check_ignored(&c, &t, "a CNP");

    CHECK_EQ(setsockopt(c.socket, IPPROTO_IP, IP_TOS, &congestion_experienced, sizeof(int)), 0);
    send_sealed(&c, good_write(&t));
    struct packet answer = next_packet(&c);
    CHECK_EQ(answer.bytes[0], CNP);
    CHECK_EQ(answer.size, BTH_SIZE + 16 + ICRC_SIZE);
    CHECK_EQ(destination_of(&answer), t.card.qpn);
    check_answer(next_packet(&c), ACK, t.card.psn);
}

CASE(the_lost_end_of_a_burst_gets_a_nak, PROCESSES)
{
    struct target t = open_target(s, IBV_QPT_RC);
    if (s->responder)
        limit_socket_buffers(1);
    pid_t peer = trade_pids(s);
    if (s->responder)
        return;
    struct crafter c = open_crafter(s, s->address);
    stop_process(peer);
    send_sealed(&c, rdma_packet(RC_WRITE_FIRST, &t.card, t.card.address, REGION, KiB));
    for (int i = 1; i < 3; i++) {
        struct packet middle = start_packet(RC_WRITE_MIDDLE, t.card.qpn, t.card.psn + i);
        put_payload(&middle, KiB, i);
        send_sealed(&c, middle);
    }
    CHECK_EQ(kill(peer, SIGCONT), 0);
    while (next_packet(&c).bytes[BTH_SIZE] != NAK_SEQUENCE)
        continue;
}
