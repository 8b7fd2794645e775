/* Expects a completion for each event. */
#include "chaos.h"

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv), asked = 1, received = 0;
    struct loopback l = connect_with_channel();
    pthread_t client;
    receive(&l.server, 8);
    NEED(!ibv_req_notify_cq(l.server.cq, 0));
    NEED(!sem_init(&may_send, 0, 1) && !pthread_create(&client, NULL, send_on_request, &l));
    while (received < MESSAGES) {
        NEED(event_comes(l.server.cq));
        /* Two messages are under way at once. */
        if (asked % 2 == 1) {
            receive(&l.server, 8);
            asked += !sem_post(&may_send);
        }
        NEED(!ibv_req_notify_cq(l.server.cq, 0));
        int count = drain(l.server.cq);
        CHECK(fixed || count > 0);
        received += count;
        if (received == asked && asked < MESSAGES) {
            receive(&l.server, 8);
            asked += !sem_post(&may_send);
        }
    }
    NEED(!pthread_join(client, NULL));
    close_with_channel(&l);
}
