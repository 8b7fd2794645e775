/* Asks for remote write access without local write access. */
#include <errno.h>

#include "loopback.h"

int main(void)
{
    struct loopback l = connect_loopback();
    NEED(!ibv_reg_mr(l.pd, &l, sizeof l, IBV_ACCESS_REMOTE_WRITE));
    printf("errno %d\n", errno);
    close_loopback(&l);
}
