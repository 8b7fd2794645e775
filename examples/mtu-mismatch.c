/* Gives the two ends different path MTUs. */
#include "loopback.h"

int main(void)
{
    struct loopback l = open_loopback(IBV_QPT_RC);
    l.client.attr.path_mtu = IBV_MTU_256;
    connect_end(&l.client);
    connect_end(&l.server);
    NEED(!post(&l.client, request(&l, IBV_WR_RDMA_WRITE), sge_of(&l.client, BUFFER_SIZE)));
    await_completion(&l.client);
    close_loopback(&l);
}
