/* WRITEs data on one QP, and announces it on another. */
#include "chaos.h"

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback data = connect_loopback(), news = connect_loopback();
    for (char round = 1; round <= 20; round++) {
        bytes_of(&data.client)[0] = round;
        receive(&news.server, 0);
        start(&data, IBV_WR_RDMA_WRITE, 8);
        if (fixed)
            complete(&data.client);
        start(&news, IBV_WR_SEND, 0);
        complete(&news.server);
        CHECK(bytes_of(&data.server)[0] == round);
        complete(&news.client);
        if (!fixed)
            complete(&data.client);
    }
    close_loopback(&data);
    close_loopback(&news);
}
