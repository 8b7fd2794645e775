/* Unmaps a buffer that is still registered. */
#include "loopback.h"

#include <sys/mman.h>

int main(void)
{
    struct loopback l = connect_loopback();
    void *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct ibv_mr *mr = ibv_reg_mr(l.pd, page, 4096, 0);
    munmap(page, 4096);
    NEED(!post(&l.client, request(&l, IBV_WR_RDMA_WRITE),
               (struct ibv_sge){(uintptr_t)page, 8, mr->lkey}));
    await_completion(&l.client);
    NEED(!ibv_dereg_mr(mr));
    close_loopback(&l);
}
