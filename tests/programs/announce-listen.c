/* Preloaded into a stock server, to tell a test when its client can start. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

static int announce(int result)
{
    if (result == 0)
        dprintf(STDERR_FILENO, "[listening]\n");
    return result;
}

int listen(int socket, int backlog)
{
    int (*next)(int, int) = dlsym(RTLD_NEXT, "listen");
    int result = next(socket, backlog), family = AF_UNIX;
    /* The run around the server has this library too, and listens on a Unix socket first. */
    getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof family});
    return family == AF_UNIX ? result : announce(result);
}

int rdma_listen(void *id, int backlog)
{
    int (*next)(void *, int) = dlsym(RTLD_NEXT, "rdma_listen");
    return announce(next(id, backlog));
}
