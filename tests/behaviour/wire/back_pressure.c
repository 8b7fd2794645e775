/* Senders whose sockets fill up. */
#include "end.h"
#include "sockets.h"

/* The test slows the link down. */
CASE(unreliable_messages_wait_for_a_slow_link, PROCESSES)
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UC, .size = MiB));
    limit_socket_buffers(DEFAULT_BUFFER_LIMIT);
    for (int id = 0; id < 2; id++) {
        fill(e->local, MiB, id);
        RECEIVE(e, id, 0, MiB);
        meet(s);
        if (s->requester) {
            POST(e, request(e, IBV_WR_SEND, id, MiB));
            EXPECT(e->send_cq, id, SUCCESS);
        } else {
            EXPECT(e->recv_cq, id, SUCCESS);
            CHECK_FILLED(e->exposed, MiB, id);
        }
    }
}

/* Packets for a host that answers no ARP stay in their socket's buffer for three seconds. */
CASE(dead_hosts_leave_room_for_a_live_one, PROCESSES)
{
    struct end *live = connect_ends(s, OPTIONS(.timeout = 16, .retry_cnt = 5)), *dead[16];
    if (s->responder)
        return;
    for (size_t i = 0; i < COUNT(dead); i++) {
        dead[i] = open_end(s, OPTIONS(.context = live->context, .size = MiB));
        dead[i]->peer = live->peer;
        dead[i]->peer.gid.raw[15] = 100 + i % 4;
        bring_to(dead[i], IBV_QPS_RTS);
    }
    limit_socket_buffers(DEFAULT_BUFFER_LIMIT);
    for (size_t i = 0; i < COUNT(dead); i++)
        POST(dead[i], request(dead[i], IBV_WR_RDMA_WRITE, 0, MiB));
    for (int id = 0; id < 50; id++, sleep_ms(2)) {
        POST(live, request(live, IBV_WR_RDMA_WRITE, id, 8));
        EXPECT(live->send_cq, id, SUCCESS);
    }
}
