/* Allows a READ less time than its QP has for retries. */
#include "chaos.h"

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback l = connect_loopback();
    struct ibv_wc wc;
    replace_buffer(&l.server, BUFFER_SIZE, IBV_ACCESS_REMOTE_READ);
    start(&l, IBV_WR_RDMA_READ, 8);
    CHECK(completes_within(&l.client, fixed ? 5 : 0.5, &wc));
    close_loopback(&l);
}
