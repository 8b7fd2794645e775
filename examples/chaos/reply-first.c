/* Expects its request to complete before the reply does. */
#include "chaos.h"

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback l = connect_loopback();
    for (int call = 0; call < 20; call++) {
        receive(&l.client, 8);
        receive(&l.server, 8);
        start(&l, IBV_WR_SEND, 8);
        complete(&l.server);
        NEED(!post(&l.server, request(&l, IBV_WR_SEND), sge_of(&l.server, 8)));
        struct ibv_wc first = complete(&l.client);
        CHECK(fixed || first.opcode == IBV_WC_SEND);
        complete(&l.client);
        complete(&l.server);
    }
    close_loopback(&l);
}
