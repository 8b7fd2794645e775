/* Asks for a path MTU of 4096, on an Ethernet that carries 1,500 bytes. */
#include "loopback.h"

int main(void)
{
    struct loopback l = open_loopback(IBV_QPT_RC);
    l.client.attr.path_mtu = l.server.attr.path_mtu = IBV_MTU_4096;
    connect_end(&l.client);
    connect_end(&l.server);
    replace_buffer(&l.client, 4096, 0);
    replace_buffer(&l.server, 4096, IBV_ACCESS_REMOTE_WRITE);
    NEED(!post(&l.client, request(&l, IBV_WR_RDMA_WRITE), sge_of(&l.client, 4096)));
    await_completion(&l.client);
    close_loopback(&l);
}
