/* Preloaded into a stock multicast sender, to keep its QP until its input closes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int rdma_leave_multicast(void *id, void *group)
{
    int (*next)(void *, void *) = dlsym(RTLD_NEXT, "rdma_leave_multicast");
    while (getchar() != EOF)
        ;
    return next(id, group);
}
