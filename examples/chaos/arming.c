/* Drains its CQ and then arms it, and so misses what comes between. */
#include "chaos.h"

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback l = connect_with_channel();
    pthread_t client;
    NEED(!sem_init(&may_send, 0, 0) && !pthread_create(&client, NULL, send_on_request, &l));
    for (int i = 0; i < MESSAGES; i++) {
        receive(&l.server, 8);
        sem_post(&may_send);
        for (int count = 0; count == 0;) {
            NEED(!ibv_req_notify_cq(l.server.cq, 0));
            count = fixed ? drain(l.server.cq) : 0;
            CHECK(count > 0 || event_comes(l.server.cq));
            count += drain(l.server.cq);
        }
    }
    NEED(!pthread_join(client, NULL));
    close_with_channel(&l);
}
