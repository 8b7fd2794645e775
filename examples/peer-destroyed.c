/* Sends to a QP that has been destroyed. */
#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    struct ibv_send_wr write = request(&l, IBV_WR_RDMA_WRITE);
    close_end(&l.server);
    l.server = make_end(l.pd, IBV_QPT_RC);
    NEED(!post(&l.client, write, sge_of(&l.client, 8)));
    await_completion(&l.client);
    close_loopback(&l);
}
