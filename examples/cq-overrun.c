/* Has more requests outstanding than its CQ can hold. */
#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    for (int i = 0; i < DEPTH; i++)
        NEED(!post(&l.client, request(&l, IBV_WR_RDMA_WRITE), sge_of(&l.client, 8)));
    struct ibv_async_event event;
    NEED(!ibv_get_async_event(l.context, &event));
    printf("event %d\n", event.event_type);
    ibv_ack_async_event(&event);
    close_loopback(&l);
}
