/* Never asks for a completion, so no slot of the send queue is ever freed. */
#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    struct ibv_send_wr write = request(&l, IBV_WR_RDMA_WRITE);
    write.send_flags = 0;
    int error = 0;
    while (!error)
        error = post(&l.client, write, sge_of(&l.client, 8));
    printf("errno %d\n", error);
    close_loopback(&l);
}
