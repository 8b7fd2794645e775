/* Registration, and what may touch memory once its owner has taken it back. */
#include "end.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#define PAGE 4096

CASE(region_describes_itself, ALONE)
{
    struct end *e = open_end(s, OPTIONS());
    struct ibv_mr *mr =
        ibv_reg_mr(e->pd, e->local + 3, 5000, FULL_ACCESS | IBV_ACCESS_RELAXED_ORDERING);
    CHECK(mr && mr->context == e->context && mr->pd == e->pd);
    CHECK(mr->addr == e->local + 3 && mr->length == 5000);
    CHECK(mr->lkey != e->local_mr->lkey && mr->rkey != e->exposed_mr->rkey);
    CHECK_EQ(ibv_dereg_mr(mr), 0);
}

CASE(remote_writes_need_local_write, ALONE)
{
    struct end *e = open_end(s, OPTIONS());
    CHECK_FAILS(ibv_reg_mr(e->pd, e->local, 8, IBV_ACCESS_REMOTE_WRITE), NULL, EINVAL);
    CHECK_FAILS(ibv_reg_mr(e->pd, e->local, 8, IBV_ACCESS_REMOTE_ATOMIC), NULL, EINVAL);
    CHECK_FAILS(ibv_reg_mr(e->pd, e->local, 8, 1 << 15), NULL, EINVAL);
    CHECK_FAILS(ibv_reg_mr(e->pd, e->local, SIZE_MAX, 0), NULL, EINVAL);
}

CASE(registration_checks_every_page, ALONE)
{
    struct end *e = open_end(s, OPTIONS());
    uint8_t *pages = map_buffer(3 * PAGE);
    CHECK_EQ(mprotect(pages + PAGE, PAGE, PROT_READ), 0);
    CHECK_FAILS(ibv_reg_mr(e->pd, pages, 3 * PAGE, IBV_ACCESS_LOCAL_WRITE), NULL, EFAULT);
    struct ibv_mr *mr = ibv_reg_mr(e->pd, pages, 3 * PAGE, IBV_ACCESS_REMOTE_READ);
    CHECK(mr);
    CHECK_EQ(ibv_dereg_mr(mr), 0);
    CHECK_EQ(munmap(pages + PAGE, PAGE), 0);
    CHECK_FAILS(ibv_reg_mr(e->pd, pages, 3 * PAGE, 0), NULL, EFAULT);
    CHECK_FAILS(ibv_reg_mr(e->pd, pages, PAGE + 1, 0), NULL, EFAULT);
    CHECK_FAILS(ibv_reg_mr(e->pd, NULL, PAGE, 0), NULL, EFAULT);
}

static void deregister(struct end *e)
{
    CHECK_EQ(ibv_dereg_mr(e->exposed_mr), 0);
    e->exposed_mr = NULL;
}

static void replace_pages(struct end *e)
{
    int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
    CHECK(mmap(e->exposed, e->options.size, PROT_READ | PROT_WRITE, flags, -1, 0) == e->exposed);
}

static void enter_err(struct end *e) { move_to(e, IBV_QPS_ERR); }
static void enter_reset(struct end *e) { move_to(e, IBV_QPS_RESET); }

static void destroy_qp(struct end *e)
{
    CHECK_EQ(ibv_destroy_qp(e->qp), 0);
    e->qp = NULL;
}

/* Interrupts a stream of large messages. No byte of it may land once `revoke` has returned. */
static void check_revoked(struct side *s, enum ibv_wr_opcode opcode, void (*revoke)(struct end *),
                          int rounds)
{
    const size_t size = 2 * MiB;
    for (int round = 0; round < rounds; round++) {
        note("round %d", round);
        struct end *e = connect_ends(s, OPTIONS(.size = size, .depth = 128));
        warm_up(e, opcode, size);
        for (int n = 0; s->responder && opcode == IBV_WR_SEND && n < 128; n++)
            RECEIVE(e, n, 0, size);
        meet(s);
        if (s->requester) {
            memset(e->local, 0xff, size);
            /* The responder's next meet() makes the socket readable. */
            for (struct ibv_wc wc; !readable_within(s->socket, 0);) {
                int result = try_post(e, request(e, opcode, 1, size));
                CHECK(result == 0 || result == ENOMEM);
                CHECK(ibv_poll_cq(e->send_cq, 1, &wc) >= 0);
            }
        } else {
            AWAIT(((volatile uint8_t *)e->exposed)[0]);
            sleep_ms(0.1 * round);
            revoke(e);
            /* From the end, to meet a copy that is still working towards it. */
            for (size_t offset = size; offset; offset -= PAGE)
                memset(e->exposed + offset - PAGE, 0, PAGE);
            sleep_ms(QUIET_MS);
            CHECK(is_zero(e->exposed, size));
        }
        meet(s);
        if (s->requester)
            enter_reset(e);
    }
}

CASE(no_write_lands_after_dereg, PAIRS) { check_revoked(s, IBV_WR_RDMA_WRITE, deregister, 6); }
CASE(no_write_lands_after_err, PAIRS) { check_revoked(s, IBV_WR_RDMA_WRITE, enter_err, 6); }
CASE(no_write_lands_after_reset, PAIRS) { check_revoked(s, IBV_WR_RDMA_WRITE, enter_reset, 3); }
CASE(no_write_lands_after_destroy, PAIRS) { check_revoked(s, IBV_WR_RDMA_WRITE, destroy_qp, 3); }
CASE(no_write_lands_in_new_pages, PAIRS) { check_revoked(s, IBV_WR_RDMA_WRITE, replace_pages, 6); }
CASE(no_send_lands_in_new_pages, PAIRS) { check_revoked(s, IBV_WR_SEND, replace_pages, 3); }
CASE(no_send_lands_after_dereg, PAIRS) { check_revoked(s, IBV_WR_SEND, deregister, 3); }
CASE(no_send_lands_after_err, PAIRS) { check_revoked(s, IBV_WR_SEND, enter_err, 3); }

static void take_away(uint8_t *start, size_t size)
{
    CHECK_EQ(mprotect(start, size, PROT_NONE), 0);
}

static void check_protected(struct side *s, bool at_requester)
{
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                          IBV_WR_ATOMIC_FETCH_AND_ADD};
    for (int variant = 0; variant < 7; variant++) {
        enum ibv_wr_opcode opcode = opcodes[variant / 2];
        size_t size = variant % 2 ? 256 * KiB : 8, last_page = (size - 1) / PAGE * PAGE;
        note("opcode %d, %zu bytes", opcode, size);
        struct end *e = connect_ends(s, OPTIONS(.size = 256 * KiB));
        warm_up(e, opcode, size);
        take_away((at_requester ? e->local : e->exposed) + last_page, PAGE);
        RECEIVE(e, 1, 0, size);
        meet(s);
        if (s->requester) {
            POST(e, request(e, opcode, 1, size));
            enum ibv_wc_status remote =
                opcode == IBV_WR_SEND ? IBV_WC_REM_OP_ERR : IBV_WC_REM_ACCESS_ERR;
            expect_at(__FILE__, __LINE__, e->send_cq, 1,
                      at_requester ? IBV_WC_LOC_PROT_ERR : remote);
        }
        meet(s);
    }
}

CASE(protected_local_buffer_is_an_error, PAIRS, .rxe_differs = "keeps the pages pinned")
{
    check_protected(s, true);
}
CASE(protected_remote_buffer_is_an_error, PAIRS, .rxe_differs = "keeps the pages pinned")
{
    check_protected(s, false);
}

static sigjmp_buf after_fault;

static void on_fault(int signal) { siglongjmp(after_fault, signal); }

CASE(programs_own_faults_reach_its_handler, ALONE)
{
    CHECK_EQ(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_fault}, NULL), 0);
    struct end *e = connect_ends(s, OPTIONS());
    check_traffic(e);
    take_away(e->local, PAGE);
    if (!sigsetjmp(after_fault, true)) {
        *(volatile uint8_t *)e->local = 1;
        FAIL("the store did not fault");
    }
}
