/*
 * tcp_connect PORT [COUNT]: with a count, makes that many loopback TCP connections, one at a time,
 * and prints the microseconds for each. Without, it is the server.
 */
#include <err.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void serve(const struct sockaddr_in *address)
{
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) ||
        bind(listener, (const void *)address, sizeof *address) || listen(listener, 1024))
        err(1, "cannot listen");
    while (close(accept(listener, NULL, NULL)) == 0)
        ;
    err(1, "cannot accept");
}

int main(int argc, char **argv)
{
    if (argc < 2 || argc > 3)
        errx(2, "usage: tcp_connect PORT [COUNT]");
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[1])), {htonl(INADDR_LOOPBACK)}};
    if (argc == 2)
        serve(&address);

    int count = atoi(argv[2]);
    double start = microseconds();
    for (int i = 0; i < count; i++) {
        int fd = socket(AF_INET, SOCK_STREAM, 0);
        char byte;
        /* The end of the stream shows that the server has accepted. */
        if (connect(fd, (void *)&address, sizeof address) || read(fd, &byte, 1) || close(fd))
            err(1, "connection %d", i);
    }
    printf("%f\n", (microseconds() - start) / count);
}
