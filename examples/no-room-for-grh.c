/* Forgets that a UD receive begins with 40 bytes of header. */
#include "loopback.h"

int main(void)
{
    struct loopback l = open_loopback(IBV_QPT_UD);
    struct end *end = &l.client;
    NEED(!move(end, IBV_QPS_INIT, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    NEED(!move(end, IBV_QPS_RTR, IBV_QP_STATE));
    NEED(!move(end, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN));
    receive(end, 100);

    struct ibv_send_wr send = request(&l, IBV_WR_SEND);
    NEED(send.wr.ud.ah = ibv_create_ah(l.pd, &end->attr.ah_attr));
    send.wr.ud.remote_qpn = end->qp->qp_num;
    send.wr.ud.remote_qkey = end->attr.qkey;
    NEED(!post(end, send, sge_of(end, 100)));
    await_completion(end);
    NEED(!ibv_destroy_ah(send.wr.ud.ah));
    close_loopback(&l);
}
