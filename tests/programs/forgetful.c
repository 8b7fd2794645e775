/*
 * Loses its environment in the way that its argument names. It then tries to reach another host,
 * prints what came of that, and exits with its CM id still alive.
 */
#include <arpa/inet.h>
#include <assert.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern char **environ;

int main(int argc, char **argv)
{
    assert(argc == 2);
    if (!strcmp(argv[1], "clears")) {
        clearenv();
    } else if (!strcmp(argv[1], "changes")) {
        setenv("SOFTVERBS_LOCAL", "0", 1);
        setenv("SOFTVERBS_QUIET", "1", 1);
        setenv("SOFTVERBS_INSTANCE", "other", 1);
        unsetenv("SOFTVERBS_RUN");
    } else if (!strcmp(argv[1], "retitles")) {
        for (char **entry = environ; *entry; entry++)
            memset(*entry, 0, strlen(*entry));
    } else {
        assert(!strcmp(argv[1], "keeps"));
    }

    struct rdma_cm_id *id;
    struct sockaddr_in peer = {AF_INET, htons(7), {inet_addr("10.99.0.2")}};
    if (rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP)) {
        puts("no RDMA");
        return 1;
    }
    puts(rdma_resolve_addr(id, NULL, (struct sockaddr *)&peer, 1000) ? "kept in" : "let out");
    return 0;
}
