/* UD, and what UC does with a message that it cannot deliver. */
#include "end.h"

#include <arpa/inet.h>
#include <netinet/ip.h>

static size_t mtu_of(const struct end *e) { return 128 << e->port.active_mtu; }

/* Sends one datagram and returns its receive's completion, on the responder. */
static struct ibv_wc deliver(struct end *e, struct request r, size_t size)
{
    struct ibv_wc wc = {0};
    if (e->side->responder)
        RECEIVE(e, 1, 0, GRH_SIZE + size);
    meet(e->side);
    if (e->side->requester) {
        fill(e->local, size, size);
        POST(e, r);
        CHECK_EQ(EXPECT(e->send_cq, r.wr.wr_id, SUCCESS).opcode, IBV_WC_SEND);
    }
    if (e->side->responder) {
        wc = EXPECT(e->recv_cq, 1, SUCCESS);
        CHECK_EQ(wc.opcode, IBV_WC_RECV);
        CHECK_EQ(wc.byte_len, GRH_SIZE + size);
        CHECK_EQ(wc.src_qp, e->peer.qpn);
        CHECK(wc.wc_flags & IBV_WC_GRH);
        CHECK_FILLED(e->exposed + GRH_SIZE, size, size);
    }
    return wc;
}

CASE(ud_carries_up_to_the_mtu, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UD));
    const size_t sizes[] = {0, 1, 61, 256, mtu_of(e) - 1, mtu_of(e)};
    for (size_t i = 0; i < 2 * COUNT(sizes); i++) {
        bool immediate = i % 2;
        struct request r =
            request(e, immediate ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND, i, sizes[i / 2]);
        r.wr.imm_data = htonl(i);
        struct ibv_wc wc = deliver(e, r, sizes[i / 2]);
        if (s->responder) {
            CHECK_EQ(!!(wc.wc_flags & IBV_WC_WITH_IMM), immediate);
            CHECK(!immediate || ntohl(wc.imm_data) == i);
        }
    }
}

static uint16_t ones_complement_sum(const uint8_t *bytes, size_t size)
{
    uint32_t sum = 0;
    for (size_t i = 0; i < size; i += 2)
        sum += bytes[i] << 8 | bytes[i + 1];
    return sum % 0xffff;
}

CASE(ud_receive_starts_with_the_ip_header, EVERYWHERE)
{
    /* Around the payload: UDP, base transport and datagram headers, and the ICRC. */
    const size_t size = 64, udp_length = 8 + 12 + 8 + size + 4;
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UD));
    deliver(e, request(e, IBV_WR_SEND, 1, size), size);
    if (s->responder && IN6_IS_ADDR_V4MAPPED((struct in6_addr *)&e->mine.gid)) {
        const struct iphdr *ip = (void *)(e->exposed + GRH_SIZE - sizeof *ip);
        CHECK(ip->version == 4 && ip->ihl == 5 && ip->protocol == IPPROTO_UDP);
        CHECK(!memcmp(&ip->saddr, e->peer.gid.raw + 12, 4) &&
              !memcmp(&ip->daddr, e->mine.gid.raw + 12, 4));
        CHECK_EQ(ntohs(ip->tot_len), sizeof *ip + udp_length);
        if (!rxe_differs("leaves the checksum out of a packet to itself"))
            CHECK_EQ(ones_complement_sum((const uint8_t *)ip, sizeof *ip), 0);
    } else if (s->responder) {
        const struct ibv_grh *grh = (void *)e->exposed;
        CHECK(ntohl(grh->version_tclass_flow) >> 28 == 6 && grh->next_hdr == IPPROTO_UDP);
        CHECK(!memcmp(&grh->sgid, &e->peer.gid, 16) && !memcmp(&grh->dgid, &e->mine.gid, 16));
        CHECK_EQ(ntohs(grh->paylen), udp_length);
    }
}

CASE(ud_reply_is_addressed_from_the_completion, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UD));
    struct ibv_wc wc = deliver(e, request(e, IBV_WR_SEND, 1, 8), 8);
    if (s->requester)
        RECEIVE(e, 2, 4096, GRH_SIZE + 8);
    meet(s);
    if (s->responder) {
        struct ibv_ah_attr path;
        CHECK_EQ(ibv_init_ah_from_wc(e->context, 1, &wc, (void *)e->exposed, &path), 0);
        CHECK(path.is_global && path.grh.sgid_index == s->gid_index);
        CHECK(!memcmp(&path.grh.dgid, &e->peer.gid, 16));
        struct request r = request(e, IBV_WR_SEND, 3, 8);
        CHECK(r.wr.wr.ud.ah = ibv_create_ah_from_wc(e->pd, &wc, (void *)e->exposed, 1));
        POST(e, r);
        EXPECT(e->send_cq, 3, SUCCESS);
        CHECK_EQ(ibv_destroy_ah(r.wr.wr.ud.ah), 0);
    }
    if (s->requester)
        EXPECT(e->recv_cq, 2, SUCCESS);
}

CASE(ud_header_can_have_its_own_buffer, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UD));
    struct ibv_sge sges[] = {exposed_sge(e, 4096, GRH_SIZE), exposed_sge(e, 0, 100)};
    if (s->responder)
        CHECK_EQ(try_receive(e, 1, sges, 2), 0);
    meet(s);
    fill(e->local, 100, 1);
    if (s->requester)
        POST(e, request(e, IBV_WR_SEND, 1, 100));
    if (s->responder) {
        EXPECT(e->recv_cq, 1, SUCCESS);
        CHECK_FILLED(e->exposed, 100, 1);
    }
}

CASE(ud_qkey_with_the_top_bit_means_the_qps_own, EVERYWHERE, .rxe_differs = "sends it as it is")
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UD));
    struct request r = request(e, IBV_WR_SEND, 1, 8);
    r.wr.wr.ud.remote_qkey = 0x80000000;
    deliver(e, r, 8);
}

/* The request succeeds, yet the responder sees nothing, and both QPs stay in RTS. */
static void check_dropped(struct end *e, struct request r)
{
    meet(e->side);
    if (e->side->requester) {
        fill(e->local, r.sge[0].length, 1);
        POST(e, r);
        EXPECT(e->send_cq, r.wr.wr_id, SUCCESS);
    }
    meet(e->side);
    CHECK(stays_empty(e->recv_cq));
    CHECK_EQ(state_of(e->qp), IBV_QPS_RTS);
}

/* The receive with id 7 is still there, and takes the next message. */
static void check_receive_survived(struct end *e)
{
    meet(e->side);
    if (e->side->requester)
        POST(e, request(e, IBV_WR_SEND, 2, 5));
    if (e->side->responder)
        CHECK_EQ(EXPECT(e->recv_cq, 7, SUCCESS).byte_len, GRH_SIZE + 5);
}

CASE(ud_with_a_wrong_qkey_is_dropped, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UD));
    RECEIVE(e, 7, 0, GRH_SIZE + 8);
    struct request r = request(e, IBV_WR_SEND, 1, 8);
    r.wr.wr.ud.remote_qkey++;
    check_dropped(e, r);
    check_receive_survived(e);
}

CASE(ud_that_does_not_fit_is_dropped, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UD));
    RECEIVE(e, 7, 0, GRH_SIZE + 7);
    check_dropped(e, request(e, IBV_WR_SEND, 1, 8));
    check_receive_survived(e);
}

CASE(ud_to_a_missing_qp_is_dropped, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UD));
    struct request r = request(e, IBV_WR_SEND, 1, 8);
    r.wr.wr.ud.remote_qpn = 0xfedcba;
    check_dropped(e, r);
    check_traffic(e);
}

CASE(message_without_a_receive_is_dropped, EVERYWHERE)
{
    for (enum ibv_qp_type type = IBV_QPT_UC; type <= IBV_QPT_UD; type++) {
        struct end *e = connect_ends(s, OPTIONS(.type = type));
        check_dropped(e, request(e, IBV_WR_SEND, 1, type == IBV_QPT_UC ? 5000 : 8));
        check_traffic(e);
    }
}

CASE(uc_write_with_a_bad_rkey_is_dropped, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UC));
    e->peer.rkey ^= 0x5a5a00;
    check_dropped(e, request(e, IBV_WR_RDMA_WRITE, 1, 5000));
    CHECK(is_zero(e->exposed, 5000));
    check_traffic(e);
}

/* Both sides make the mistake. Their sends then flush, but one can recover and reach the other. */
static void check_enters_sqe(struct end *e, struct request r, enum ibv_wc_status status)
{
    struct ibv_qp_attr recover = {.qp_state = IBV_QPS_RTS};
    POST(e, r);
    POST(e, unsignaled(request(e, IBV_WR_SEND, 2, 8)));
    expect_at(__FILE__, __LINE__, e->send_cq, r.wr.wr_id, status);
    EXPECT(e->send_cq, 2, WR_FLUSH_ERR);
    CHECK_EQ(state_of(e->qp), IBV_QPS_SQE);
    if (e->side->requester)
        CHECK_EQ(ibv_modify_qp(e->qp, &recover, IBV_QP_STATE), 0);
    check_traffic(e);
}

CASE(ud_send_above_the_mtu, EVERYWHERE, .rxe_differs = "reports success and sends nothing")
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UD));
    check_enters_sqe(e, request(e, IBV_WR_SEND, 1, mtu_of(e) + 1), IBV_WC_LOC_LEN_ERR);
}

CASE(ud_with_another_opcode, EVERYWHERE, .rxe_differs = "never enters SQE")
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UD));
    check_enters_sqe(e, request(e, IBV_WR_RDMA_WRITE, 1, 8), IBV_WC_LOC_QP_OP_ERR);
}

CASE(uc_cannot_read, EVERYWHERE, .rxe_differs = "never enters SQE")
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UC));
    check_enters_sqe(e, request(e, IBV_WR_RDMA_READ, 1, 8), IBV_WC_LOC_QP_OP_ERR);
}
