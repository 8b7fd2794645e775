/* Reads from a region that was registered only for remote writes. */
#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    NEED(!post(&l.client, request(&l, IBV_WR_RDMA_READ), sge_of(&l.client, 8)));
    await_completion(&l.client);
    close_loopback(&l);
}
