/* RNR and ack timers. A busy machine can delay anything, so only the least time is checked. */
#include "end.h"

/* A kernel rounds each wait down to a whole tick. */
#define ROUNDING 0.85

static double ack_timeout_ms(int code) { return 0.004096 * (1 << code); }

/* Posts a request that must fail with `status`, no sooner than `least_ms`, and flush the next. */
static void check_gives_up(struct end *e, enum ibv_wr_opcode opcode, enum ibv_wc_status status,
                           double least_ms)
{
    double start = now_ms();
    POST(e, request(e, opcode, 1, 8));
    POST(e, request(e, IBV_WR_RDMA_WRITE, 2, 8));
    expect_at(__FILE__, __LINE__, e->send_cq, 1, status);
    double elapsed = now_ms() - start;
    if (elapsed < least_ms * ROUNDING)
        FAIL("gave up after %.1f ms, not %.1f", elapsed, least_ms);
    EXPECT(e->send_cq, 2, WR_FLUSH_ERR);
    CHECK_EQ(state_of(e->qp), IBV_QPS_ERR);
}

static void check_rnr(struct side *s, enum ibv_wr_opcode opcode, int retries, int timer,
                      double delay_ms)
{
    /* The requester's own timer is the shortest, and must not matter. */
    struct end *e =
        connect_ends(s, OPTIONS(.rnr_retry = retries, .min_rnr_timer = s->responder ? timer : 1));
    if (s->requester)
        check_gives_up(e, opcode, IBV_WC_RNR_RETRY_EXC_ERR, retries * delay_ms);
    meet(s);
    if (!s->requester)
        CHECK_EQ(state_of(e->qp), IBV_QPS_RTS);
}

CASE(send_without_a_receive, EVERYWHERE) { check_rnr(s, IBV_WR_SEND, 3, 24, 40.96); }
CASE(immediate_without_a_receive, EVERYWHERE)
{
    check_rnr(s, IBV_WR_RDMA_WRITE_WITH_IMM, 2, 24, 40.96);
}
CASE(no_rnr_retries, EVERYWHERE) { check_rnr(s, IBV_WR_SEND, 0, 1, 0.01); }
CASE(rnr_timer_zero_is_the_longest, PROCESSES) { check_rnr(s, IBV_WR_SEND, 1, 0, 655.36); }

/* The local link gives such a receiver time to catch up, but not for ever. */
CASE(a_receiver_that_stays_behind_gives_rnr, PAIRS)
{
    const int receives = 20;
    struct end *e = connect_ends(s, OPTIONS(.depth = 32, .rnr_retry = 0));
    for (int id = 0; s->responder && id < receives; id++)
        RECEIVE(e, id, 0, 8);
    meet(s);
    for (int id = 0; s->requester && id < receives; id++) {
        POST(e, request(e, IBV_WR_SEND, id, 8));
        EXPECT(e->send_cq, id, SUCCESS);
    }
    if (s->requester) {
        POST(e, request(e, IBV_WR_SEND, receives, 8));
        EXPECT(e->send_cq, receives, RNR_RETRY_EXC_ERR);
    }
}

CASE(seven_rnr_retries_mean_for_ever, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS(.min_rnr_timer = 10, .size = MiB));
    for (size_t size = 16; size <= MiB; size *= 256) {
        if (s->requester) {
            fill(e->local, size, size);
            POST(e, request(e, IBV_WR_SEND, 1, size));
            POST(e, request(e, IBV_WR_SEND, 2, 1));
            CHECK(stays_empty(e->send_cq));
        }
        meet(s);
        if (s->responder) {
            RECEIVE(e, 1, 0, size);
            CHECK_EQ(EXPECT(e->recv_cq, 1, SUCCESS).byte_len, size);
            CHECK_FILLED(e->exposed, size, size);
            RECEIVE(e, 2, 0, size);
            CHECK_EQ(EXPECT(e->recv_cq, 2, SUCCESS).byte_len, 1);
        }
        if (s->requester) {
            EXPECT(e->send_cq, 1, SUCCESS);
            EXPECT(e->send_cq, 2, SUCCESS);
        }
    }
}

CASE(an_ack_refills_the_rnr_retries, ALONE)
{
    /* Each SEND spends one of its two retries. */
    struct end *e = connect_ends(s, OPTIONS(.rnr_retry = 2, .min_rnr_timer = 28));
    for (int id = 0; id < 4; id++) {
        POST(e, request(e, IBV_WR_SEND, id, 8));
        CHECK(stays_empty(e->send_cq));
        RECEIVE(e, id, 0, 8);
        EXPECT(e->send_cq, id, SUCCESS);
    }
}

enum absence { DESTROYED, IN_ERR, IN_RESET, IN_INIT };

/* Connects, then leaves the responder's QP unable to answer. */
static struct end *connect_to_absent(struct side *s, struct options options, enum absence absence)
{
    struct end *e = connect_ends(s, options);
    if (s->responder && absence == DESTROYED) {
        CHECK_EQ(ibv_destroy_qp(e->qp), 0);
        e->qp = NULL;
    } else if (s->responder) {
        move_to(e, absence == IN_ERR ? IBV_QPS_ERR : IBV_QPS_RESET);
        if (absence == IN_INIT) {
            move_to(e, IBV_QPS_INIT);
            RECEIVE(e, 1, 0, 8);
        }
    }
    meet(s);
    return e;
}

static void check_no_answer(struct side *s, enum absence absence, enum ibv_wr_opcode opcode,
                            int retries)
{
    struct end *e = connect_to_absent(s, OPTIONS(.timeout = 13, .retry_cnt = retries), absence);
    if (s->requester) {
        fill(e->local, 8, 1);
        check_gives_up(e, opcode, IBV_WC_RETRY_EXC_ERR, (retries + 1) * ack_timeout_ms(13));
    }
    meet(s);
    if (s->responder)
        CHECK(stays_empty(e->recv_cq) && is_zero(e->exposed, 8));
}

CASE(peer_is_destroyed, PAIRS) { check_no_answer(s, DESTROYED, IBV_WR_RDMA_WRITE, 2); }
CASE(peer_is_in_err, PAIRS) { check_no_answer(s, IN_ERR, IBV_WR_RDMA_WRITE, 1); }
CASE(peer_is_in_reset, PAIRS) { check_no_answer(s, IN_RESET, IBV_WR_RDMA_READ, 0); }
CASE(peer_is_not_yet_in_rtr, PAIRS) { check_no_answer(s, IN_INIT, IBV_WR_SEND, 2); }

CASE(seven_retries_are_seven, PROCESSES, .rxe_differs = "retries for ever")
{
    check_no_answer(s, DESTROYED, IBV_WR_SEND, 7);
}

CASE(peer_never_existed, ALONE)
{
    struct end *e = open_end(s, OPTIONS(.timeout = 13, .retry_cnt = 1));
    e->peer.qpn = 0xfedcba;
    bring_to(e, IBV_QPS_RTS);
    check_gives_up(e, IBV_WR_SEND, IBV_WC_RETRY_EXC_ERR, 2 * ack_timeout_ms(13));
}

CASE(timeout_zero_waits_for_ever, PAIRS)
{
    struct end *e = connect_to_absent(s, OPTIONS(.timeout = 0, .retry_cnt = 0), IN_ERR);
    if (s->requester) {
        POST(e, request(e, IBV_WR_SEND, 1, 8));
        sleep_ms(5 * QUIET_MS);
        CHECK(stays_empty(e->send_cq));
        move_to(e, IBV_QPS_ERR);
        EXPECT(e->send_cq, 1, WR_FLUSH_ERR);
    }
}

CASE(retry_finds_a_peer_that_became_ready, PAIRS)
{
    struct end *e = connect_to_absent(s, OPTIONS(.timeout = 16), IN_INIT);
    if (s->requester) {
        fill(e->local, 8, 1);
        POST(e, request(e, IBV_WR_SEND, 1, 8));
        CHECK(stays_empty(e->send_cq));
    }
    meet(s);
    if (s->responder) {
        move_to(e, IBV_QPS_RTR);
        EXPECT(e->recv_cq, 1, SUCCESS);
        CHECK_FILLED(e->exposed, 8, 1);
    } else {
        EXPECT(e->send_cq, 1, SUCCESS);
    }
}

CASE(wrong_starting_psn_is_never_accepted, PAIRS)
{
    struct end *e = open_end(s, OPTIONS(.timeout = 13, .retry_cnt = 1));
    introduce(e);
    e->mine.psn = (e->mine.psn + 1000) & 0xffffff;
    bring_to(e, IBV_QPS_RTS);
    meet(s);
    fill(e->local, 8, 1);
    if (s->requester)
        check_gives_up(e, IBV_WR_RDMA_WRITE, IBV_WC_RETRY_EXC_ERR, 0);
    meet(s);
    CHECK(is_zero(e->exposed, 8));
}
