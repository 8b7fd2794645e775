/* Posts a receive just after the message has been sent, with no RNR retries. */
#include "chaos.h"

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback l = open_loopback(IBV_QPT_RC);
    l.client.attr.rnr_retry = l.server.attr.rnr_retry = 0;
    connect_end(&l.client);
    connect_end(&l.server);
    if (fixed)
        receive(&l.server, 8);
    start(&l, IBV_WR_SEND, 8);
    if (!fixed)
        receive(&l.server, 8);
    complete(&l.client);
    complete(&l.server);
    close_loopback(&l);
}
