/* Expects a completion for each event. */
#include "chaos.h"

#define MESSAGES 3

static void *send_slowly(void *l)
{
    for (int i = 0; i < MESSAGES; i++) {
        usleep(100000);
        start(l, IBV_WR_SEND, 8);
        complete(&((struct loopback *)l)->client);
    }
    return NULL;
}

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback l = connect_with_channel();
    pthread_t client;
    for (int i = 0; i < MESSAGES; i++)
        receive(&l.server, 8);
    NEED(!ibv_req_notify_cq(l.server.cq, 0) && !pthread_create(&client, NULL, send_slowly, &l));
    for (int received = 0, count; received < MESSAGES; received += count) {
        NEED(event_comes(l.server.cq) && !ibv_req_notify_cq(l.server.cq, 0));
        count = drain(l.server.cq);
        CHECK(fixed || count > 0);
    }
    NEED(!pthread_join(client, NULL));
    close_with_channel(&l);
}
