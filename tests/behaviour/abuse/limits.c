/* Each stated limit can be reached, and running out of anything gives an errno and no debris. */
#include "cm.h"
#include "end.h"
#include "outside.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

static void *make_pd(struct end *e) { return ibv_alloc_pd(e->context); }
static void *make_cq(struct end *e) { return ibv_create_cq(e->context, 1, NULL, NULL, 0); }
static void *make_mr(struct end *e) { return ibv_reg_mr(e->pd, e->local, 1, 0); }
static void *make_mw(struct end *e) { return ibv_alloc_mw(e->pd, IBV_MW_TYPE_1); }

static void *make_qp(struct end *e)
{
    struct ibv_qp_init_attr init = {NULL, e->send_cq, e->recv_cq, .cap = {2, 2, 1, 1}, IBV_QPT_RC};
    return ibv_create_qp(e->pd, &init);
}

static void *make_srq(struct end *e)
{
    return ibv_create_srq(e->pd, &(struct ibv_srq_init_attr){.attr = {1, 1}});
}

static void *make_ah(struct end *e)
{
    struct ibv_qp_attr attr = attributes_for(e, IBV_QPS_RTR);
    return ibv_create_ah(e->pd, &attr.ah_attr);
}

#define KIND(name, destroy, in_end)                              \
    {                                                            \
#name, make_##name, (int (*)(void *))destroy,            \
            offsetof(struct ibv_device_attr, max_##name), in_end \
    }

static const struct kind {
    const char *name;
    void *(*make)(struct end *);
    int (*destroy)(void *);
    size_t limit;
    int in_end; /* how many an end has of its own */
} kinds[] = {
    KIND(pd, ibv_dealloc_pd, 1), KIND(cq, ibv_destroy_cq, 2), KIND(qp, ibv_destroy_qp, 1),
    KIND(mr, ibv_dereg_mr, 2),   KIND(mw, ibv_dealloc_mw, 0), KIND(srq, ibv_destroy_srq, 0),
    KIND(ah, ibv_destroy_ah, 0),
};

static void *objects[1 << 21];

/* Makes objects until that is refused for lack of room, destroys them, and returns how many. */
static int exhaust(struct end *e, const struct kind *kind)
{
    int count = 0;
    note("%s", kind->name);
    while ((objects[count] = kind->make(e)))
        count++;
    CHECK_EQ(errno, ENOMEM);
    for (int i = 0; i < count; i++)
        CHECK_EQ(kind->destroy(objects[i]), 0);
    return count;
}

static int stated_limit(struct end *e, const struct kind *kind)
{
    struct ibv_device_attr limits;
    CHECK_EQ(ibv_query_device(e->context, &limits), 0);
    return *(int *)((char *)&limits + kind->limit);
}

static void reach_counts(struct side *s, size_t first, size_t end)
{
    struct end *e = connect_ends(s, OPTIONS());
    for (const struct kind *kind = kinds + first; kind < kinds + end; kind++)
        CHECK_EQ(exhaust(e, kind) + kind->in_end, stated_limit(e, kind));
    check_traffic(e);
}

CASE(count_of_pds_cqs_and_qps_can_be_reached, ALONE) { reach_counts(s, 0, 3); }
CASE(count_of_mrs_can_be_reached, ALONE) { reach_counts(s, 3, 4); }
CASE(count_of_mws_and_srqs_can_be_reached, ALONE) { reach_counts(s, 4, 6); }
CASE(count_of_ahs_can_be_reached, ALONE) { reach_counts(s, 6, COUNT(kinds)); }

CASE(the_deepest_queues_can_be_filled, ALONE)
{
    struct ibv_device_attr limits;
    CHECK_EQ(ibv_query_device(open_end(s, OPTIONS())->context, &limits), 0);
    for (int shared = 0; shared < 2; shared++) {
        int depth = shared ? limits.max_srq_wr : limits.max_qp_wr;
        struct end *e =
            connect_ends(s, OPTIONS(.depth = depth, .cqe = limits.max_cqe, .srq = shared));
        for (int id = 0; id < depth; id++)
            RECEIVE(e, id, 0, 8);
        CHECK_EQ(try_receive(e, 0, NULL, 0), ENOMEM);
        for (int id = 0; id < depth; id++)
            POST(e, request(e, IBV_WR_SEND, id, 8));
        CHECK_EQ(try_post(e, request(e, IBV_WR_SEND, 0, 8)), ENOMEM);
        for (int id = 0; id < depth; id++) {
            EXPECT(e->send_cq, id, SUCCESS);
            EXPECT(e->recv_cq, id, SUCCESS);
        }
    }
}

static rlim_t set_limit(int resource, rlim_t value)
{
    struct rlimit limit;
    CHECK_EQ(getrlimit(resource, &limit), 0);
    CHECK_EQ(setrlimit(resource, &(struct rlimit){value, limit.rlim_max}), 0);
    return limit.rlim_cur;
}

static size_t address_space(void)
{
    size_t pages;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(file && fscanf(file, "%zu", &pages) == 1 && !fclose(file));
    return pages * getpagesize();
}

static void exhaust_within(struct end *e, const struct kind *kind, size_t room)
{
    note("kind %s with %zu bytes", kind->name, room);
    rlim_t usual = set_limit(RLIMIT_AS, address_space());
    /* The heap keeps what earlier objects have freed, so take that away too. */
    void **ballast = NULL, *spare = malloc(100 * KiB);
    for (void **block; (block = malloc(4 * KiB)); ballast = block)
        *block = ballast;
    free(spare);
    set_limit(RLIMIT_AS, address_space() + room);
    int count = exhaust(e, kind);
    CHECK(count > 0 && count + kind->in_end < stated_limit(e, kind));
    set_limit(RLIMIT_AS, usual);
}

CASE(memory_runs_out, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS());
    check_traffic(e);
    /* With each amount, a different allocation is the first to fail. */
    for (size_t room = MiB; room <= 2 * MiB; room += 256 * KiB)
        for (const struct kind *kind = kinds; kind < kinds + COUNT(kinds); kind++)
            exhaust_within(e, kind, room);
    check_traffic(e);
}

static struct rdma_event_channel *channel_of_ids;

static void *make_id(struct end *unused __attribute__((unused)))
{
    struct rdma_cm_id *id;
    return rdma_create_id(channel_of_ids, &id, NULL, RDMA_PS_TCP) ? NULL : id;
}

static const struct kind *kind_or_cm_id(size_t index)
{
    static const struct kind cm_id = {"id", make_id, (int (*)(void *))rdma_destroy_id};
    return index < COUNT(kinds) ? kinds + index : &cm_id;
}

struct maker {
    pthread_t thread;
    struct end *end;
    const struct kind *kind;
    pthread_barrier_t *step;
    void **made;
};

static void *make_until_refused(void *argument)
{
    struct maker *maker = argument;
    void **next = maker->made;
    pthread_barrier_wait(maker->step);
    while ((*next = maker->kind->make(maker->end)))
        next++;
    CHECK_EQ(errno, ENOMEM);
    pthread_barrier_wait(maker->step);
    while (next > maker->made)
        CHECK_EQ(maker->kind->destroy(*--next), 0);
    return NULL;
}

CASE(memory_runs_out_in_many_threads, ALONE)
{
    enum { THREADS = 8 };
    struct end *e = connect_ends(s, OPTIONS());
    CHECK(channel_of_ids = rdma_create_event_channel());
    for (size_t kind = 0; kind <= COUNT(kinds); kind++) {
        struct maker makers[THREADS];
        pthread_barrier_t step;
        pthread_barrier_init(&step, NULL, THREADS);
        for (int i = 0; i < THREADS; i++)
            makers[i] = (struct maker){0, e, kind_or_cm_id(kind), &step,
                                       objects + i * (COUNT(objects) / THREADS)};
        for (int i = 1; i < THREADS; i++)
            CHECK_EQ(pthread_create(&makers[i].thread, NULL, make_until_refused, makers + i), 0);
        rlim_t usual = set_limit(RLIMIT_AS, address_space() + MiB);
        make_until_refused(makers);
        for (int i = 1; i < THREADS; i++)
            CHECK_EQ(pthread_join(makers[i].thread, NULL), 0);
        set_limit(RLIMIT_AS, usual);
    }
    rdma_destroy_event_channel(channel_of_ids);
    check_traffic(e);
}

enum { TURNS = 2000 };

/* It first allocates under the limit, so malloc can give it no arena. */
static void *keep_ids(void *step)
{
    for (int turn = 0; turn < TURNS; turn++) {
        pthread_barrier_wait(step);
        if (!(objects[turn] = make_id(NULL)))
            CHECK_EQ(errno, ENOMEM);
        pthread_barrier_wait(step);
    }
    return NULL;
}

CASE(memory_runs_out_for_one_thread_only, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS());
    CHECK(channel_of_ids = rdma_create_event_channel());
    pthread_t starved;
    pthread_barrier_t step;
    pthread_barrier_init(&step, NULL, 2);
    CHECK_EQ(pthread_create(&starved, NULL, keep_ids, &step), 0);
    void *volatile room = malloc(100 * KiB);
    rlim_t usual = set_limit(RLIMIT_AS, address_space());
    free(room);
    for (int turn = 0; turn < TURNS; turn++) {
        struct rdma_cm_id *id = make_id(NULL);
        CHECK(!id || !rdma_destroy_id(id));
        pthread_barrier_wait(&step);
        pthread_barrier_wait(&step);
    }
    CHECK_EQ(pthread_join(starved, NULL), 0);
    set_limit(RLIMIT_AS, usual);
    for (int turn = 0; turn < TURNS; turn++)
        CHECK(!objects[turn] || !rdma_destroy_id(objects[turn]));
    rdma_destroy_event_channel(channel_of_ids);
    check_traffic(e);
}

CASE(memory_is_used_up_by_the_program, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS());
    CHECK(channel_of_ids = rdma_create_event_channel());
    rlim_t usual = set_limit(RLIMIT_AS, address_space());
    void **ballast = NULL;
    for (size_t round = 0; round < 200 * (COUNT(kinds) + 1); round++) {
        for (size_t size = 64 * KiB; size >= sizeof *ballast; size /= 2)
            for (void **block; (block = malloc(size)); ballast = block)
                *block = ballast;
        /* An object may fit the blocks that malloc keeps for its own sizes. */
        const struct kind *kind = kind_or_cm_id(round % (COUNT(kinds) + 1));
        CHECK(exhaust(e, kind) < 100);
    }
    set_limit(RLIMIT_AS, usual);
    rdma_destroy_event_channel(channel_of_ids);
    check_traffic(e);
}

static int open_descriptors(void)
{
    int count = 0;
    for (int fd = 0; fd < 200; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

/* The limit is on numbers, and those in use have gaps between them. */
static int limit_that_leaves(int spare)
{
    int limit = 0;
    while (fcntl(limit, F_GETFD) >= 0 || spare-- > 0)
        limit++;
    return limit;
}

/* Allows one more descriptor each time, until the attempt succeeds. */
static void squeeze(bool (*attempt)(struct side *), struct side *s)
{
    int before = open_descriptors();
    for (int spare = 0;; spare++) {
        note("with %d spare descriptors", spare);
        rlim_t usual = set_limit(RLIMIT_NOFILE, limit_that_leaves(spare));
        bool succeeded = attempt(s);
        int error = errno;
        set_limit(RLIMIT_NOFILE, usual);
        CHECK(succeeded ? spare > 0 : error == EMFILE || error == ETOOMANYREFS);
        if (succeeded)
            return;
        AWAIT(open_descriptors() == before);
    }
}

static bool open_everything(struct side *)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    struct ibv_context *context = list ? ibv_open_device(*list) : NULL;
    struct ibv_comp_channel *channel = context ? ibv_create_comp_channel(context) : NULL;
    int error = errno;
    if (channel)
        ibv_destroy_comp_channel(channel);
    if (context)
        ibv_close_device(context);
    ibv_free_device_list(list);
    errno = error;
    return channel;
}

CASE(descriptors_run_out_on_opening, ALONE) { squeeze(open_everything, s); }

static struct end *unconnected;

static bool reach_the_peer(struct side *)
{
    struct ibv_qp_attr attr = attributes_for(unconnected, IBV_QPS_RTR);
    errno = ibv_modify_qp(unconnected->qp, &attr,
                          IBV_QP_STATE | required_mask(IBV_QPT_RC, IBV_QPS_RTR));
    int error = errno;
    CHECK_EQ(state_of(unconnected->qp), error ? IBV_QPS_INIT : IBV_QPS_RTR);
    return !(errno = error);
}

CASE(descriptors_run_out_on_connecting, PROCESSES, .not_on_wire = "the port's socket stays open")
{
    struct end *e = unconnected = open_end(s, OPTIONS());
    introduce(e);
    move_to(e, IBV_QPS_INIT);
    if (s->requester)
        squeeze(reach_the_peer, s);
    meet(s);
    if (s->responder)
        move_to(e, IBV_QPS_RTR);
    move_to(e, IBV_QPS_RTS);
    check_traffic(e);
}

CASE(descriptors_run_out_as_the_peer_connects, PROCESSES, .not_on_wire = "they share no descriptor")
{
    struct end *e = open_end(s, OPTIONS());
    introduce(e);
    move_to(e, IBV_QPS_INIT);
    rlim_t usual = s->requester ? set_limit(RLIMIT_NOFILE, limit_that_leaves(0)) : 0;
    meet(s);
    if (s->responder)
        move_to(e, IBV_QPS_RTR);
    meet(s);
    if (s->requester) {
        struct ibv_qp_attr attr = attributes_for(e, IBV_QPS_RTR);
        int mask = IBV_QP_STATE | required_mask(IBV_QPT_RC, IBV_QPS_RTR);
        CHECK(ibv_modify_qp(e->qp, &attr, mask) != 0);
        set_limit(RLIMIT_NOFILE, usual);
        move_to(e, IBV_QPS_RTR);
    }
    move_to(e, IBV_QPS_RTS);
    check_traffic(e);
}
