/* Posting work on an end, and checking what comes of it. */
#include "end.h"

#include <sched.h>

static uint8_t pattern(size_t offset, unsigned seed)
{
    /* Never zero, so that a byte which was not written cannot pass. */
    return ((uint32_t)(offset + seed * 7919u) * 2654435761u >> 16) % 255 + 1;
}

void fill(uint8_t *buffer, size_t size, unsigned seed)
{
    for (size_t i = 0; i < size; i++)
        buffer[i] = pattern(i, seed);
}

void check_filled_at(const char *file, int line, const uint8_t *buffer, size_t size, unsigned seed)
{
    for (size_t i = 0; i < size; i++)
        if (buffer[i] != pattern(i, seed))
            fail_at(file, line, "byte %zu of %zu is %u, not %u", i, size, buffer[i],
                    pattern(i, seed));
}

bool is_zero(const uint8_t *buffer, size_t size)
{
    return size == 0 || (buffer[0] == 0 && memcmp(buffer, buffer + 1, size - 1) == 0);
}

struct request request(const struct end *e, enum ibv_wr_opcode opcode, uint64_t id, size_t length)
{
    struct request r = {
        .wr = {.wr_id = id,
               .num_sge = length > 0,
               .opcode = opcode,
               .send_flags = IBV_SEND_SIGNALED},
        .sge = {{(uintptr_t)e->local, length, e->local_mr ? e->local_mr->lkey : 0}},
    };
    if (e->qp->qp_type == IBV_QPT_UD) {
        r.wr.wr.ud.ah = e->ah;
        r.wr.wr.ud.remote_qpn = e->peer.qpn;
        r.wr.wr.ud.remote_qkey = QKEY;
    } else {
        aim(&r, e->peer.address, e->peer.rkey);
    }
    return r;
}

void aim(struct request *r, uint64_t address, uint32_t rkey)
{
    if (r->wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || r->wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        r->wr.wr.atomic.remote_addr = address;
        r->wr.wr.atomic.rkey = rkey;
    } else {
        r->wr.wr.rdma.remote_addr = address;
        r->wr.wr.rdma.rkey = rkey;
    }
}

struct request unsignaled(struct request r)
{
    r.wr.send_flags &= ~IBV_SEND_SIGNALED;
    return r;
}

int try_post(struct end *e, struct request r)
{
    struct ibv_send_wr *bad;
    r.wr.sg_list = r.sge;
    return ibv_post_send(e->qp, &r.wr, &bad);
}

struct ibv_sge exposed_sge(const struct end *e, size_t offset, size_t length)
{
    return (struct ibv_sge){(uintptr_t)e->exposed + offset, length, e->exposed_mr->lkey};
}

int try_receive(struct end *e, uint64_t id, struct ibv_sge *sges, int count)
{
    struct ibv_recv_wr wr = {.wr_id = id, .sg_list = sges, .num_sge = count}, *bad;
    return e->srq ? ibv_post_srq_recv(e->srq, &wr, &bad) : ibv_post_recv(e->qp, &wr, &bad);
}

static bool poll_for(struct ibv_cq *cq, struct ibv_wc *wc, double duration_ms)
{
    for (double deadline = now_ms() + duration_ms;; sched_yield()) {
        bool last_try = now_ms() > deadline;
        int count = ibv_poll_cq(cq, 1, wc);
        CHECK(count >= 0);
        if (count || last_try)
            return count;
    }
}

struct ibv_wc next_completion_at(const char *file, int line, struct ibv_cq *cq)
{
    struct ibv_wc wc;
    if (!poll_for(cq, &wc, PATIENCE_MS))
        fail_at(file, line, "no completion came");
    return wc;
}

struct ibv_wc expect_at(const char *file, int line, struct ibv_cq *cq, uint64_t id,
                        enum ibv_wc_status status)
{
    struct ibv_wc wc = next_completion_at(file, line, cq);
    if (wc.wr_id != id || wc.status != status)
        fail_at(file, line, "got request %lu with \"%s\", not request %lu with \"%s\"", wc.wr_id,
                ibv_wc_status_str(wc.status), id, ibv_wc_status_str(status));
    return wc;
}

bool stays_empty(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    return !poll_for(cq, &wc, QUIET_MS);
}

struct ibv_async_event take_event_at(const char *file, int line, struct ibv_context *context,
                                     enum ibv_event_type type, const void *object)
{
    /* Shorter than PATIENCE_MS, since a device that lacks an event costs this much each time. */
    const int patience_ms = 5000;
    struct ibv_async_event event;
    if (!readable_within(context->async_fd, patience_ms))
        fail_at(file, line, "no \"%s\" event came", ibv_event_type_str(type));
    CHECK_EQ(ibv_get_async_event(context, &event), 0);
    if (event.event_type != type)
        fail_at(file, line, "got the event \"%s\", not \"%s\"",
                ibv_event_type_str(event.event_type), ibv_event_type_str(type));
    bool is_of_port = type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_GID_CHANGE;
    if (is_of_port ? event.element.port_num != 1 : event.element.qp != object)
        fail_at(file, line, "the event \"%s\" names another object", ibv_event_type_str(type));
    return event;
}

bool no_event_comes(const struct end *e)
{
    return !readable_within(e->context->async_fd, QUIET_MS);
}

void warm_up(struct end *e, enum ibv_wr_opcode opcode, size_t length)
{
    bool received = opcode == IBV_WR_SEND || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    for (uint64_t id = 1000; id < 1002; id++) {
        if (e->side->responder && received)
            RECEIVE(e, id, 0, length);
        meet(e->side);
        if (e->side->requester) {
            POST(e, request(e, opcode, id, length));
            EXPECT(e->send_cq, id, SUCCESS);
        }
        if (e->side->responder && received)
            EXPECT(e->recv_cq, id, SUCCESS);
    }
    meet(e->side);
}

void check_traffic(struct end *e)
{
    const uint64_t id = 0x7aff1c;
    const size_t size = 100, header = e->qp->qp_type == IBV_QPT_UD ? GRH_SIZE : 0;
    struct side *s = e->side;
    meet(s);
    if (s->responder) {
        memset(e->exposed, 0, header + size);
        RECEIVE(e, id, 0, header + size);
    }
    meet(s);
    if (s->requester) {
        fill(e->local, size, id);
        POST(e, request(e, IBV_WR_SEND, id, size));
        EXPECT(e->send_cq, id, SUCCESS);
    }
    if (s->responder) {
        CHECK_EQ(EXPECT(e->recv_cq, id, SUCCESS).byte_len, header + size);
        CHECK_FILLED(e->exposed + header, size, id);
    }
    meet(s);
}
