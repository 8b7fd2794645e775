/* The rarer kinds of region: changed, null, zero-based, on demand, and in device memory. */
#include "cm.h"
#include "end.h"

#include <sys/mman.h>
#include <unistd.h>

static void deregister(void *mr) { CHECK_EQ(ibv_dereg_mr(mr), 0); }

static struct ibv_mr *kept(struct side *s, struct ibv_mr *mr)
{
    CHECK(mr);
    defer(s, deregister, mr);
    return mr;
}

/* The requester aims at the responder's `address` and `rkey`. */
static void reach(struct end *e, enum ibv_wr_opcode opcode, uint64_t address, uint32_t rkey,
                  size_t length, enum ibv_wc_status status)
{
    struct card mine = {.address = address, .rkey = rkey}, theirs;
    trade(e->side, &mine, &theirs, sizeof mine);
    if (e->side->requester) {
        struct request r = request(e, opcode, 1, length);
        aim(&r, theirs.address, theirs.rkey);
        POST(e, r);
        expect_at(__FILE__, __LINE__, e->send_cq, 1, status);
    }
    meet(e->side);
}

static void write_to(struct end *e, void *address, uint32_t rkey, enum ibv_wc_status status)
{
    fill(e->local, 3000, 1);
    reach(e, IBV_WR_RDMA_WRITE, (uintptr_t)address, rkey, 3000, status);
}

CASE(reregistering_keeps_the_key_and_changes_what_it_opens, PAIRS, .rxe_differs = "cannot move one")
{
    for (int change = IBV_REREG_MR_CHANGE_TRANSLATION; change <= IBV_REREG_MR_CHANGE_ACCESS;
         change *= 2) {
        note("change %d", change);
        struct end *e = connect_ends(s, OPTIONS());
        struct ibv_mr *mr = e->exposed_mr;
        struct ibv_pd *other = ibv_alloc_pd(e->context);
        uint32_t rkey = mr->rkey;
        uint8_t *half = e->exposed + 32 * KiB;
        warm_up(e, IBV_WR_RDMA_WRITE, 3000);
        meet(s);
        CHECK_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, NULL, 8, 0),
                 IBV_REREG_MR_ERR_INPUT);
        write_to(e, e->exposed, rkey, IBV_WC_SUCCESS);
        int access = change == IBV_REREG_MR_CHANGE_ACCESS ? IBV_ACCESS_REMOTE_READ : 0;
        CHECK_EQ(ibv_rereg_mr(mr, change, other, half, 4096, access), 0);
        CHECK_EQ(mr->rkey, rkey);
        if (change == IBV_REREG_MR_CHANGE_TRANSLATION) {
            CHECK(mr->addr == half && mr->length == 4096);
            write_to(e, half, rkey, IBV_WC_SUCCESS);
        }
        write_to(e, e->exposed, rkey, IBV_WC_REM_ACCESS_ERR);
        if (change == IBV_REREG_MR_CHANGE_PD) {
            CHECK_EQ(ibv_dealloc_pd(other), EBUSY);
            CHECK_EQ(ibv_rereg_mr(mr, change, e->pd, NULL, 0, 0), 0);
        }
        CHECK_EQ(ibv_dealloc_pd(other), 0);
    }
}

CASE(zero_based, EVERYWHERE, .rxe_differs = "ignores the flag")
{
    struct end *e = connect_ends(s, OPTIONS());
    struct ibv_mr *mr =
        kept(s, ibv_reg_mr(e->pd, e->exposed + 7, 4000, FULL_ACCESS | IBV_ACCESS_ZERO_BASED));
    write_to(e, (void *)10, mr->rkey, IBV_WC_SUCCESS);
    if (s->responder)
        CHECK_FILLED(e->exposed + 17, 3000, 1);
}

CASE(the_null_region_gives_zeros_and_discards, EVERYWHERE, .rxe_differs = "has none")
{
    const size_t size = 300 * KiB;
    struct end *e = connect_ends(s, OPTIONS(.size = size));
    struct ibv_sge nowhere = {12345, size, kept(s, ibv_alloc_null_mr(e->pd))->lkey};
    struct ibv_sge tail_only[] = {{0, 10000, nowhere.lkey}, exposed_sge(e, 0, 100)};
    fill(e->exposed, size, 1);
    fill(e->local + 10000, 100, 2);
    if (s->responder)
        CHECK_EQ(try_receive(e, 9, tail_only, 2), 0);
    meet(s);
    for (int id = 0; s->requester && id < 3; id++) {
        struct request r = request(e,
                                   id == 0   ? IBV_WR_RDMA_READ
                                   : id == 1 ? IBV_WR_RDMA_WRITE
                                             : IBV_WR_SEND,
                                   id, 10100);
        if (id < 2)
            r.sge[0] = nowhere;
        POST(e, r);
        EXPECT(e->send_cq, id, SUCCESS);
    }
    if (s->responder) {
        CHECK_EQ(EXPECT(e->recv_cq, 9, SUCCESS).byte_len, 10100);
        CHECK_FILLED(e->exposed, 100, 2);
        CHECK(is_zero(e->exposed + 100, size - 100));
    }
}

static bool is_resident(void *page)
{
    unsigned char resident;
    CHECK_EQ(mincore(page, 4096, &resident), 0);
    return resident & 1;
}

CASE(on_demand_follows_the_mappings, PAIRS, .rxe_differs = "has no on-demand paging")
{
    for (int implicit = 0; implicit < 2; implicit++) {
        struct end *e = connect_ends(s, OPTIONS());
        uint8_t *pages = map_buffer(8192);
        int access = FULL_ACCESS | IBV_ACCESS_ON_DEMAND,
            flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        CHECK_EQ(mprotect(pages, 8192, PROT_NONE), 0);
        struct ibv_mr *mr =
            kept(s, ibv_reg_mr(e->pd, implicit ? NULL : pages, implicit ? SIZE_MAX : 8192, access));
        CHECK(mmap(pages, 4096, PROT_READ | PROT_WRITE, flags, -1, 0) == pages);
        write_to(e, pages, mr->rkey, IBV_WC_SUCCESS);
        if (s->responder)
            CHECK_FILLED(pages, 3000, 1);
        write_to(e, pages + 4096, mr->rkey, IBV_WC_REM_ACCESS_ERR);
    }
}

CASE(advice_brings_pages_in, ALONE, .rxe_differs = "has no on-demand paging")
{
    struct end *e = open_end(s, OPTIONS());
    struct ibv_mr *mr =
        kept(s, ibv_reg_mr(e->pd, e->exposed, 16384, FULL_ACCESS | IBV_ACCESS_ON_DEMAND));
    struct ibv_sge part = {(uintptr_t)e->exposed + 4100, 100, mr->lkey};
    CHECK_EQ(ibv_advise_mr(e->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, 0, &part, 1), 0);
    CHECK(!is_resident(e->exposed + 4096));
    CHECK_EQ(ibv_advise_mr(e->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH,
                           &part, 1),
             0);
    CHECK(is_resident(e->exposed + 4096));
    part.length = 16384;
    CHECK_EQ(ibv_advise_mr(e->pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &part, 1), EFAULT);
    part = exposed_sge(e, 0, 8);
    CHECK_EQ(ibv_advise_mr(e->pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &part, 1), EFAULT);
}

CASE(any_kind_of_mapping_works_and_registering_touches_none, EVERYWHERE,
     .not_on_rxe = "pins it all")
{
    const size_t huge = (size_t)64 << 30;
    struct end *e = connect_ends(s, OPTIONS());
    int file = memfd_create("region", MFD_CLOEXEC), both = PROT_READ | PROT_WRITE;
    CHECK(file >= 0 && ftruncate(file, 4096) == 0);
    uint8_t stack[4096];
    struct {
        uint8_t *start;
        size_t size;
    } kinds[] = {
        {stack, sizeof stack},
        {mmap(NULL, 4096, both, MAP_SHARED, file, 0), 4096},
        {mmap(NULL, 4096, both, MAP_PRIVATE, file, 0), 4096},
        {mmap(NULL, 4096, both, MAP_SHARED | MAP_ANONYMOUS, -1, 0), 4096},
        {mmap(NULL, huge, both, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0), huge},
    };
    for (size_t i = 0; i < COUNT(kinds); i++) {
        note("kind %zu", i);
        uint8_t *last = kinds[i].start + kinds[i].size - 4096;
        struct ibv_mr *mr = ibv_reg_mr(e->pd, kinds[i].start, kinds[i].size, FULL_ACCESS);
        CHECK(mr && (kinds[i].size != huge || !is_resident(last)));
        write_to(e, last, mr->rkey, IBV_WC_SUCCESS);
        if (s->responder)
            CHECK_FILLED(last, 3000, 1);
        deregister(mr);
    }
    close(file);
}

CASE(device_memory_carries_traffic, PAIRS, .rxe_differs = "has none")
{
    struct end *e = connect_ends(s, OPTIONS());
    struct ibv_dm *dm = ibv_alloc_dm(e->context, &(struct ibv_alloc_dm_attr){8192});
    CHECK(dm);
    CHECK_FAILS(ibv_reg_dm_mr(e->pd, dm, 0, 8, FULL_ACCESS), NULL, EINVAL);
    CHECK_FAILS(ibv_reg_dm_mr(e->pd, dm, 8190, 8, IBV_ACCESS_ZERO_BASED), NULL, EFAULT);
    struct ibv_mr *mr = ibv_reg_dm_mr(e->pd, dm, 1024, 4096, FULL_ACCESS | IBV_ACCESS_ZERO_BASED);
    CHECK(mr);
    write_to(e, (void *)16, mr->rkey, IBV_WC_SUCCESS);
    if (s->responder) {
        CHECK_EQ(ibv_memcpy_from_dm(e->exposed, dm, 1040, 3000), 0);
        CHECK_FILLED(e->exposed, 3000, 1);
        fill(e->exposed, 400, 2);
        CHECK_EQ(ibv_memcpy_to_dm(dm, 1024, e->exposed, 400), 0);
    }
    reach(e, IBV_WR_RDMA_READ, 0, mr->rkey, 400, IBV_WC_SUCCESS);
    if (s->requester)
        CHECK_FILLED(e->local, 400, 2);
    CHECK_EQ(ibv_memcpy_to_dm(dm, 2, e->local, 4), EINVAL);
    CHECK_EQ(ibv_memcpy_to_dm(dm, 8192, e->local, 4), EFAULT);
    CHECK_EQ(ibv_free_dm(dm), EBUSY);
    deregister(mr);
    CHECK_EQ(ibv_free_dm(dm), 0);
}

CASE(device_memory_runs_out_and_comes_back, ALONE, .rxe_differs = "has none")
{
    struct end *e = open_end(s, OPTIONS());
    struct ibv_device_attr_ex attr;
    CHECK_EQ(ibv_query_device_ex(e->context, NULL, &attr), 0);
    for (int round = 0; round < 2; round++) {
        struct ibv_dm *all =
            ibv_alloc_dm(e->context, &(struct ibv_alloc_dm_attr){attr.max_dm_size});
        CHECK(all);
        CHECK_FAILS(ibv_alloc_dm(e->context, &(struct ibv_alloc_dm_attr){4}), NULL, ENOMEM);
        CHECK_EQ(ibv_free_dm(all), 0);
    }
}

CASE(a_buffer_of_the_library, ALONE, NEWER_THAN_RXE)
{
    uint8_t *(*allocate)(struct ibv_pd *, size_t, void **) = newer_call("ibv_alloc_buf");
    struct ibv_mr *(*enrol)(struct ibv_pd *, void *, void *, size_t, int) =
        newer_call("ibv_reg_buf_mr");
    void (*release)(void *) = newer_call("ibv_free_buf");
    struct end *e = connect_ends(s, OPTIONS());
    void *buffer;
    CHECK_FAILS(allocate(e->pd, 0, &buffer), NULL, EINVAL);
    uint8_t *bytes = allocate(e->pd, 1000, &buffer);
    CHECK(bytes && (uintptr_t)bytes % 4096 == 0);
    CHECK_FAILS(enrol(e->pd, buffer, bytes + 100, 901, FULL_ACCESS), NULL, EINVAL);
    struct ibv_mr *mr = enrol(e->pd, buffer, bytes + 100, 900, FULL_ACCESS);
    CHECK(mr);
    struct request r = request(e, IBV_WR_RDMA_WRITE, 1, 900);
    aim(&r, (uintptr_t)mr->addr, mr->rkey);
    fill(e->local, 900, 1);
    POST(e, r);
    EXPECT(e->send_cq, 1, SUCCESS);
    CHECK_FILLED(bytes + 100, 900, 1);
    CHECK_EQ(ibv_dereg_mr(mr), 0);
    release(buffer);
}
