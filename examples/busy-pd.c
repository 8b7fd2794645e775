/* Frees a PD before the things in it. */
#include "loopback.h"

int main(void)
{
    struct loopback l = open_loopback(IBV_QPT_RC);
    printf("errno %d\n", ibv_dealloc_pd(l.pd));
    close_loopback(&l);
}
