/* Leaves a required bit out of the mask. */
#include "loopback.h"

int main(void)
{
    struct loopback l = open_loopback(IBV_QPT_RC);
    NEED(!move(&l.client, IBV_QPS_INIT, INIT_MASK));
    printf("errno %d\n", move(&l.client, IBV_QPS_RTR, RTR_MASK & ~IBV_QP_MIN_RNR_TIMER));
    close_loopback(&l);
}
