/* The buffer is filled again before its request has completed. Run it with `--strict`. */
#include <string.h>

#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    strcpy(l.client.mr->addr, "first");
    NEED(!post(&l.client, request(&l, IBV_WR_RDMA_WRITE), sge_of(&l.client, 8)));
    strcpy(l.client.mr->addr, "second");
    await_completion(&l.client);
    puts(l.server.mr->addr);
    close_loopback(&l);
}
