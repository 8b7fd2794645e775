/* SEND, WRITE and READ on connected QPs. */
#include "end.h"

#include <arpa/inet.h>

#define LARGEST (3 * MiB + 5)
#define GUARD 64

/* Around the inline limit, the path MTU, a page and plausible fragment sizes. */
static const size_t sizes[] = {0,         1,     7,     8,          63,   64,     65,
                               255,       1023,  1024,  1025,       4096, 4097,   8192,
                               16384 + 1, 65535, 65536, 262144 + 3, MiB,  LARGEST};

static bool has_immediate(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static bool is_send(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
}

static void check_receive(struct end *e, enum ibv_wr_opcode opcode, unsigned id, size_t size)
{
    struct ibv_wc wc = EXPECT(e->recv_cq, id, SUCCESS);
    CHECK_EQ(wc.opcode, is_send(opcode) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
    CHECK_EQ(wc.byte_len, size);
    CHECK_EQ(wc.qp_num, e->qp->qp_num);
    CHECK_EQ(!!(wc.wc_flags & IBV_WC_WITH_IMM), has_immediate(opcode));
    if (has_immediate(opcode))
        CHECK_EQ(ntohl(wc.imm_data), 0xabcd0000 + id);
}

/* Moves `size` bytes, and checks them, the bytes after them and both completions. */
static void transfer(struct end *e, enum ibv_wr_opcode opcode, size_t size, unsigned id)
{
    struct side *s = e->side;
    bool read = opcode == IBV_WR_RDMA_READ, received = is_send(opcode) || has_immediate(opcode);
    uint8_t *from = read ? e->exposed : e->local, *to = read ? e->local : e->exposed;
    bool gives = read ? s->responder : s->requester, takes = read ? s->requester : s->responder;
    note("transfer %u, of %zu bytes", id, size);

    if (gives)
        fill(from, size + GUARD, id);
    if (takes)
        memset(to, 0, size + GUARD);
    if (s->responder && received)
        RECEIVE(e, id, 0, size + GUARD);
    meet(s);
    if (s->requester) {
        struct request r = request(e, opcode, id, size);
        r.wr.imm_data = htonl(0xabcd0000 + id);
        POST(e, r);
        struct ibv_wc wc = EXPECT(e->send_cq, id, SUCCESS);
        CHECK_EQ(wc.opcode, read              ? IBV_WC_RDMA_READ
                            : is_send(opcode) ? IBV_WC_SEND
                                              : IBV_WC_RDMA_WRITE);
        CHECK_EQ(wc.qp_num, e->qp->qp_num);
        if (read)
            CHECK_EQ(wc.byte_len, size);
    }
    if (s->responder && received)
        check_receive(e, opcode, id, size);
    meet(s);
    if (takes) {
        /* An unreliable WRITE completes when it has left, not when it has landed. */
        if (e->qp->qp_type == IBV_QPT_UC && size)
            AWAIT(((volatile uint8_t *)to)[size - 1]);
        CHECK_FILLED(to, size, id);
        CHECK(is_zero(to + size, GUARD));
    }
}

/* Each size goes twice, since a link may treat a region differently once it has been used. */
static void every_size(struct side *s, enum ibv_qp_type type, enum ibv_wr_opcode opcode)
{
    struct end *e = connect_ends(s, OPTIONS(.type = type, .size = LARGEST + GUARD));
    for (unsigned id = 0; id < 2 * COUNT(sizes); id++)
        transfer(e, opcode, sizes[id / 2], id);
    CHECK(stays_empty(e->recv_cq));
}

CASE(rc_send, EVERYWHERE) { every_size(s, IBV_QPT_RC, IBV_WR_SEND); }
CASE(rc_send_with_immediate, EVERYWHERE) { every_size(s, IBV_QPT_RC, IBV_WR_SEND_WITH_IMM); }
CASE(rc_write, EVERYWHERE) { every_size(s, IBV_QPT_RC, IBV_WR_RDMA_WRITE); }
CASE(rc_write_with_immediate, EVERYWHERE) { every_size(s, IBV_QPT_RC, IBV_WR_RDMA_WRITE_WITH_IMM); }
CASE(rc_read, EVERYWHERE) { every_size(s, IBV_QPT_RC, IBV_WR_RDMA_READ); }
CASE(uc_send, EVERYWHERE) { every_size(s, IBV_QPT_UC, IBV_WR_SEND); }
CASE(uc_send_with_immediate, EVERYWHERE) { every_size(s, IBV_QPT_UC, IBV_WR_SEND_WITH_IMM); }
CASE(uc_write, EVERYWHERE) { every_size(s, IBV_QPT_UC, IBV_WR_RDMA_WRITE); }
CASE(uc_write_with_immediate, EVERYWHERE) { every_size(s, IBV_QPT_UC, IBV_WR_RDMA_WRITE_WITH_IMM); }

CASE(first_request_is_large, EVERYWHERE)
{
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
    for (unsigned i = 0; i < COUNT(opcodes); i++)
        transfer(connect_ends(s, OPTIONS(.size = LARGEST + GUARD)), opcodes[i], LARGEST, i);
}

/* Splits `size` bytes into uneven pieces that lie in reverse order, with gaps between. */
static void scatter(struct ibv_sge *sges, const struct ibv_mr *mr, size_t size, size_t first)
{
    const size_t lengths[MAX_SGE] = {first, size / 2, 1, size - size / 2 - 1 - first};
    uint64_t address = (uintptr_t)mr->addr + 3;
    for (int i = MAX_SGE - 1; i >= 0; i--) {
        sges[i] = (struct ibv_sge){address, lengths[i], mr->lkey};
        address += lengths[i] + 11;
    }
}

static void copy_pieces(const struct ibv_sge *sges, uint8_t *whole, bool into_pieces)
{
    for (int i = 0; i < MAX_SGE; whole += sges[i++].length) {
        uint8_t *piece = (uint8_t *)(uintptr_t)sges[i].addr;
        memcpy(into_pieces ? piece : whole, into_pieces ? whole : piece, sges[i].length);
    }
}

static void scatter_gather(struct side *s, enum ibv_wr_opcode opcode)
{
    const size_t totals[] = {40, 40, 5000, 5000, MiB + 9, MiB + 9};
    struct end *e = connect_ends(s, OPTIONS(.size = 2 * MiB));
    uint8_t *whole = map_buffer(2 * MiB);
    bool read = opcode == IBV_WR_RDMA_READ;
    for (unsigned id = 0; id < COUNT(totals); id++) {
        size_t size = totals[id];
        note("transfer %u, of %zu bytes", id, size);
        struct request r = request(e, opcode, id, size);
        struct ibv_sge landing[MAX_SGE];
        r.wr.num_sge = MAX_SGE;
        scatter(r.sge, e->local_mr, size, 3);
        scatter(landing, e->exposed_mr, size, size / 5);
        fill(read ? e->exposed : whole, size, id);
        if (!read)
            copy_pieces(r.sge, whole, true);
        if (s->responder && is_send(opcode))
            CHECK_EQ(try_receive(e, id, landing, MAX_SGE), 0);
        meet(s);
        if (s->requester) {
            POST(e, r);
            EXPECT(e->send_cq, id, SUCCESS);
        }
        meet(s);
        if (s->responder && is_send(opcode))
            CHECK_EQ(EXPECT(e->recv_cq, id, SUCCESS).byte_len, size);
        if (s->responder && opcode == IBV_WR_RDMA_WRITE) {
            CHECK_FILLED(e->exposed, size, id);
        } else if (read ? s->requester : s->responder) {
            copy_pieces(read ? r.sge : landing, whole, false);
            CHECK_FILLED(whole, size, id);
        }
    }
}

CASE(send_gathers_and_scatters, EVERYWHERE) { scatter_gather(s, IBV_WR_SEND); }
CASE(write_gathers, EVERYWHERE) { scatter_gather(s, IBV_WR_RDMA_WRITE); }
CASE(read_scatters, EVERYWHERE) { scatter_gather(s, IBV_WR_RDMA_READ); }

CASE(inline_data_is_copied_at_post_and_needs_no_key, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS());
    size_t size = e->cap.max_inline_data;
    CHECK(size >= 128);
    /* The SEND has no receive yet, so neither request can finish before the buffer is cleared. */
    for (unsigned id = 0; s->requester && id < 2; id++) {
        uint8_t unregistered[size];
        fill(unregistered, size, id);
        struct request r = request(e, id ? IBV_WR_RDMA_WRITE : IBV_WR_SEND, id, size);
        r.wr.send_flags |= IBV_SEND_INLINE;
        r.wr.num_sge = 2;
        r.sge[0] = (struct ibv_sge){(uintptr_t)unregistered, 5};
        r.sge[1] = (struct ibv_sge){(uintptr_t)unregistered + 5, size - 5};
        POST(e, r);
        explicit_bzero(unregistered, size);
    }
    meet(s);
    if (s->responder) {
        RECEIVE(e, 9, 4096, size);
        EXPECT(e->recv_cq, 9, SUCCESS);
        CHECK_FILLED(e->exposed + 4096, size, 0);
    }
    if (s->requester) {
        EXPECT(e->send_cq, 0, SUCCESS);
        EXPECT(e->send_cq, 1, SUCCESS);
    }
    meet(s);
    if (s->responder)
        CHECK_FILLED(e->exposed, size, 1);
}

CASE(region_is_addressed_by_its_iova, EVERYWHERE)
{
    const uint64_t iova = 0x7000000;
    struct end *e = open_end(s, OPTIONS());
    CHECK_EQ(ibv_dereg_mr(e->exposed_mr), 0);
    CHECK(e->exposed_mr = ibv_reg_mr_iova(e->pd, e->exposed, e->options.size, iova, FULL_ACCESS));
    e->mine.address = iova;
    e->mine.rkey = e->exposed_mr->rkey;
    introduce(e);
    bring_to(e, IBV_QPS_RTS);
    for (unsigned id = 0; id < 4; id++)
        transfer(e, id % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, 20000, id);
}

CASE(empty_write_and_read_ignore_the_rkey, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS());
    e->peer.rkey ^= 0x5a5a00;
    e->peer.address = 1;
    for (unsigned id = 0; s->requester && id < 4; id++) {
        POST(e, request(e, id % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, id, 0));
        EXPECT(e->send_cq, id, SUCCESS);
    }
    check_traffic(e);
}

CASE(receive_with_no_buffer_takes_an_immediate, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS());
    if (s->responder)
        CHECK_EQ(try_receive(e, 1, NULL, 0), 0);
    if (s->requester) {
        struct request r = request(e, IBV_WR_RDMA_WRITE_WITH_IMM, 1, 3000);
        r.wr.imm_data = htonl(0xabcd0001);
        fill(e->local, 3000, 1);
        POST(e, r);
        EXPECT(e->send_cq, 1, SUCCESS);
    }
    if (s->responder) {
        check_receive(e, IBV_WR_RDMA_WRITE_WITH_IMM, 1, 3000);
        CHECK_FILLED(e->exposed, 3000, 1);
    }
}
