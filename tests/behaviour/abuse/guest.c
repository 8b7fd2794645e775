/* What a process may do around the libraries while they are busy. */
#include "cm.h"
#include "end.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static atomic_bool stopping;
static atomic_int rounds;

static struct side alone_like(const struct side *s)
{
    struct side alone = *s;
    alone.requester = alone.responder = true;
    alone.topology = ALONE;
    alone.cleanups = NULL;
    return alone;
}

static void connect_and_send(struct side *s)
{
    struct end *e = connect_ends(s, OPTIONS(.channel = true));
    for (int i = 0; i < 20; i++)
        check_traffic(e);
}

static void one_round(const struct side *s)
{
    struct side alone = alone_like(s);
    play(&(struct test_case){.run = connect_and_send}, &alone);
}

/* Opens, sends and closes until it is stopped. */
static int keep_busy(void *s)
{
    for (; !stopping; rounds++)
        one_round(s);
    return 0;
}

static void check_succeeds(pid_t child)
{
    int status;
    pid_t ended;
    AWAIT((ended = waitpid(child, &status, WNOHANG)));
    CHECK_EQ(ended, child);
    CHECK_EQ(status, 0);
}

CASE(fork_under_load, ALONE)
{
    struct background *load[] = {start_background(keep_busy, s), start_background(keep_busy, s)};
    for (int i = 0; i < 100; i++) {
        pid_t child = fork();
        if (!child) {
            one_round(s);
            exit(0);
        }
        check_succeeds(child);
    }
    stopping = true;
    for (size_t i = 0; i < COUNT(load); i++)
        finish_background(load[i]);
    CHECK(rounds > 0);
}

/* It runs no fork handlers, so its calls come before ours, as do those of an earlier handler. */
CASE(bare_child_unmaps_only_its_own_pages, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS());
    check_traffic(e);
    pid_t child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (!child)
        _exit(munmap(e->exposed, e->options.size));
    check_succeeds(child);
    check_traffic(e);
}

static int poll_for_ever(void *end)
{
    for (;; rounds++)
        check_traffic(end);
    return 0;
}

CASE(exit_with_threads_still_polling, ALONE)
{
    for (int i = 0; i < 30; i++) {
        pid_t child = fork();
        if (!child) {
            start_background(poll_for_ever, connect_ends(s, OPTIONS()));
            start_background(keep_busy, s);
            AWAIT(rounds > 10 * i);
            exit(0);
        }
        check_succeeds(child);
    }
}

static struct end *end;
static struct link *connected;
static struct rdma_cm_id *listener;

static int get_cq_event(void *)
{
    struct ibv_cq *cq;
    void *context;
    return ibv_get_cq_event(end->channel, &cq, &context);
}

static int get_async_event(void *)
{
    return ibv_get_async_event(end->context, &(struct ibv_async_event){0});
}
static int get_cm_event(void *)
{
    return rdma_get_cm_event(connected->client, &(struct rdma_cm_event *){0});
}
static int get_request(void *) { return rdma_get_request(listener, &(struct rdma_cm_id *){0}); }
static int get_completion(void *)
{
    return rdma_get_recv_comp(connected->active, &(struct ibv_wc){0});
}

static struct rdma_cm_id *caller;
static int connect_synchronously(void *) { return rdma_connect(caller, NULL); }

static void *run_call(void *call) { return (void *)(intptr_t)((int (*)(void *))call)(NULL); }

CASE(each_blocking_call_can_be_cancelled, ALONE)
{
    int (*const calls[])(void *) = {get_cq_event, get_async_event, get_cm_event,
                                    get_request,  get_completion,  connect_synchronously};
    end = connect_ends(s, OPTIONS(.channel = true));
    connected = connect_link(s);
    listener = bound_id(NULL, s->address, RDMA_PS_TCP);
    CHECK_EQ(rdma_listen(listener, 1), 0);
    caller = new_id(NULL, RDMA_PS_TCP);
    CHECK_EQ(rdma_resolve_addr(caller, NULL, ADDRESS(s->address, port_of(listener)), 1000), 0);
    CHECK_EQ(rdma_resolve_route(caller, 1000), 0);
    give_qp(caller);
    for (size_t i = 0; i < COUNT(calls); i++) {
        pthread_t thread;
        void *result;
        note("call %zu", i);
        CHECK_EQ(pthread_create(&thread, NULL, run_call, calls[i]), 0);
        sleep_ms(QUIET_MS);
        CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result));
        CHECK(result == PTHREAD_CANCELED);
    }
    destroy_id(&caller);
    destroy_id(&listener);
    check_traffic(end);
    check_link_traffic(connected);
}

/* With a cancellation pending, calls that do not wait for events must still return. */
static void *work_while_cancelled(void *s)
{
    struct side alone = alone_like(s);
    pthread_cancel(pthread_self());
    connect_and_send(&alone);
    int id = shmget(IPC_PRIVATE, 1, 0600);
    void *segment = shmat(id, NULL, 0);
    CHECK(!shmctl(id, IPC_RMID, NULL) && !shmdt(segment));
    ((struct side *)s)->cleanups = alone.cleanups;
    return NULL;
}

CASE(other_calls_are_no_cancellation_points, ALONE)
{
    pthread_t thread;
    void *result;
    CHECK(!pthread_create(&thread, NULL, work_while_cancelled, s) &&
          !pthread_join(thread, &result));
    CHECK(result == NULL);
}
