/* Reads one event for each edge-triggered wake-up, and so hangs. Run it with `--timeout 2s`. */
#include <sys/epoll.h>

#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    struct epoll_event wanted = {EPOLLIN | EPOLLET};
    int epoll = epoll_create1(0);
    NEED(!epoll_ctl(epoll, EPOLL_CTL_ADD, l.context->async_fd, &wanted));
    l.client.attr.en_sqd_async_notify = l.server.attr.en_sqd_async_notify = 1;
    NEED(!move(&l.client, IBV_QPS_SQD, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
    NEED(!move(&l.server, IBV_QPS_SQD, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
    for (int drained = 0; drained < 2; drained++) {
        struct ibv_async_event event;
        NEED(epoll_wait(epoll, &wanted, 1, -1) == 1 && !ibv_get_async_event(l.context, &event));
        ibv_ack_async_event(&event);
    }
    close_loopback(&l);
}
