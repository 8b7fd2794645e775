/* Tells the reader that a WRITE is there as soon as it is posted. */
#include "chaos.h"

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback l = connect_loopback();
    for (char round = 1; round <= 20; round++) {
        bytes_of(&l.client)[0] = round;
        start(&l, IBV_WR_RDMA_WRITE, 8);
        if (fixed)
            complete(&l.client);
        usleep(300); /* the news travels over a socket */
        CHECK(bytes_of(&l.server)[0] == round);
        if (!fixed)
            complete(&l.client);
    }
    close_loopback(&l);
}
