/*
 * reachable offer [any]: uses RDMA, after admitting any ptracer if asked, prints its pid and an
 * address, and waits. reachable PID ADDRESS: says whether it may read there.
 */
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    static long word;
    if (strcmp(argv[1], "offer")) {
        struct iovec ours = {&word, 8}, theirs = {(void *)strtoul(argv[2], NULL, 16), 8};
        puts(process_vm_readv(atoi(argv[1]), &ours, 1, &theirs, 1, 0) == 8 ? "read"
                                                                           : strerror(errno));
        return 0;
    }
    if ((argc > 2 && prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY)) || !ibv_get_device_list(NULL))
        return 1;
    printf("%d %p\n", getpid(), (void *)&word);
    fflush(stdout);
    sleep(100);
}
