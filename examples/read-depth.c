/* Has two READs in flight to a peer that has room for one. */
#include "loopback.h"

int main(void)
{
    struct loopback l = open_loopback(IBV_QPT_RC);
    l.client.attr.max_rd_atomic = 16;
    connect_end(&l.client);
    connect_end(&l.server);
    replace_buffer(&l.server, BUFFER_SIZE, IBV_ACCESS_REMOTE_READ);
    struct ibv_sge sge = sge_of(&l.client, 8);
    struct ibv_send_wr first = request(&l, IBV_WR_RDMA_READ), second = first;
    second.sg_list = &sge;
    second.num_sge = 1;
    first.next = &second;
    NEED(!post(&l.client, first, sge));
    await_completion(&l.client);
    await_completion(&l.client);
    close_loopback(&l);
}
