/* Transfers over a network that the test makes lossy, narrow or dead. */
#include "end.h"
#include "sockets.h"

#include <netinet/in.h>
#include <stdio.h>
#include <sys/socket.h>

#define GROUPS 8
#define SLOT (64 * KiB)

/* Each group has one request of each kind, and each request has its own slot in the buffers. */
enum kind { WRITE, READ, SEND, ADD, KINDS };

static size_t slot_of(int group, enum kind kind) { return (group * KINDS + kind) * SLOT; }

/* From one byte to a whole slot, with many that end inside a packet. */
static size_t size_of(unsigned serial) { return 1 + (serial * 40503u % SLOT >> serial % 4 * 3); }

static void post_group(struct end *e, int group, unsigned serial)
{
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND,
                                                 IBV_WR_ATOMIC_FETCH_AND_ADD};
    fill(e->local + slot_of(group, WRITE), size_of(serial), serial);
    fill(e->local + slot_of(group, SEND), size_of(serial), ~serial);
    for (enum kind kind = WRITE; kind < KINDS; kind++) {
        struct request r = request(e, opcodes[kind], kind, kind == ADD ? 8 : size_of(serial));
        r.sge[0].addr += slot_of(group, kind);
        /* The READ fetches what the WRITE stored, and all groups add to one counter. */
        size_t target = kind == ADD ? slot_of(0, ADD) : slot_of(group, WRITE);
        aim(&r, e->peer.address + target, e->peer.rkey);
        if (kind == ADD)
            r.wr.wr.atomic.compare_add = 1;
        POST(e, r);
    }
}

static void check_group(struct end *e, int group, unsigned serial)
{
    note("group %u", serial);
    if (e->side->requester) {
        for (enum kind kind = WRITE; kind < KINDS; kind++)
            EXPECT(e->send_cq, kind, SUCCESS);
        CHECK_FILLED(e->local + slot_of(group, READ), size_of(serial), serial);
        CHECK_EQ(*(uint64_t *)(e->local + slot_of(group, ADD)), serial);
    } else {
        CHECK_EQ(EXPECT(e->recv_cq, group, SUCCESS).byte_len, size_of(serial));
        CHECK_FILLED(e->exposed + slot_of(group, WRITE), size_of(serial), serial);
        CHECK_FILLED(e->exposed + slot_of(group, SEND), size_of(serial), ~serial);
    }
}

CASE(every_byte_arrives, PROCESSES)
{
    const unsigned rounds = 50;
    struct end *e = connect_ends(
        s, OPTIONS(.size = slot_of(GROUPS, 0), .depth = GROUPS * KINDS, .timeout = 16));
    for (unsigned first = 0; first < rounds * GROUPS; first += GROUPS) {
        for (int group = 0; group < GROUPS; group++) {
            if (s->requester)
                post_group(e, group, first + group);
            else
                RECEIVE(e, group, slot_of(group, SEND), SLOT);
        }
        for (int group = 0; group < GROUPS; group++)
            check_group(e, group, first + group);
        meet(s);
    }
    if (s->responder)
        CHECK_EQ(*(uint64_t *)(e->exposed + slot_of(0, ADD)), rounds * GROUPS);
}

CASE(burst_into_default_buffers, PROCESSES)
{
    const size_t size = 4 * MiB;
    struct end *ends[8];
    for (size_t i = 0; i < COUNT(ends); i++) {
        ends[i] = connect_ends(s, OPTIONS(.size = 2 * size));
        fill(ends[i]->local, size, i);
    }
    limit_socket_buffers(DEFAULT_BUFFER_LIMIT);
    meet(s);
    for (size_t i = 0; s->requester && i < COUNT(ends); i++) {
        struct request read_back = request(ends[i], IBV_WR_RDMA_READ, 2, size);
        read_back.sge[0].addr += size;
        POST(ends[i], request(ends[i], IBV_WR_RDMA_WRITE, 1, size));
        POST(ends[i], read_back);
    }
    for (size_t i = 0; s->requester && i < COUNT(ends); i++) {
        EXPECT(ends[i]->send_cq, 1, SUCCESS);
        EXPECT(ends[i]->send_cq, 2, SUCCESS);
        CHECK_FILLED(ends[i]->local + size, size, i);
    }
}

/* The test cuts the link when it sees "[connected]", and then closes our input. */
CASE(cut_link, PROCESSES)
{
    const double implied_ms = (3 + 1) * 0.004096 * (1 << 16);
    struct end *e = connect_ends(s, OPTIONS(.timeout = 16, .retry_cnt = 3));
    check_traffic(e);
    if (s->responder)
        return;
    puts("[connected]");
    CHECK_EQ(getchar(), EOF);
    double start = now_ms();
    POST(e, request(e, IBV_WR_RDMA_WRITE, 1, 64 * KiB));
    POST(e, request(e, IBV_WR_RDMA_READ, 2, 8));
    EXPECT(e->send_cq, 1, RETRY_EXC_ERR);
    double elapsed = now_ms() - start;
    /* The protocol lets each timeout last up to four times its nominal value. */
    if (elapsed < implied_ms || elapsed > 4 * implied_ms)
        FAIL("gave up after %.0f ms, not %.0f", elapsed, implied_ms);
    EXPECT(e->send_cq, 2, WR_FLUSH_ERR);
}
