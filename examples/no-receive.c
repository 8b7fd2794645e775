/* Sends before the peer has posted a receive. */
#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    NEED(!post(&l.client, request(&l, IBV_WR_SEND), sge_of(&l.client, 8)));
    await_completion(&l.client);
    close_loopback(&l);
}
