/* Adds to one counter with the processor's atomics and with a peer's. */
#include "chaos.h"

#define REMOTE_ADDS 200

static _Atomic uint64_t *counter, local_adds, is_stopping;

static void *keep_adding(void *unused)
{
    for (; !is_stopping; local_adds++)
        ++*counter;
    return unused;
}

static void stop(pthread_t thread)
{
    is_stopping = 1;
    NEED(!pthread_join(thread, NULL));
}

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback l = open_loopback(IBV_QPT_RC);
    l.server.attr.qp_access_flags = IBV_ACCESS_REMOTE_ATOMIC;
    connect_end(&l.client);
    connect_end(&l.server);
    replace_buffer(&l.server, 8, IBV_ACCESS_REMOTE_ATOMIC);
    counter = l.server.mr->addr;
    struct ibv_send_wr wr = request(&l, IBV_WR_ATOMIC_FETCH_AND_ADD);
    wr.wr.atomic.compare_add = 1;
    wr.wr.atomic.rkey = l.server.mr->rkey;

    pthread_t thread;
    NEED(!pthread_create(&thread, NULL, keep_adding, NULL));
    if (fixed)
        stop(thread);
    for (int i = 0; i < REMOTE_ADDS; i++) {
        NEED(!post(&l.client, wr, sge_of(&l.client, 8)));
        complete(&l.client);
    }
    if (!fixed)
        stop(thread);
    CHECK(*counter == local_adds + REMOTE_ADDS);
    close_loopback(&l);
}
