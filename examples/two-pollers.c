/* Two threads poll a CQ that was made for one. Run it with `--strict`. */
#include <pthread.h>
#include <time.h>

#include "loopback.h"

static void *keep_polling(void *cq)
{
    struct ibv_wc wc;
    for (clock_t start = clock(); clock() - start < CLOCKS_PER_SEC / 2;)
        for (int i = 0; i < 1000; i++)
            ibv_poll_cq(cq, 1, &wc);
    return NULL;
}

int main(void)
{
    struct loopback l = connect_loopback();
    struct ibv_cq_init_attr_ex init = {.cqe = 1,
                                       .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
                                       .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED};
    struct ibv_cq *cq = ibv_cq_ex_to_cq(ibv_create_cq_ex(l.context, &init));
    pthread_t other;
    NEED(cq && !pthread_create(&other, NULL, keep_polling, cq));
    keep_polling(cq);
    NEED(!pthread_join(other, NULL) && !ibv_destroy_cq(cq));
    close_loopback(&l);
}
