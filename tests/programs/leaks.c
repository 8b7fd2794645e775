/*
 * leaks close|exit|kill: leaves one object of each type behind, and ends in that way. One comes
 * from a thread that has exited, and one from libleaky.so, which has been unloaded. leaks none:
 * cleans up, after failed creates and a use of librdmacm's own objects. leaks busy: the same, after
 * a destroy that is refused.
 */
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static char buffer[100];

static int count(const char *folder)
{
    DIR *entries = opendir(folder);
    int found = 0;
    while (readdir(entries))
        found++;
    closedir(entries);
    return found;
}

static struct ibv_context *open_first(void)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    struct ibv_context *context = ibv_open_device(list[0]);
    ibv_free_device_list(list);
    return context;
}

static struct rdma_cm_id *bound_id(struct rdma_event_channel *channel)
{
    struct sockaddr_in address = {AF_INET, htons(7176), {htonl(INADDR_LOOPBACK)}};
    struct rdma_cm_id *id;
    assert(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    assert(!rdma_bind_addr(id, (struct sockaddr *)&address));
    struct ibv_qp_init_attr init = {.cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
    assert(!rdma_create_qp(id, NULL, &init));
    rdma_destroy_qp(id);
    return id;
}

static void *register_buffer(void *pd) { return ibv_reg_mr(pd, buffer, sizeof buffer, 0); }

static void leak(struct ibv_context *context)
{
    struct ibv_pd *pd = ibv_alloc_pd(context);
    pthread_t thread;
    void *mr, *library = dlopen("./libleaky.so", RTLD_NOW);
    assert(!pthread_create(&thread, NULL, register_buffer, pd) && !pthread_join(thread, &mr) && mr);
    struct ibv_cq *(*make_cq)(struct ibv_context *) = dlsym(library, "make_cq");
    struct ibv_cq *cq = make_cq(context);
    assert(cq && !dlclose(library));

    struct ibv_qp_init_attr init = {NULL, cq, cq, NULL, {1, 1, 1, 1}, IBV_QPT_RC};
    struct ibv_ah_attr path = {.grh.sgid_index = 1, .is_global = 1, .port_num = 1};
    assert(!ibv_query_gid(context, 1, 1, &path.grh.dgid) && ibv_create_ah(pd, &path));
    assert(ibv_create_qp(pd, &init) && ibv_create_comp_channel(context));
    assert(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {4, 1}}));
}

static void be_tidy(struct ibv_context *context, int is_hasty)
{
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_mr *mr = register_buffer(pd);
    struct ibv_ah_attr empty_gid = {.grh.sgid_index = 60, .is_global = 1, .port_num = 1};
    assert(!ibv_create_cq(context, 1 << 30, NULL, NULL, 0) && !ibv_create_ah(pd, &empty_gid));
    assert(!is_hasty || ibv_dealloc_pd(pd) == EBUSY);
    assert(!ibv_dereg_mr(mr) && !ibv_dealloc_pd(pd) && !ibv_close_device(context));
    assert(!rdma_destroy_id(bound_id(NULL)));
}

int main(int argc, char **argv)
{
    assert(argc == 2);
    int descriptors = count("/proc/self/fd"), threads = count("/proc/self/task");
    struct ibv_context *context = open_first();
    printf("%d\n", getpid());
    fflush(stdout);
    if (!strcmp(argv[1], "none") || !strcmp(argv[1], "busy")) {
        be_tidy(context, !strcmp(argv[1], "busy"));
        return 0;
    }
    leak(context);
    if (!strcmp(argv[1], "close")) {
        assert(!ibv_close_device(context) && count("/proc/self/fd") == descriptors);
        /* A thread stays listed for a moment after it has been joined. */
        while (count("/proc/self/task") != threads)
            usleep(1000);
        return 0;
    }
    bound_id(rdma_create_event_channel());
    return !strcmp(argv[1], "kill") && raise(SIGKILL);
}
