/* XRC: the requester's send QP, and the responder's target with two SRQs in different PDs. */
#include "end.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#define NO_XRC .rxe_differs = "has no XRC"

struct xrc {
    struct end *ends[2]; /* each has an SRQ, and the first has the QP */
    struct ibv_xrcd *domain;
    struct card peers[2];
    uint32_t srqs[2]; /* the peer's numbers */
};

static struct ibv_xrcd *open_domain(struct ibv_context *context, int fd, int flags)
{
    uint32_t mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
    return ibv_open_xrcd(context, &(struct ibv_xrcd_init_attr){mask, fd, flags});
}

static void close_domain(void *domain) { CHECK_EQ(ibv_close_xrcd(domain), 0); }
static void close_context(void *context) { CHECK_EQ(ibv_close_device(context), 0); }

static struct xrc connect_xrc(struct side *s)
{
    struct ibv_context *context = open_device(s);
    defer(s, close_context, context);
    struct xrc x = {.domain = open_domain(context, -1, O_CREAT)};
    CHECK(x.domain);
    defer(s, close_domain, x.domain);
    for (int i = 0; i < 2; i++) {
        struct end *e = x.ends[i] = open_end(s, OPTIONS(.context = context, .size = 256 * KiB));
        struct ibv_srq_init_attr_ex init = {
            .attr = {8, 1},
            .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |
                         IBV_SRQ_INIT_ATTR_CQ,
            .srq_type = IBV_SRQT_XRC,
            .pd = e->pd,
            .xrcd = x.domain,
            .cq = e->recv_cq,
        };
        uint32_t number;
        CHECK(e->srq = ibv_create_srq_ex(context, &init));
        CHECK_EQ(ibv_get_srq_num(e->srq, &number), 0);
        trade(s, &number, &x.srqs[i], sizeof number);
        trade(s, &e->mine, &x.peers[i], sizeof e->mine);
    }
    struct end *e = x.ends[0];
    struct ibv_qp_init_attr_ex sender = {.send_cq = e->send_cq,
                                         .cap = {16, 0, 1},
                                         .qp_type = IBV_QPT_XRC_SEND,
                                         .comp_mask = IBV_QP_INIT_ATTR_PD,
                                         .pd = e->pd};
    struct ibv_qp_init_attr_ex target = {
        .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = x.domain};
    CHECK_EQ(ibv_destroy_qp(e->qp), 0);
    CHECK(e->qp = ibv_create_qp_ex(context, s->requester ? &sender : &target));
    e->mine.qpn = e->qp->qp_num;
    introduce(e);
    bring_to(e, s->requester ? IBV_QPS_RTS : IBV_QPS_RTR);
    meet(s);
    return x;
}

/* Posts a request for SRQ `srq`, at the memory of end `memory`. */
static void post(struct xrc *x, enum ibv_wr_opcode opcode, uint64_t id, size_t length, uint32_t srq,
                 int memory)
{
    struct request r = request(x->ends[0], opcode, id, length);
    aim(&r, x->peers[memory].address, x->peers[memory].rkey);
    r.wr.qp_type.xrc.remote_srqn = srq;
    POST(x->ends[0], r);
}

CASE(each_send_goes_to_the_srq_that_it_names, PAIRS, NO_XRC)
{
    const size_t lengths[] = {8, 40000, 3000, 0, 8, 70000};
    struct xrc x = connect_xrc(s);
    fill(x.ends[0]->local, 70000, 1);
    for (size_t id = 0; s->requester && id < COUNT(lengths); id++)
        post(&x, IBV_WR_SEND, id, lengths[id], x.srqs[id % 2], 0);
    for (size_t id = 0; s->responder && id < COUNT(lengths); id++)
        RECEIVE(x.ends[id % 2], id, id / 2 * 80000, 80000);
    for (size_t id = 0; id < COUNT(lengths); id++) {
        struct end *e = x.ends[id % 2];
        if (s->requester) {
            EXPECT(x.ends[0]->send_cq, id, SUCCESS);
            continue;
        }
        struct ibv_wc wc = EXPECT(e->recv_cq, id, SUCCESS);
        CHECK(wc.byte_len == lengths[id] && wc.qp_num == x.ends[0]->qp->qp_num);
        CHECK_FILLED(e->exposed + id / 2 * 80000, lengths[id], 1);
    }
}

CASE(keys_are_checked_in_the_pd_of_the_srq, PAIRS, NO_XRC)
{
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
    struct xrc x = connect_xrc(s);
    struct end *e = x.ends[0];
    for (int i = 0; s->requester && i < 2; i++) {
        for (int step = 0; step < 2; step++) {
            fill(e->local, 200000, step ? 9 : i);
            post(&x, opcodes[step], 1, 200000, x.srqs[i], i);
            EXPECT(e->send_cq, 1, SUCCESS);
        }
        CHECK_FILLED(e->local, 200000, i);
        post(&x, IBV_WR_ATOMIC_FETCH_AND_ADD, 2, 8, x.srqs[i], i);
        EXPECT(e->send_cq, 2, SUCCESS);
        CHECK_FILLED(e->local, 8, i);
    }
    if (s->requester) {
        post(&x, IBV_WR_RDMA_WRITE, 3, 8, x.srqs[0], 1);
        EXPECT(e->send_cq, 3, REM_ACCESS_ERR);
    }
}

CASE(a_destroyed_srq_is_an_invalid_request, PAIRS, NO_XRC)
{
    struct xrc x = connect_xrc(s);
    CHECK_EQ(ibv_close_xrcd(x.domain), EBUSY);
    CHECK_EQ(ibv_destroy_srq(x.ends[1]->srq), 0);
    x.ends[1]->srq = NULL;
    meet(s);
    if (s->requester) {
        post(&x, IBV_WR_SEND, 1, 8, x.srqs[1], 0);
        EXPECT(x.ends[0]->send_cq, 1, REM_INV_REQ_ERR);
    } else {
        struct ibv_send_wr send = {.opcode = IBV_WR_SEND}, *bad;
        CHECK_EQ(ibv_post_send(x.ends[0]->qp, &send, &bad), EINVAL);
    }
}

CASE(a_file_names_one_domain, ALONE, NO_XRC)
{
    struct end *e = open_end(s, OPTIONS());
    int file = memfd_create("domain", MFD_CLOEXEC);
    CHECK_FAILS(open_domain(e->context, file, 0), NULL, EAGAIN);
    struct ibv_xrcd *first = open_domain(e->context, file, O_CREAT | O_EXCL), *second;
    CHECK(first && (second = open_domain(e->context, file, 0)));
    close_domain(first);
    CHECK_FAILS(open_domain(e->context, file, O_CREAT | O_EXCL), NULL, EINVAL);
    close_domain(second);
    close(file);
}
