/* Sends before the peer has reached RTR. */
#include "loopback.h"

int main(void)
{
    struct loopback l = open_loopback(IBV_QPT_RC);
    connect_end(&l.client);
    NEED(!move(&l.server, IBV_QPS_INIT, INIT_MASK));
    NEED(!post(&l.client, request(&l, IBV_WR_RDMA_WRITE), sge_of(&l.client, 8)));
    await_completion(&l.client);
    close_loopback(&l);
}
