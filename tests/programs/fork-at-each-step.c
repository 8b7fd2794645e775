/*
 * Forks from another thread in the middle of a process's first RDMA calls, which set things up that
 * the child needs too. It does so at each place where they call memcpy, and under the lock that
 * dl_iterate_phdr takes. Each child must be able to make the same calls.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <link.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOST_PLACES 10000
#define PATIENCE_S 20

static __thread bool is_watched;
static void *places[MOST_PLACES];
static int place_count;

static void first_calls(void)
{
    static char buffer[64];
    struct ibv_device **devices = ibv_get_device_list(NULL);
    assert(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    assert(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    assert(pd);
    assert(ibv_reg_mr(pd, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE));
    struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, ibv_create_comp_channel(context), 0);
    struct ibv_qp_init_attr qp = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC};
    assert(cq && ibv_create_qp(pd, &qp));
    struct rdma_cm_id *id;
    assert(!rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP));
}

static void *fork_and_wait(void *place)
{
    int status;
    pid_t child = fork();
    if (!child) {
        alarm(PATIENCE_S);
        first_calls();
        _exit(0);
    }
    assert(waitpid(child, &status, 0) == child);
    if (status) {
        fprintf(stderr, "the child that was forked at %p has status %d\n", place, status);
        _exit(1);
    }
    return NULL;
}

static void fork_once_at(void *place)
{
    if (!is_watched)
        return;
    for (int i = 0; i < place_count; i++)
        if (places[i] == place)
            return;
    assert(place_count < MOST_PLACES);
    places[place_count++] = place;
    is_watched = false;
    pthread_t thread;
    assert(!pthread_create(&thread, NULL, fork_and_wait, place));
    assert(!pthread_join(thread, NULL));
    is_watched = true;
}

void *memcpy(void *to, const void *from, size_t len)
{
    fork_once_at(__builtin_return_address(0));
    return memmove(to, from, len);
}

typedef int visitor(struct dl_phdr_info *, size_t, void *);

static int fork_at_object(struct dl_phdr_info *object, size_t size, void *place)
{
    fork_once_at(place);
    return 1;
}

int dl_iterate_phdr(visitor *visit, void *data)
{
    int (*iterate)(visitor *, void *) = dlsym(RTLD_NEXT, "dl_iterate_phdr");
    iterate(fork_at_object, __builtin_return_address(0));
    return iterate(visit, data);
}

int main(void)
{
    is_watched = true;
    first_calls();
    is_watched = false;
    printf("%d\n", place_count);
    return 0;
}
