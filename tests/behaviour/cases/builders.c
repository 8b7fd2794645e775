/* The ibv_wr_* calls of an extended QP. */
#include "end.h"

#define SENDS (IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM)
#define CLASSIC                                                               \
    (SENDS | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | \
     IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |           \
     IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD)

/* Release 44's header lacks flushes. */
enum { WITH_FLUSH = 1 << 11, WC_FLUSH = 8 };
enum { GLOBAL = 1, PERSISTENT = 2, ACCESS_FLUSH_GLOBAL = 1 << 8, ACCESS_FLUSH_PERSISTENT = 1 << 9 };
typedef void (*flush_builder)(struct ibv_qp_ex *, uint32_t, uint64_t, size_t, uint8_t, uint8_t);

static struct ibv_qp_ex *start(struct end *e)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
    CHECK(qp);
    ibv_wr_start(qp);
    return qp;
}

static struct ibv_qp_ex *as(struct ibv_qp_ex *qp, uint64_t id)
{
    qp->wr_id = id;
    qp->wr_flags = IBV_SEND_SIGNALED;
    return qp;
}

static void use_local(struct end *e, size_t offset, size_t length)
{
    ibv_wr_set_sge(ibv_qp_to_qp_ex(e->qp), e->local_mr->lkey, (uintptr_t)e->local + offset, length);
}

CASE(every_classic_operation_in_one_batch, EVERYWHERE,
     .rxe_differs = "gives a receive 2000 of the 3000 bytes")
{
    struct end *e = connect_ends(s, OPTIONS(.send_ops = CLASSIC));
    for (int id = 0; s->responder && id < 3; id++)
        RECEIVE(e, id, 4096 * id, 4096);
    if (s->requester) {
        uint64_t word = e->peer.address + 32 * KiB, far = e->peer.address + 16 * KiB;
        uint32_t rkey = e->peer.rkey, lkey = e->local_mr->lkey;
        struct ibv_sge halves[] = {{(uintptr_t)e->local, 1000, lkey},
                                   {(uintptr_t)e->local + 1000, 2000, lkey}};
        fill(e->local, 3000, 1);
        struct ibv_qp_ex *qp = start(e);
        ibv_wr_send(as(qp, 0));
        ibv_wr_set_sge_list(qp, 2, halves);
        ibv_wr_send_imm(as(qp, 1), 77);
        use_local(e, 0, 10);
        ibv_wr_rdma_write_imm(as(qp, 2), rkey, far, 78);
        use_local(e, 0, 100);
        ibv_wr_rdma_write(as(qp, 3), rkey, far + 100);
        use_local(e, 100, 2900);
        ibv_wr_rdma_read(as(qp, 4), rkey, far);
        use_local(e, 8192, 3000);
        ibv_wr_atomic_fetch_add(as(qp, 5), rkey, word, 5);
        use_local(e, 4096, 8);
        ibv_wr_atomic_cmp_swp(as(qp, 6), rkey, word, 5, 9);
        use_local(e, 4096, 8);
        CHECK_EQ(ibv_wr_complete(qp), 0);
        for (int id = 0; id < 7; id++)
            EXPECT(e->send_cq, id, SUCCESS);
        CHECK_FILLED(e->local + 8192, 3000, 1);
        CHECK_EQ(*(uint64_t *)(e->local + 4096), 5);
    }
    meet(s);
    if (s->responder) {
        CHECK_EQ(EXPECT(e->recv_cq, 0, SUCCESS).byte_len, 3000);
        CHECK_FILLED(e->exposed, 3000, 1);
        CHECK_EQ(EXPECT(e->recv_cq, 1, SUCCESS).imm_data, 77);
        CHECK_EQ(EXPECT(e->recv_cq, 2, SUCCESS).imm_data, 78);
        CHECK_EQ(*(uint64_t *)(e->exposed + 32 * KiB), 9);
    }
}

CASE(inline_data_is_copied_when_it_is_set, EVERYWHERE, .rxe_differs = "mishandles inline lists")
{
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= IBV_QPT_UD; type++) {
        struct end *e = connect_ends(s, OPTIONS(.type = type, .send_ops = SENDS));
        for (unsigned round = 1; round <= 3; round++) {
            if (s->responder)
                RECEIVE(e, round, 0, 200);
            meet(s);
            if (s->requester) {
                uint8_t bytes[100];
                fill(bytes, sizeof bytes, round);
                struct ibv_qp_ex *qp = start(e);
                ibv_wr_send(as(qp, round));
                if (type == IBV_QPT_UD)
                    ibv_wr_set_ud_addr(qp, e->ah, e->peer.qpn, QKEY);
                ibv_wr_set_inline_data_list(qp, 2,
                                            (struct ibv_data_buf[]){{bytes, 30}, {bytes + 30, 70}});
                memset(bytes, 0, sizeof bytes);
                CHECK_EQ(ibv_wr_complete(qp), 0);
                EXPECT(e->send_cq, round, SUCCESS);
            }
            if (s->responder) {
                EXPECT(e->recv_cq, round, SUCCESS);
                CHECK_FILLED(e->exposed + (type == IBV_QPT_UD ? GRH_SIZE : 0), 100, round);
            }
        }
    }
}

static int write_times(struct end *e, int count, size_t inline_length)
{
    struct ibv_qp_ex *qp = start(e);
    for (int id = 0; id < count; id++) {
        ibv_wr_rdma_write(as(qp, id), e->peer.rkey, e->peer.address);
        ibv_wr_set_inline_data(qp, e->local, id == count - 1 ? inline_length : 8);
    }
    return ibv_wr_complete(qp);
}

CASE(a_batch_is_posted_whole_or_not_at_all, ALONE, .rxe_differs = "has other errnos")
{
    struct end *e = open_end(s, OPTIONS(.send_ops = CLASSIC, .depth = 4));
    CHECK_EQ(write_times(e, 1, 8), EINVAL);
    bring_to(e, IBV_QPS_RTS);
    struct ibv_qp_ex *qp = start(e);
    ibv_wr_rdma_write(as(qp, 9), e->peer.rkey, e->peer.address);
    use_local(e, 0, 8);
    ibv_wr_abort(qp);
    CHECK_EQ(write_times(e, 3, e->cap.max_inline_data + 1), ENOMEM);
    CHECK_EQ(write_times(e, 5, 8), ENOMEM);
    CHECK(stays_empty(e->send_cq));

    CHECK_EQ(write_times(e, 3, 8), 0);
    CHECK_EQ(write_times(e, 2, 8), ENOMEM);
    for (int id = 0; id < 3; id++)
        EXPECT(e->send_cq, id, SUCCESS);
    CHECK(stays_empty(e->send_cq));
}

CASE(only_possible_operations_can_be_asked_for, ALONE)
{
    struct end *e = open_end(s, OPTIONS());
    CHECK(!ibv_qp_to_qp_ex(e->qp));
    struct ibv_qp_init_attr_ex init = {
        .send_cq = e->send_cq,
        .recv_cq = e->recv_cq,
        .cap = {1, 1, 1, 1},
        .qp_type = IBV_QPT_UD,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = e->pd,
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_READ,
    };
    CHECK_FAILS(ibv_create_qp_ex(e->context, &init), NULL, EOPNOTSUPP);
}

CASE(atomic_write, EVERYWHERE, .not_on_rxe = "older kernels lack it")
{
    struct end *e = connect_ends(s, OPTIONS(.send_ops = IBV_QP_EX_WITH_ATOMIC_WRITE));
    uint64_t value = 0x0102030405060708;
    if (s->requester) {
        struct ibv_qp_ex *qp = start(e);
        ibv_wr_atomic_write(as(qp, 1), e->peer.rkey, e->peer.address + 8, &value);
        CHECK_EQ(ibv_wr_complete(qp), 0);
        CHECK_EQ(EXPECT(e->send_cq, 1, SUCCESS).opcode, IBV_WC_ATOMIC_WRITE);
        /* Only now, since a QP that refuses its own request flushes all that are unacknowledged. */
        ibv_wr_atomic_write(as(start(e), 2), e->peer.rkey, e->peer.address + 20, &value);
        CHECK_EQ(ibv_wr_complete(qp), 0);
        if (s->topology != ALONE)
            EXPECT(e->send_cq, 2, REM_INV_REQ_ERR);
    }
    meet(s);
    if (s->responder)
        CHECK(((uint64_t *)e->exposed)[1] == value && is_zero(e->exposed + 16, 16));
}

CASE(flush_needs_the_right_to_its_placement, PAIRS, .not_on_rxe = "older kernels lack it")
{
    for (uint8_t allowed = GLOBAL; allowed <= PERSISTENT; allowed++) {
        unsigned both = ACCESS_FLUSH_GLOBAL | ACCESS_FLUSH_PERSISTENT;
        struct end *e = open_end(s, OPTIONS(.send_ops = WITH_FLUSH, .qp_access = both));
        CHECK_EQ(ibv_dereg_mr(e->exposed_mr), 0);
        CHECK(e->exposed_mr = ibv_reg_mr(e->pd, e->exposed, 8192, allowed * ACCESS_FLUSH_GLOBAL));
        e->mine.rkey = e->exposed_mr->rkey;
        introduce(e);
        bring_to(e, IBV_QPS_RTS);
        meet(s);
        if (s->requester) {
            struct ibv_qp_ex *qp = start(e);
            flush_builder flush;
            memcpy(&flush, (char *)qp + offsetof(struct ibv_qp_ex, wr_atomic_write) + 8, 8);
            flush(as(qp, 1), e->peer.rkey, e->peer.address + 100, 5000, allowed, 0);
            flush(as(qp, 2), e->peer.rkey, 0, 0, allowed, 1);
            flush(as(qp, 3), e->peer.rkey, e->peer.address, 8, GLOBAL + PERSISTENT - allowed, 0);
            CHECK_EQ(ibv_wr_complete(qp), 0);
            CHECK_EQ(EXPECT(e->send_cq, 1, SUCCESS).opcode, WC_FLUSH);
            EXPECT(e->send_cq, 2, SUCCESS);
            EXPECT(e->send_cq, 3, REM_ACCESS_ERR);
        }
        meet(s);
    }
}
