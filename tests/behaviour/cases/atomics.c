/* Fetch-and-add and compare-and-swap. */
#include "end.h"

/* Returns what the word held before. */
static uint64_t apply(struct end *e, enum ibv_wr_opcode opcode, uint64_t compare_add, uint64_t swap)
{
    struct request r = request(e, opcode, 1, 8);
    r.wr.wr.atomic.compare_add = compare_add;
    r.wr.wr.atomic.swap = swap;
    POST(e, r);
    struct ibv_wc wc = EXPECT(e->send_cq, 1, SUCCESS);
    CHECK_EQ(wc.opcode, opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD);
    CHECK_EQ(wc.byte_len, 8);
    return *(uint64_t *)e->local;
}

CASE(return_the_old_value, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS());
    uint64_t *words = (uint64_t *)e->exposed;
    words[0] = 0x01020304ffffffff;
    meet(s);
    if (s->requester) {
        CHECK_EQ(apply(e, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 0), 0x01020304ffffffff);
        CHECK_EQ(apply(e, IBV_WR_ATOMIC_CMP_AND_SWP, 5, 6), 0x0102030500000000);
        CHECK_EQ(apply(e, IBV_WR_ATOMIC_CMP_AND_SWP, 0x0102030500000000, -2), 0x0102030500000000);
        CHECK_EQ(apply(e, IBV_WR_ATOMIC_FETCH_AND_ADD, 9, 0), -2);
    }
    meet(s);
    if (s->responder)
        CHECK(words[0] == 7 && words[1] == 0);
}

CASE(two_qps_lose_no_addition, PAIRS)
{
    const uint64_t additions = 2000;
    struct end *e = connect_ends(s, OPTIONS());
    /* The responder adds to its own word, through a QP connected to itself. */
    struct end adder = *e;
    if (s->responder) {
        adder.qp = create_qp(e);
        adder.peer = adder.mine;
        adder.peer.qpn = adder.qp->qp_num;
        bring_to(&adder, IBV_QPS_RTS);
    }
    meet(s);
    for (uint64_t n = 0; n < additions; n++)
        apply(&adder, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 0);
    meet(s);
    if (s->responder) {
        CHECK_EQ(*(uint64_t *)e->exposed, 2 * additions);
        CHECK_EQ(ibv_destroy_qp(adder.qp), 0);
    }
}

CASE(more_than_max_rd_atomic_wait_their_turn, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS(.depth = 64));
    for (int id = 0; s->requester && id < 64; id++) {
        struct request r =
            request(e, id % 2 ? IBV_WR_RDMA_READ : IBV_WR_ATOMIC_FETCH_AND_ADD, id, 8);
        r.sge[0].addr += 8 * id;
        if (id % 2)
            aim(&r, e->peer.address + 8, e->peer.rkey);
        else
            r.wr.wr.atomic.compare_add = 2;
        POST(e, r);
    }
    for (int id = 0; s->requester && id < 64; id++) {
        EXPECT(e->send_cq, id, SUCCESS);
        CHECK_EQ(((uint64_t *)e->local)[id], id % 2 ? 0 : id);
    }
}
