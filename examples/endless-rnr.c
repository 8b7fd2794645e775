/* Retries for ever, while the peer takes seconds to post its receive. */
#include "loopback.h"

#include <unistd.h>

int main(void)
{
    struct loopback l = open_loopback(IBV_QPT_RC);
    l.client.attr.rnr_retry = 7;
    connect_end(&l.client);
    connect_end(&l.server);
    NEED(!post(&l.client, request(&l, IBV_WR_SEND), sge_of(&l.client, 8)));
    sleep(5);
    receive(&l.server, 8);
    await_completion(&l.client);
    close_loopback(&l);
}
