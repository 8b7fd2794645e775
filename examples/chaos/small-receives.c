/* Reads a message before it has polled the receive. */
#include "chaos.h"

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback l = connect_loopback();
    receive(&l.server, 16);
    bytes_of(&l.client)[0] = 42;
    start(&l, IBV_WR_SEND, 16);
    complete(&l.client);
    if (fixed)
        complete(&l.server);
    CHECK(bytes_of(&l.server)[0] == 42);
    close_loopback(&l);
}
