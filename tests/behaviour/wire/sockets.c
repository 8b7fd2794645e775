#include "sockets.h"

#include "harness.h"

#include <netinet/in.h>

void limit_socket_buffers(int limit)
{
    int found = 0;
    for (int fd = 0; fd < 1024; fd++) {
        int protocol;
        if (getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol}) ||
            protocol != IPPROTO_UDP)
            continue;
        CHECK_EQ(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &limit, sizeof limit), 0);
        CHECK_EQ(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &limit, sizeof limit), 0);
        found++;
    }
    CHECK(found);
}
