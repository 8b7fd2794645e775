/* Starts at another PSN than the peer expects. */
#include "loopback.h"

int main(void)
{
    struct loopback l = open_loopback(IBV_QPT_RC);
    l.client.attr.sq_psn = 1234;
    connect_end(&l.client);
    connect_end(&l.server);
    NEED(!post(&l.client, request(&l, IBV_WR_RDMA_WRITE), sge_of(&l.client, 8)));
    await_completion(&l.client);
    close_loopback(&l);
}
