/* Deregisters a region that it has deregistered already. */
#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    struct ibv_mr *mr = ibv_reg_mr(l.pd, &l, sizeof l, 0);
    NEED(mr && !ibv_dereg_mr(mr));
    printf("errno %d\n", ibv_dereg_mr(mr));
    close_loopback(&l);
}
