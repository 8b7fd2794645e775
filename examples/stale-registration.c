/* Goes on using a region after free has unmapped its buffer, as a careless registration cache does.
 */
#include "loopback.h"

#include <stdlib.h>

int main(void)
{
    const size_t size = 64 << 20;
    struct loopback l = connect_loopback();
    char *buffer = malloc(size);
    struct ibv_mr *cached = ibv_reg_mr(l.pd, buffer, size, 0);
    struct ibv_sge sge = {(uintptr_t)buffer, 8, cached->lkey};
    free(buffer);
    /* This one has the same address, and other pages. */
    buffer = malloc(size);
    NEED(!post(&l.client, request(&l, IBV_WR_RDMA_WRITE), sge));
    await_completion(&l.client);
    NEED(!ibv_dereg_mr(cached));
    free(buffer);
    close_loopback(&l);
}
