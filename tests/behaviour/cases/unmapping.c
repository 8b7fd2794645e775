/* Registered pages that the program gives up. No request may reach what takes their place. */
#include "end.h"

#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGE 4096
#define SIZE (16 * PAGE)
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)
#define PINNED .rxe_differs = "keeps the pages pinned"

/* A way to get SIZE bytes, and to leave other pages at their address. */
struct way {
    const char *name;
    uint8_t *(*get)(void);
    void (*give_up)(uint8_t *);
};

static uint8_t *mapped(void) { return map_buffer(SIZE); }

static void map_over(uint8_t *buffer)
{
    CHECK(mmap(buffer, SIZE, READ_WRITE, ANONYMOUS | MAP_FIXED, -1, 0) == buffer);
}

/* Fills a hole without MAP_FIXED, which would count as giving the pages up by itself. */
static void fill_hole(uint8_t *buffer)
{
    uint8_t *start = buffer - (uintptr_t)buffer % PAGE;
    CHECK(mmap(start, buffer + SIZE - start, READ_WRITE, ANONYMOUS, -1, 0) == start);
}

static void unmap(uint8_t *buffer)
{
    CHECK_EQ(munmap(buffer, SIZE), 0);
    fill_hole(buffer);
}

static void unmap_by_number(uint8_t *buffer)
{
    CHECK_EQ(syscall(SYS_munmap, buffer, SIZE), 0);
    fill_hole(buffer);
}

static void move_away(uint8_t *buffer)
{
    CHECK(mremap(buffer, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, mapped()) != MAP_FAILED);
    fill_hole(buffer);
}

static void move_over(uint8_t *buffer)
{
    CHECK(mremap(mapped(), SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, buffer) == buffer);
}

static void discard(uint8_t *buffer) { CHECK_EQ(madvise(buffer, SIZE, MADV_DONTNEED), 0); }

static uint8_t *attached(void)
{
    int id = shmget(IPC_PRIVATE, SIZE, 0600);
    CHECK(id >= 0);
    uint8_t *buffer = shmat(id, NULL, 0);
    CHECK(buffer != (void *)-1 && !shmctl(id, IPC_RMID, NULL));
    return buffer;
}

static void detach(uint8_t *buffer)
{
    CHECK_EQ(shmdt(buffer), 0);
    fill_hole(buffer);
}

/* Above any threshold of malloc's, so that it has a mapping of its own. */
#define HUGE_ALLOCATION (40 * MiB)

static uint8_t *allocated(void) { return malloc(HUGE_ALLOCATION); }

static void free_and_allocate(uint8_t *buffer)
{
    volatile uintptr_t address = (uintptr_t)buffer;
    free(buffer);
    fill_hole((uint8_t *)address);
}

static void reallocate(uint8_t *buffer)
{
    /* A page right behind it keeps it from growing in place. */
    volatile uintptr_t address = (uintptr_t)buffer;
    mmap(buffer + malloc_usable_size(buffer), PAGE, PROT_NONE, ANONYMOUS, -1, 0);
    CHECK((uintptr_t)realloc(buffer, 2 * HUGE_ALLOCATION) != address);
    fill_hole((uint8_t *)address);
}

/* Pieces of this thread's heap, which shrinks when they are freed. */
static __thread uint8_t *pieces[32];

static uint8_t *at_top_of_heap(void)
{
    /* Left to itself, malloc raises its thresholds as the other ways free large buffers. */
    CHECK(mallopt(M_TRIM_THRESHOLD, 128 * KiB));
    for (size_t i = 0; i < COUNT(pieces); i++)
        CHECK(pieces[i] = malloc(SIZE));
    return pieces[COUNT(pieces) / 2];
}

/* By the time it is freed, later allocations may lie above it, and then only a trim reaches it. */
static void shrink_and_grow_heap(uint8_t *)
{
    for (size_t i = COUNT(pieces); i--;)
        free(pieces[i]);
    malloc_trim(0);
    at_top_of_heap();
}

static const struct way ways[] = {
    {"munmap", mapped, unmap},           {"syscall", mapped, unmap_by_number},
    {"MAP_FIXED", mapped, map_over},     {"mremap from it", mapped, move_away},
    {"mremap to it", mapped, move_over}, {"MADV_DONTNEED", mapped, discard},
    {"shmdt", attached, detach},         {"free", allocated, free_and_allocate},
    {"realloc", allocated, reallocate},  {"a heap's trim", at_top_of_heap, shrink_and_grow_heap},
};

static void deregister(void *mr) { CHECK_EQ(ibv_dereg_mr(mr), 0); }

static struct ibv_mr *register_buffer(struct end *e, uint8_t *buffer, unsigned access)
{
    struct ibv_mr *mr = ibv_reg_mr(e->pd, buffer, SIZE, FULL_ACCESS | access);
    CHECK(mr);
    defer(e->side, deregister, mr);
    return mr;
}

/* Both sides call this. The responder offers `buffer`, from `offset` on, in place of its own. */
static void expose(struct end *e, uint8_t *buffer, size_t offset, unsigned access)
{
    if (e->side->responder) {
        e->mine.rkey = register_buffer(e, buffer, access)->rkey;
        e->mine.address = (uintptr_t)buffer + offset;
    }
    introduce(e);
    warm_up(e, IBV_WR_RDMA_WRITE, 8);
}

static void check_request(struct end *e, struct request r, enum ibv_wc_status status)
{
    meet(e->side);
    if (e->side->requester) {
        POST(e, r);
        expect_at(__FILE__, __LINE__, e->send_cq, r.wr.wr_id, status);
    }
    meet(e->side);
}

/* The middle of a buffer is on a page that it shares with no other. */
#define MIDDLE (SIZE / 2)

CASE(peer_cannot_reach_new_pages, PAIRS, PINNED)
{
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                          IBV_WR_ATOMIC_FETCH_AND_ADD};
    for (size_t i = 0; i < COUNT(ways) * COUNT(opcodes); i++) {
        const struct way *way = &ways[i / COUNT(opcodes)];
        enum ibv_wr_opcode opcode = opcodes[i % COUNT(opcodes)];
        note("%s, opcode %d", way->name, opcode);
        struct end *e = connect_ends(s, OPTIONS());
        uint8_t *buffer = s->responder ? way->get() : NULL;
        expose(e, buffer, MIDDLE, 0);
        if (s->responder) {
            way->give_up(buffer);
            fill(buffer + MIDDLE, 8, 1);
        }
        struct request r = request(e, opcode, 1, 8);
        if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
            r.wr.wr.atomic.compare_add = 1;
        check_request(e, r, IBV_WC_REM_ACCESS_ERR);
        if (s->responder)
            CHECK_FILLED(buffer + MIDDLE, 8, 1);
        CHECK(is_zero(e->local, 8));
    }
}

CASE(own_requests_cannot_reach_new_pages, PAIRS, PINNED)
{
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
    for (size_t i = 0; i < COUNT(opcodes); i++) {
        note("opcode %d", opcodes[i]);
        struct end *e = connect_ends(s, OPTIONS(.size = SIZE));
        warm_up(e, opcodes[i], 8);
        RECEIVE(e, 1, 0, 8);
        unmap(e->local);
        fill(e->local, 8, 1);
        check_request(e, request(e, opcodes[i], 1, 8), IBV_WC_LOC_PROT_ERR);
        CHECK_FILLED(e->local, 8, 1);
        CHECK(is_zero(e->exposed, 8));
    }
}

CASE(receive_cannot_reach_new_pages, PAIRS, PINNED)
{
    struct end *e = connect_ends(s, OPTIONS(.size = SIZE));
    warm_up(e, IBV_WR_SEND, 8);
    RECEIVE(e, 1, 0, 8);
    discard(e->exposed);
    fill(e->local, 8, 1);
    check_request(e, request(e, IBV_WR_SEND, 1, 8), IBV_WC_REM_OP_ERR);
    if (s->responder)
        EXPECT(e->recv_cq, 1, LOC_PROT_ERR);
    CHECK(is_zero(e->exposed, 8));
}

CASE(pages_that_remain_go_on_working, PAIRS)
{
    struct end *e = connect_ends(s, OPTIONS());
    uint8_t *buffer = map_buffer(2 * SIZE);
    expose(e, buffer, MIDDLE, 0);
    CHECK_EQ(munmap(buffer + SIZE, SIZE), 0);
    /* It grows in place, unless the other side's thread has just taken the room. */
    mremap(buffer, SIZE, 2 * SIZE, 0);
    CHECK_FAILS(munmap(buffer + 1, SIZE), -1, EINVAL);
    CHECK(mmap(buffer, SIZE, READ_WRITE, MAP_PRIVATE | MAP_FIXED, -1, 0) == MAP_FAILED);
    CHECK_EQ(madvise(buffer, SIZE, MADV_FREE), 0);
    CHECK_EQ(munmap(buffer + MIDDLE - PAGE, PAGE), 0);
    CHECK_EQ(madvise(buffer + MIDDLE + PAGE, PAGE, MADV_DONTNEED), 0);
    fill(e->local, PAGE, 1);
    check_request(e, request(e, IBV_WR_RDMA_WRITE, 1, PAGE), IBV_WC_SUCCESS);
    if (s->responder)
        CHECK_FILLED(buffer + MIDDLE, PAGE, 1);
}

CASE(discard_that_fails_halfway_takes_the_first_pages, PAIRS, PINNED)
{
    struct end *e = connect_ends(s, OPTIONS());
    uint8_t *buffer = mapped();
    expose(e, buffer, MIDDLE, 0);
    CHECK_EQ(mlock(buffer + MIDDLE, PAGE), 0);
    CHECK_FAILS(madvise(buffer, SIZE, MADV_DONTNEED), -1, EINVAL);
    check_request(e, request(e, IBV_WR_RDMA_WRITE, 1, 8), IBV_WC_SUCCESS);
    e->peer.address -= PAGE;
    check_request(e, request(e, IBV_WR_RDMA_WRITE, 1, 8), IBV_WC_REM_ACCESS_ERR);
}

CASE(shared_file_keeps_its_pages, PAIRS)
{
    struct end *e = connect_ends(s, OPTIONS());
    int file = memfd_create("test", MFD_CLOEXEC);
    CHECK_EQ(ftruncate(file, SIZE), 0);
    uint8_t *buffer = mmap(NULL, SIZE, READ_WRITE, MAP_SHARED, file, 0);
    expose(e, buffer, MIDDLE, 0);
    for (int round = 0; round < 2; round++) {
        if (round == 0)
            discard(buffer);
        else
            CHECK(mmap(buffer, SIZE, READ_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == buffer);
        fill(e->local, 8, round);
        check_request(e, request(e, IBV_WR_RDMA_WRITE, 1, 8), IBV_WC_SUCCESS);
        if (s->responder)
            CHECK_FILLED(buffer + MIDDLE, 8, round);
    }
    close(file);
}

static uint8_t *map_new_file(void *address)
{
    char name[] = "/var/tmp/unmapping-XXXXXX";
    int file = mkstemp(name);
    CHECK(file >= 0 && !unlink(name) && !ftruncate(file, SIZE));
    uint8_t *buffer =
        mmap(address, SIZE, READ_WRITE, MAP_SHARED | (address ? MAP_FIXED : 0), file, 0);
    CHECK(buffer != MAP_FAILED && !close(file));
    return buffer;
}

CASE(deleted_file_is_not_taken_for_the_next, PROCESSES, .rxe_differs = "writes to the pinned pages")
{
    struct end *e = connect_ends(s, OPTIONS());
    uint8_t *buffer = map_new_file(NULL);
    expose(e, buffer, MIDDLE, 0);
    map_over(buffer);
    map_new_file(buffer);
    fill(e->local, 8, 1);
    check_request(e, request(e, IBV_WR_RDMA_WRITE, 1, 8), IBV_WC_REM_ACCESS_ERR);
    CHECK(is_zero(buffer, SIZE));
}

CASE(on_demand_region_follows_new_pages, PAIRS, .rxe_differs = "has no on-demand paging")
{
    struct end *e = connect_ends(s, OPTIONS());
    uint8_t *buffer = mapped();
    expose(e, buffer, 0, IBV_ACCESS_ON_DEMAND);
    map_over(buffer);
    fill(e->local, 8, 1);
    check_request(e, request(e, IBV_WR_RDMA_WRITE, 1, 8), IBV_WC_SUCCESS);
    if (s->responder)
        CHECK_FILLED(buffer, 8, 1);
}

static int write_to_trimmed_heap(void *argument)
{
    struct end *e = argument;
    /* It leaves a gap for what the registration allocates, which would hold the heap's top. */
    uint8_t *volatile spacer = malloc(SIZE), *buffer = at_top_of_heap();
    free(spacer);
    e->peer.rkey = register_buffer(e, buffer, 0)->rkey;
    e->peer.address = (uintptr_t)buffer + MIDDLE;
    for (size_t i = COUNT(pieces); i--;)
        free(pieces[i]);
    at_top_of_heap();
    return try_post(e, request(e, IBV_WR_RDMA_WRITE, 1, 8));
}

/* A thread's heap is trimmed by other calls than the main thread's. */
CASE(threads_heap_is_watched_too, ALONE, PINNED)
{
    struct end *e = connect_ends(s, OPTIONS());
    CHECK_EQ(finish_background(start_background(write_to_trimmed_heap, e)), 0);
    EXPECT_EVENT(e, QP_ACCESS_ERR, e->qp);
}

CASE(empty_region_must_begin_inside_a_page, ALONE)
{
    struct end *e = open_end(s, OPTIONS());
    CHECK_FAILS(ibv_reg_mr(e->pd, e->exposed, 0, FULL_ACCESS), NULL, EINVAL);
    struct ibv_mr *mr = ibv_reg_mr(e->pd, e->exposed + 16, 0, FULL_ACCESS);
    CHECK(mr);
    CHECK_EQ(ibv_dereg_mr(mr), 0);
}
