/* Closes the device with a CQ left in it. */
#include "loopback.h"

int main(void)
{
    struct loopback l = open_loopback(IBV_QPT_RC);
    NEED(ibv_create_cq(l.context, 100, NULL, NULL, 0));
    close_loopback(&l);
}
