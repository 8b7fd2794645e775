/* Sends from a region that has been deregistered. */
#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    struct ibv_mr *brief = ibv_reg_mr(l.pd, l.client.mr->addr, 8, 0);
    struct ibv_sge sge = {(uintptr_t)brief->addr, 8, brief->lkey};
    NEED(!ibv_dereg_mr(brief));
    NEED(!post(&l.client, request(&l, IBV_WR_SEND), sge));
    await_completion(&l.client);
    close_loopback(&l);
}
