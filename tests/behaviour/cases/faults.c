/* Bad RC requests: what each side is told, and the state that each QP is left in. */
#include "end.h"

#define LARGE (256 * KiB)
#define BAD_KEY_BITS 0x5a5a00
#define NO_EVENT (-1)

#define RXE_FLUSHES "enters ERR first, so even the culprit is flushed"

struct outcome {
    enum ibv_wc_status requester;
    bool responder_fails;
    int event;                  /* at a responder that fails */
    enum ibv_wc_status receive; /* of its oldest receive */
};

static const struct outcome local_protection = {IBV_WC_LOC_PROT_ERR};
static const struct outcome remote_access = {IBV_WC_REM_ACCESS_ERR, true, IBV_EVENT_QP_ACCESS_ERR,
                                             IBV_WC_WR_FLUSH_ERR};
static const struct outcome invalid_request = {IBV_WC_REM_INV_REQ_ERR, true, IBV_EVENT_QP_REQ_ERR,
                                               IBV_WC_WR_FLUSH_ERR};

struct trial {
    struct end *e;
    struct request r;       /* valid, until a spoiler changes it */
    struct ibv_sge landing; /* the responder's oldest receive; likewise */
};

static void deregister(void *mr) { CHECK_EQ(ibv_dereg_mr(mr), 0); }
static void deallocate(void *pd) { CHECK_EQ(ibv_dealloc_pd(pd), 0); }

static struct ibv_mr *register_again(struct end *e, struct ibv_pd *pd, void *buffer, int access)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, buffer, e->options.size, access);
    CHECK(mr);
    defer(e->side, deregister, mr);
    return mr;
}

static struct ibv_pd *other_pd(struct end *e)
{
    struct ibv_pd *pd = ibv_alloc_pd(e->context);
    CHECK(pd);
    defer(e->side, deallocate, pd);
    return pd;
}

static int right_for(enum ibv_wr_opcode opcode)
{
    switch (opcode) {
    case IBV_WR_RDMA_READ: return IBV_ACCESS_REMOTE_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD: return IBV_ACCESS_REMOTE_ATOMIC;
    default: return IBV_ACCESS_REMOTE_WRITE;
    }
}

static void check_outcome(struct trial *t, struct outcome expected)
{
    struct end *e = t->e;
    struct side *s = e->side;
    if (s->responder) {
        CHECK_EQ(try_receive(e, 1, &t->landing, 1), 0);
        RECEIVE(e, 2, 0, 8);
    }
    meet(s);
    if (s->requester) {
        /* An error completes even if the request is unsignaled. */
        POST(e, unsignaled(t->r));
        POST(e, unsignaled(request(e, IBV_WR_RDMA_WRITE, 2, 0)));
        expect_at(__FILE__, __LINE__, e->send_cq, 1, expected.requester);
        EXPECT(e->send_cq, 2, WR_FLUSH_ERR);
        CHECK_EQ(state_of(e->qp), IBV_QPS_ERR);
    }
    meet(s);
    if (s->responder && expected.responder_fails) {
        expect_at(__FILE__, __LINE__, e->recv_cq, 1, expected.receive);
        EXPECT(e->recv_cq, 2, WR_FLUSH_ERR);
        CHECK_EQ(state_of(e->qp), IBV_QPS_ERR);
        if (expected.event != NO_EVENT && !rxe_differs("raises no event for a QP's errors")) {
            struct ibv_async_event event =
                take_event_at(__FILE__, __LINE__, e->context, expected.event, e->qp);
            ibv_ack_async_event(&event);
        }
    } else if (s->responder) {
        CHECK(stays_empty(e->recv_cq) && !readable_within(e->context->async_fd, 0));
        CHECK_EQ(state_of(e->qp), IBV_QPS_RTS);
    }
}

/* Spoils a small and a large request, each as a QP's first and after others have succeeded. */
static void check_fault(struct side *s, enum ibv_wr_opcode opcode, void (*spoil)(struct trial *),
                        struct outcome expected)
{
    bool atomic = right_for(opcode) == IBV_ACCESS_REMOTE_ATOMIC;
    for (int variant = 0; variant < (atomic ? 2 : 4); variant++) {
        size_t size = variant < 2 ? 8 : LARGE;
        bool warm = variant % 2;
        note("opcode %d, %zu bytes, %s", opcode, size,
             warm ? "after others" : "as the first request");
        struct end *e = connect_ends(s, OPTIONS(.size = LARGE));
        if (warm)
            warm_up(e, opcode, size);
        fill(e->local, size, 1);
        struct trial t = {e, request(e, opcode, 1, size), exposed_sge(e, 0, size)};
        if (atomic)
            t.r.wr.wr.atomic.compare_add = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
        spoil(&t);
        /* A long WRITE is refused at its first packet, and only its last has the immediate. */
        if (opcode == IBV_WR_RDMA_WRITE_WITH_IMM && size == LARGE)
            expected.receive = IBV_WC_WR_FLUSH_ERR;
        check_outcome(&t, expected);
        /* Whatever the responder refuses outright leaves its memory alone. */
        if (s->responder && expected.responder_fails && expected.event != NO_EVENT)
            CHECK(is_zero(e->exposed, LARGE));
    }
}

static void bad_lkey(struct trial *t) { t->r.sge[0].lkey ^= BAD_KEY_BITS; }
static void local_range(struct trial *t) { t->r.sge[0].addr += LARGE - t->r.sge[0].length + 1; }

static void lkey_of_other_pd(struct trial *t)
{
    t->r.sge[0].lkey = register_again(t->e, other_pd(t->e), t->e->local, FULL_ACCESS)->lkey;
}

static void read_only_lkey(struct trial *t)
{
    t->r.sge[0].lkey = register_again(t->e, t->e->pd, t->e->local, 0)->lkey;
}

static void bad_rkey(struct trial *t)
{
    aim(&t->r, t->e->peer.address, t->e->peer.rkey ^ BAD_KEY_BITS);
}
static void before_region(struct trial *t) { aim(&t->r, t->e->peer.address - 8, t->e->peer.rkey); }
static void wrapping_range(struct trial *t) { aim(&t->r, -8, t->e->peer.rkey); }
static void misaligned(struct trial *t) { aim(&t->r, t->e->peer.address + 4, t->e->peer.rkey); }

static void past_region(struct trial *t)
{
    aim(&t->r, t->e->peer.address + LARGE - t->r.sge[0].length + 8, t->e->peer.rkey);
}

static void both_keys_bad(struct trial *t)
{
    bad_lkey(t);
    bad_rkey(t);
}

static void use_rkey(struct trial *t, uint32_t rkey)
{
    trade(t->e->side, &rkey, &rkey, sizeof rkey);
    aim(&t->r, t->e->peer.address, rkey);
}

static void region_lacks_right(struct trial *t)
{
    int access = FULL_ACCESS & ~right_for(t->r.wr.opcode);
    use_rkey(t, register_again(t->e, t->e->pd, t->e->exposed, access)->rkey);
}

static void rkey_of_other_pd(struct trial *t)
{
    use_rkey(t, register_again(t->e, other_pd(t->e), t->e->exposed, FULL_ACCESS)->rkey);
}

static void stale_rkey(struct trial *t)
{
    struct end *e = t->e;
    CHECK_EQ(ibv_dereg_mr(e->exposed_mr), 0);
    /* The new region may take the old one's place in a table, but not its key. */
    CHECK(e->exposed_mr = ibv_reg_mr(e->pd, e->exposed, LARGE, FULL_ACCESS));
    t->landing = exposed_sge(e, 0, 8);
}

static void qp_lacks_right(struct trial *t)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTS,
                               .qp_access_flags = REMOTE_ACCESS & ~right_for(t->r.wr.opcode)};
    CHECK_EQ(ibv_modify_qp(t->e->qp, &attr, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS), 0);
}

static void no_responder_resources(struct trial *t)
{
    t->e->options.max_dest_rd_atomic = 0;
    move_to(t->e, IBV_QPS_RESET);
    bring_to(t->e, IBV_QPS_RTS);
}

static void short_receive(struct trial *t) { t->landing.length--; }
static void receive_with_bad_lkey(struct trial *t) { t->landing.lkey ^= BAD_KEY_BITS; }

static void read_only_receive(struct trial *t)
{
    t->landing.lkey = register_again(t->e, t->e->pd, t->e->exposed, 0)->lkey;
}

static void check_bad_source(struct side *s, enum ibv_wr_opcode opcode)
{
    check_fault(s, opcode, bad_lkey, local_protection);
    check_fault(s, opcode, local_range, local_protection);
    check_fault(s, opcode, lkey_of_other_pd, local_protection);
}

CASE(send_from_a_bad_buffer, PAIRS, .rxe_differs = RXE_FLUSHES)
{
    check_bad_source(s, IBV_WR_SEND);
}
CASE(write_from_a_bad_buffer, PAIRS, .rxe_differs = RXE_FLUSHES)
{
    check_bad_source(s, IBV_WR_RDMA_WRITE);
}

static void check_bad_destination(struct side *s, enum ibv_wr_opcode opcode)
{
    check_bad_source(s, opcode);
    check_fault(s, opcode, read_only_lkey, local_protection);
    check_fault(s, opcode, both_keys_bad, remote_access);
}

CASE(read_into_a_bad_buffer, PAIRS) { check_bad_destination(s, IBV_WR_RDMA_READ); }
CASE(atomic_into_a_bad_buffer, PAIRS) { check_bad_destination(s, IBV_WR_ATOMIC_FETCH_AND_ADD); }

static void check_bad_target(struct side *s, enum ibv_wr_opcode opcode, struct outcome expected)
{
    void (*const spoilers[])(struct trial *) = {
        bad_rkey,           before_region,    past_region, wrapping_range,
        region_lacks_right, rkey_of_other_pd, stale_rkey};
    for (size_t i = 0; i < COUNT(spoilers); i++)
        check_fault(s, opcode, spoilers[i], expected);
}

CASE(write_to_a_bad_target, PAIRS) { check_bad_target(s, IBV_WR_RDMA_WRITE, remote_access); }
CASE(read_from_a_bad_target, PAIRS) { check_bad_target(s, IBV_WR_RDMA_READ, remote_access); }
CASE(add_to_a_bad_target, PAIRS)
{
    check_bad_target(s, IBV_WR_ATOMIC_FETCH_AND_ADD, remote_access);
}
CASE(swap_at_a_bad_target, PAIRS) { check_bad_target(s, IBV_WR_ATOMIC_CMP_AND_SWP, remote_access); }

CASE(write_with_immediate_to_a_bad_target, PAIRS, .rxe_differs = "gives the receive REM_ACCESS_ERR")
{
    struct outcome expected = remote_access;
    expected.receive = IBV_WC_LOC_ACCESS_ERR;
    check_bad_target(s, IBV_WR_RDMA_WRITE_WITH_IMM, expected);
}

CASE(qp_access_flags_forbid_it, PAIRS)
{
    check_fault(s, IBV_WR_RDMA_WRITE, qp_lacks_right, invalid_request);
    check_fault(s, IBV_WR_RDMA_READ, qp_lacks_right, invalid_request);
    check_fault(s, IBV_WR_ATOMIC_FETCH_AND_ADD, qp_lacks_right, invalid_request);
}

CASE(responder_has_no_read_resources, PAIRS)
{
    check_fault(s, IBV_WR_RDMA_READ, no_responder_resources, invalid_request);
    check_fault(s, IBV_WR_ATOMIC_CMP_AND_SWP, no_responder_resources, invalid_request);
}

CASE(misaligned_atomic, PAIRS, .rxe_differs = "refuses the post")
{
    check_fault(s, IBV_WR_ATOMIC_FETCH_AND_ADD, misaligned, invalid_request);
    check_fault(s, IBV_WR_ATOMIC_CMP_AND_SWP, misaligned, invalid_request);
}

CASE(send_is_longer_than_the_receive, PAIRS, .rxe_differs = "reports REM_OP_ERR and LOC_QP_OP_ERR")
{
    check_fault(s, IBV_WR_SEND, short_receive,
                (struct outcome){IBV_WC_REM_INV_REQ_ERR, true, NO_EVENT, IBV_WC_LOC_LEN_ERR});
}

CASE(receive_has_a_bad_buffer, PAIRS, .rxe_differs = "gives the receive LOC_QP_OP_ERR")
{
    struct outcome expected = {IBV_WC_REM_OP_ERR, true, NO_EVENT, IBV_WC_LOC_PROT_ERR};
    check_fault(s, IBV_WR_SEND, receive_with_bad_lkey, expected);
    check_fault(s, IBV_WR_SEND, read_only_receive, expected);
}

CASE(requests_before_the_bad_one_succeed, PAIRS)
{
    struct end *e = connect_ends(s, OPTIONS());
    if (!s->requester)
        return;
    for (int id = 0; id < 7; id++) {
        struct trial t = {e, request(e, id % 2 ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, id, 3000)};
        if (id == 3)
            bad_rkey(&t);
        POST(e, t.r);
    }
    for (int id = 0; id < 3; id++)
        EXPECT(e->send_cq, id, SUCCESS);
    EXPECT(e->send_cq, 3, REM_ACCESS_ERR);
    for (int id = 4; id < 7; id++)
        EXPECT(e->send_cq, id, WR_FLUSH_ERR);
}

CASE(message_above_the_maximum_size, PAIRS, .rxe_differs = "allows 2 GiB")
{
    struct end *e = connect_ends(s, OPTIONS(.size = 300 * MiB));
    CHECK_EQ(e->port.max_msg_sz, 1024 * MiB);
    struct trial t = {e, request(e, IBV_WR_RDMA_WRITE, 1, 300 * MiB), exposed_sge(e, 0, 8)};
    t.r.wr.num_sge = MAX_SGE;
    for (int i = 1; i < MAX_SGE; i++)
        t.r.sge[i] = t.r.sge[0];
    check_outcome(&t, (struct outcome){IBV_WC_LOC_LEN_ERR});
}
