/* Acknowledges an event that its CQ never had. */
#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    ibv_ack_cq_events(l.client.cq, 1);
    close_loopback(&l);
}
