/* Announces data by a second WRITE, in a region with relaxed ordering. */
#include "chaos.h"

#define FLAG 512

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback l = connect_loopback();
    replace_buffer(&l.server, BUFFER_SIZE,
                   IBV_ACCESS_REMOTE_WRITE | (fixed ? 0 : IBV_ACCESS_RELAXED_ORDERING));
    struct ibv_sge byte = sge_of(&l.client, 1);
    struct ibv_send_wr data = request(&l, IBV_WR_RDMA_WRITE), flag = data;
    data.next = &flag;
    flag.wr.rdma.remote_addr += FLAG;
    flag.sg_list = &byte;
    flag.num_sge = 1;
    for (char round = 1; round <= 100; round++) {
        bytes_of(&l.client)[0] = round;
        NEED(!post(&l.client, data, byte));
        while (bytes_of(&l.server)[FLAG] != round)
            sched_yield();
        CHECK(bytes_of(&l.server)[0] == round);
        complete(&l.client);
        complete(&l.client);
    }
    close_loopback(&l);
}
