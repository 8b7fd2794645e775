/* Sends each unreliable message once. */
#include "chaos.h"

static void connect_unreliably(struct end *end)
{
    NEED(!move(end, IBV_QPS_INIT, INIT_MASK));
    NEED(!move(end, IBV_QPS_RTR, RTR_MASK & ~(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)));
    NEED(!move(end, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback l = open_loopback(IBV_QPT_UC);
    connect_unreliably(&l.client);
    connect_unreliably(&l.server);
    for (int message = 0; message < 20; message++) {
        struct ibv_wc wc;
        int has_arrived;
        receive(&l.server, 8);
        do {
            start(&l, IBV_WR_SEND, 8);
            complete(&l.client);
            has_arrived = completes_within(&l.server, 0.2, &wc);
        } while (fixed && !has_arrived);
        CHECK(has_arrived);
    }
    close_loopback(&l);
}
