/* Sends inline on a QP that has asked for no room for that. */
#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    struct ibv_send_wr wr = request(&l, IBV_WR_RDMA_WRITE);
    wr.send_flags |= IBV_SEND_INLINE;
    printf("errno %d\n", post(&l.client, wr, sge_of(&l.client, 16)));
    close_loopback(&l);
}
