/* Sends datagrams of each length up to 64 to itself, and prints those that arrive. */
#include "../../examples/loopback.h"

int main(void)
{
    struct loopback l = open_loopback(IBV_QPT_UD);
    struct end *e = &l.client;
    NEED(!move(e, IBV_QPS_INIT, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    NEED(!move(e, IBV_QPS_RTR, IBV_QP_STATE));
    NEED(!move(e, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN));
    struct ibv_send_wr wr = request(&l, IBV_WR_SEND);
    NEED(wr.wr.ud.ah = ibv_create_ah(l.pd, &e->attr.ah_attr));
    wr.wr.ud.remote_qpn = e->qp->qp_num;
    wr.wr.ud.remote_qkey = 0;

    receive(e, BUFFER_SIZE);
    for (int length = 1; length <= 64; length++) {
        NEED(!post(e, wr, sge_of(e, length)));
        /* A query first takes all that has arrived. */
        NEED(!ibv_query_qp(e->qp, &(struct ibv_qp_attr){0}, 0, &(struct ibv_qp_init_attr){0}));
        for (struct ibv_wc wc; ibv_poll_cq(e->cq, 1, &wc) == 1;)
            if (wc.opcode == IBV_WC_RECV) {
                printf("%d ", wc.byte_len - 40);
                receive(e, BUFFER_SIZE);
            }
    }
}
