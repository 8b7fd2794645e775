/* Deregisters a request's buffer before its completion. Run it with `--strict`. */
#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    NEED(!post(&l.client, request(&l, IBV_WR_RDMA_WRITE), sge_of(&l.client, 8)));
    replace_buffer(&l.client, BUFFER_SIZE, 0);
    await_completion(&l.client);
    close_loopback(&l);
}
