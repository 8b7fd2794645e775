/* Destroys a QP, and then waits for a completion that went with it. Run it with `--strict`. */
#include <time.h>
#include <unistd.h>

#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    struct ibv_wc wc;
    int polled = 0;
    NEED(!post(&l.client, request(&l, IBV_WR_RDMA_WRITE), sge_of(&l.client, 8)));
    NEED(!ibv_destroy_qp(l.client.qp));
    for (time_t start = time(NULL); !polled && time(NULL) - start < 5; usleep(10000))
        polled = ibv_poll_cq(l.client.cq, 1, &wc);
    printf("%d completions\n", polled);
    NEED(!ibv_destroy_cq(l.client.cq) && !ibv_dereg_mr(l.client.mr));
    close_end(&l.server);
    NEED(!ibv_dealloc_pd(l.pd) && !ibv_close_device(l.context));
}
