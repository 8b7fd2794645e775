/* Knows a flushed receive by its opcode. */
#include "chaos.h"

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback l = connect_loopback();
    struct ibv_wc wc = {0};
    receive(&l.server, 8);
    NEED(!move(&l.server, IBV_QPS_ERR, IBV_QP_STATE) && completes_within(&l.server, 5, &wc));
    int is_receive = fixed ? wc.wr_id == 8 : wc.opcode == IBV_WC_RECV;
    CHECK(is_receive);
    close_loopback(&l);
}
