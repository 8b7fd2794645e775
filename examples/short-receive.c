/* Posts a receive that is shorter than the message. */
#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    receive(&l.server, 64);
    NEED(!post(&l.client, request(&l, IBV_WR_SEND), sge_of(&l.client, 100)));
    await_completion(&l.client);
    close_loopback(&l);
}
