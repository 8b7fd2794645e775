/* READs a value and WRITEs the next, with no fence between. */
#include "chaos.h"

#define NEW 8

int main(int argc, char **argv)
{
    int fixed = is_fixed(argc, argv);
    struct loopback l = connect_loopback();
    replace_buffer(&l.server, BUFFER_SIZE, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
    struct ibv_sge old = sge_of(&l.client, 1), new = old;
    struct ibv_send_wr read = request(&l, IBV_WR_RDMA_READ), write = request(&l, IBV_WR_RDMA_WRITE);
    new.addr += NEW;
    read.next = &write;
    write.sg_list = &new;
    write.num_sge = 1;
    write.send_flags |= fixed ? IBV_SEND_FENCE : 0;
    for (char round = 1; round <= 20; round++) {
        bytes_of(&l.client)[NEW] = round;
        NEED(!post(&l.client, read, old));
        complete(&l.client);
        complete(&l.client);
        char value_read = bytes_of(&l.client)[0];
        CHECK(value_read == round - 1);
    }
    close_loopback(&l);
}
