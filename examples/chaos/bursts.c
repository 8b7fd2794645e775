/* Lets more requests be outstanding than its CQ holds, since it polls as it goes. */
#include "chaos.h"

#define REQUESTS 100

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback l = connect_loopback();
    int window = fixed ? l.client.cq->cqe : DEPTH;
    double deadline = now() + 5;
    for (int posted = 0, done = 0; done < REQUESTS;) {
        struct ibv_wc wc[DEPTH];
        if (posted < REQUESTS && posted - done < window) {
            start(&l, IBV_WR_RDMA_WRITE, 8);
            posted++;
        }
        done += ibv_poll_cq(l.client.cq, DEPTH, wc);
        CHECK(now() < deadline);
    }
    close_loopback(&l);
}
