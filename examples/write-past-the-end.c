/* Writes one byte too far. */
#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    struct ibv_send_wr write = request(&l, IBV_WR_RDMA_WRITE);
    write.wr.rdma.remote_addr += 1;
    NEED(!post(&l.client, write, sge_of(&l.client, BUFFER_SIZE)));
    await_completion(&l.client);
    close_loopback(&l);
}
