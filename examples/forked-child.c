/* A child posts on its parent's QP. */
#include <sys/wait.h>
#include <unistd.h>

#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    if (fork() == 0) {
        printf("errno %d\n", post(&l.client, request(&l, IBV_WR_RDMA_WRITE), sge_of(&l.client, 8)));
        return 0;
    }
    wait(NULL);
    close_loopback(&l);
}
