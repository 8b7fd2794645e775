/* An aligned word inside a message is never seen half written, wherever the message begins and
 * ends. */
#include "end.h"

#include <stdatomic.h>

#define WORD_AT 8
#define ROUNDS 1500
/* For each message. On a crowded machine every round waits for the bystander's time slice. */
#define MOST_MS 4000

static const struct {
    size_t offset, length;
} messages[] = {{8, 12}, {4, 12}, {3, 18}, {8, 21}, {1, 1000}};

static atomic_bool stopping;

static uint64_t pattern(unsigned n) { return (n & 0xff) * 0x0101010101010101; }

static int count_torn_words(void *word)
{
    int torn = 0;
    while (!stopping) {
        uint64_t seen = *(volatile uint64_t *)word;
        torn += seen != pattern(seen);
    }
    return torn;
}

static int keep_changing(void *word)
{
    for (unsigned n = 0; !stopping; n++)
        *(volatile uint64_t *)word = pattern(n);
    return 0;
}

static void check_words(struct side *s, enum ibv_wr_opcode opcode, int (*bystander)(void *))
{
    struct end *e = connect_ends(s, OPTIONS());
    struct background *call =
        s->responder ? start_background(bystander, e->exposed + WORD_AT) : NULL;
    double end = now_ms() + MOST_MS * COUNT(messages);
    for (unsigned n = 0; s->requester && n < ROUNDS * COUNT(messages) && now_ms() < end; n++) {
        size_t offset = messages[n % COUNT(messages)].offset;
        size_t length = messages[n % COUNT(messages)].length;
        struct request r = request(e, opcode, 1, length);
        note("%zu bytes at %zu", length, offset);
        memset(e->local, n, offset + length);
        r.sge[0].addr += offset;
        aim(&r, e->peer.address + offset, e->peer.rkey);
        POST(e, r);
        EXPECT(e->send_cq, 1, SUCCESS);
        uint64_t word = *(uint64_t *)(e->local + WORD_AT);
        CHECK_EQ(word, pattern(word));
    }
    meet(s);
    stopping = true;
    if (s->responder)
        CHECK_EQ(finish_background(call), 0);
}

#define COPIES_BYTES \
    .rxe_differs = "copies with the kernel's memcpy, which promises no more than bytes"

CASE(written_word_is_whole, PROCESSES, COPIES_BYTES)
{
    check_words(s, IBV_WR_RDMA_WRITE, count_torn_words);
}

CASE(read_word_is_whole, PROCESSES, COPIES_BYTES)
{
    check_words(s, IBV_WR_RDMA_READ, keep_changing);
}
