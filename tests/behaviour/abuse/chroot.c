/* A program that has shut itself into an empty folder, where there is no /proc. */
#include "end.h"

#include <stdlib.h>
#include <unistd.h>

#define PAGE 4096

static void enter_empty_folder(void)
{
    char folder[] = "empty-XXXXXX";
    CHECK(mkdtemp(folder) && !chroot(folder) && !chdir("/"));
}

CASE(no_write_lands_after_dereg, PROCESSES)
{
    struct end *first = connect_ends(s, OPTIONS());
    if (s->responder)
        enter_empty_folder();
    for (int round = 0; round < 40; round++) {
        note("round %d", round);
        struct end *e = connect_ends(s, OPTIONS(.context = first->context, .size = MiB));
        warm_up(e, IBV_WR_RDMA_WRITE, MiB);
        if (s->requester) {
            memset(e->local, 0xff, MiB);
            do
                POST(e, request(e, IBV_WR_RDMA_WRITE, 1, MiB));
            while (NEXT_COMPLETION(e->send_cq).status == IBV_WC_SUCCESS);
        } else {
            AWAIT(((volatile uint8_t *)e->exposed)[0]);
            CHECK_EQ(ibv_dereg_mr(e->exposed_mr), 0);
            e->exposed_mr = NULL;
            /* From the end, to meet a copy that is still working towards it. */
            for (size_t end = MiB; end; end -= PAGE)
                e->exposed[end - 1] = 0;
        }
        meet(s);
        for (size_t end = MiB; s->responder && end; end -= PAGE)
            CHECK_EQ(e->exposed[end - 1], 0);
    }
}

CASE(unmapped_memory_is_still_refused, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS());
    enter_empty_folder();
    CHECK_FAILS(ibv_reg_mr(e->pd, (void *)PAGE, PAGE, 0), NULL, EFAULT);
    check_traffic(connect_ends(s, OPTIONS()));
}
