/* Loads the library that is named. With -DPLUGIN it is one, whose constructor uses RDMA. */
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <sys/stat.h>

#ifdef PLUGIN
#include "../../examples/loopback.h"

__attribute__((constructor)) static void on_load(void)
{
    assert(!stat("/sys/class/infiniband", &(struct stat){0}));
    rdma_destroy_event_channel(rdma_create_event_channel());
    struct loopback l = connect_loopback();
    receive(&l.server, 8);
    NEED(!post(&l.client, request(&l, IBV_WR_SEND), sge_of(&l.client, 8)));
    await_completion(&l.client);
    close_loopback(&l);
}
#else
int main(int argc, char **argv) { return !dlopen(argv[1], RTLD_NOW); }
#endif
