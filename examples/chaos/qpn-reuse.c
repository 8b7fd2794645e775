/* Remembers a closed connection by its QP number. */
#include "chaos.h"

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback l = connect_loopback();
    uint32_t closed = l.client.qp->qp_num;
    close_end(&l.client);
    l.client = make_end(l.pd, IBV_QPT_RC);
    if (fixed && l.client.qp->qp_num == closed)
        closed = 0;
    CHECK(l.client.qp->qp_num != closed);
    close_loopback(&l);
}
