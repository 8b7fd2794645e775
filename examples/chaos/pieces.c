/* Takes a WRITE's first byte for a sign of the whole. */
#include "chaos.h"

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback l = connect_loopback();
    for (char round = 1; round <= 100; round++) {
        memset(l.client.mr->addr, round, BUFFER_SIZE);
        start(&l, IBV_WR_RDMA_WRITE, BUFFER_SIZE);
        while (bytes_of(&l.server)[fixed ? BUFFER_SIZE - 1 : 0] != round)
            sched_yield();
        CHECK(bytes_of(&l.server)[BUFFER_SIZE - 2] == round);
        complete(&l.client);
    }
    close_loopback(&l);
}
