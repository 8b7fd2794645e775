/* The QP state machine: every transition, for every type, with every bit of the mask. */
#include "end.h"

#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char *const state_names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};

struct rule {
    bool exists;
    int required, optional;
};

static struct rule rule_for(enum ibv_qp_type type, enum ibv_qp_state from, enum ibv_qp_state to)
{
    int rights = type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
    int when_sending = IBV_QP_CUR_STATE | rights |
                       (type == IBV_QPT_UD ? 0 : IBV_QP_PATH_MIG_STATE) |
                       (type == IBV_QPT_RC ? IBV_QP_MIN_RNR_TIMER : 0);

    if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET))
        return (struct rule){true};
    if (from == IBV_QPS_RESET && to == IBV_QPS_INIT)
        return (struct rule){true, required_mask(type, to)};
    if (from == IBV_QPS_INIT && to == IBV_QPS_INIT)
        return (struct rule){true, 0, required_mask(type, to)};
    if (from == IBV_QPS_INIT && to == IBV_QPS_RTR)
        return (struct rule){true, required_mask(type, to), IBV_QP_PKEY_INDEX | rights};
    if (from == IBV_QPS_RTR && to == IBV_QPS_RTS)
        return (struct rule){true, required_mask(type, to), when_sending};
    if ((from == IBV_QPS_RTS || from == IBV_QPS_SQD) && to == IBV_QPS_RTS)
        return (struct rule){true, 0, when_sending};
    if (from == IBV_QPS_RTS && to == IBV_QPS_SQD)
        return (struct rule){true, 0, IBV_QP_EN_SQD_ASYNC_NOTIFY};
    if (from == IBV_QPS_SQD && to == IBV_QPS_SQD) {
        int path = IBV_QP_PKEY_INDEX | (type == IBV_QPT_UD ? 0 : IBV_QP_AV);
        int reliable = IBV_QP_PORT | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                       IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC;
        int settings = (when_sending & ~IBV_QP_CUR_STATE) | (type == IBV_QPT_RC ? reliable : 0);
        return (struct rule){true, 0, path | settings};
    }
    if (from == IBV_QPS_SQE && to == IBV_QPS_RTS)
        return (struct rule){true, 0, IBV_QP_CUR_STATE | rights};
    return (struct rule){false};
}

static void reach(struct end *e, enum ibv_qp_state state)
{
    move_to(e, IBV_QPS_RESET);
    bring_to(e, state);
    if (state == IBV_QPS_SQD)
        move_to(e, state);
    if (state == IBV_QPS_SQE) {
        struct request r = request(e, IBV_WR_SEND, 1, 8);
        r.sge[0].lkey ^= 0x5a5a00;
        POST(e, r);
        EXPECT(e->send_cq, 1, LOC_PROT_ERR);
    }
    CHECK_EQ(state_of(e->qp), state);
}

/* Tries one modify, and leaves the QP in `from` again. */
static void attempt(struct end *e, enum ibv_qp_state from, enum ibv_qp_state to, int mask,
                    int result)
{
    note("%s to %s with mask %#x", state_names[from], state_names[to], mask);
    struct ibv_qp_attr attr = attributes_for(e, to);
    attr.cur_qp_state = from;
    /* Without the bit, the field must be ignored. */
    if (!(mask & IBV_QP_STATE))
        attr.qp_state = IBV_QPS_ERR;
    CHECK_EQ(ibv_modify_qp(e->qp, &attr, mask), result);
    CHECK_EQ(state_of(e->qp), result ? from : to);
    if (!result)
        reach(e, from);
}

static void check_transition(struct end *e, enum ibv_qp_state from, enum ibv_qp_state to,
                             int state_bit)
{
    struct rule rule = rule_for(e->qp->qp_type, from, to);
    if (!rule.exists) {
        attempt(e, from, to, state_bit, EINVAL);
        attempt(e, from, to, state_bit | required_mask(e->qp->qp_type, to), EINVAL);
        return;
    }
    int least = state_bit | rule.required;
    attempt(e, from, to, least, 0);
    attempt(e, from, to, least | rule.optional, 0);
    for (int bit = IBV_QP_CUR_STATE; bit <= IBV_QP_DEST_QPN; bit <<= 1)
        attempt(e, from, to, least ^ bit, bit & rule.optional ? 0 : EINVAL);
}

static void check_transitions_from(struct end *e, enum ibv_qp_state from)
{
    reach(e, from);
    for (enum ibv_qp_state to = IBV_QPS_RESET; to <= IBV_QPS_ERR; to++)
        check_transition(e, from, to, IBV_QP_STATE);
}

static void check_table(struct side *s, enum ibv_qp_type type)
{
    const enum ibv_qp_state states[] = {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS,
                                        IBV_QPS_ERR};
    struct end *e = open_end(s, OPTIONS(.type = type));
    for (size_t i = 0; i < COUNT(states); i++)
        check_transitions_from(e, states[i]);
}

CASE(rc, ALONE) { check_table(s, IBV_QPT_RC); }
CASE(uc, ALONE) { check_table(s, IBV_QPT_UC); }
CASE(ud, ALONE) { check_table(s, IBV_QPT_UD); }

CASE(from_sqe, ALONE, .rxe_differs = "never enters SQE")
{
    check_transitions_from(open_end(s, OPTIONS(.type = IBV_QPT_UC)), IBV_QPS_SQE);
    check_transitions_from(open_end(s, OPTIONS(.type = IBV_QPT_UD)), IBV_QPS_SQE);
}

CASE(mask_without_state_means_the_current_one, ALONE, .rxe_differs = "does not check such a mask")
{
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= IBV_QPT_UD; type++) {
        struct end *e = open_end(s, OPTIONS(.type = type));
        for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
            reach(e, state);
            check_transition(e, state, state, 0);
        }
    }
}

CASE(from_sqd, ALONE, .rxe_differs = "drains in the background")
{
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= IBV_QPT_UD; type++)
        check_transitions_from(open_end(s, OPTIONS(.type = type)), IBV_QPS_SQD);
}

CASE(query_returns_what_was_set, ALONE)
{
    struct end *e = open_end(s, OPTIONS(.signal_all = true, .retry_cnt = 3, .rnr_retry = 5));
    e->mine.psn = 0x7f123456;
    e->peer.psn = 0x7f654321;
    bring_to(e, IBV_QPS_RTS);
    struct ibv_qp_attr set = attributes_for(e, IBV_QPS_RTS), got;
    struct ibv_qp_init_attr init;
    CHECK_EQ(ibv_query_qp(e->qp, &got, (IBV_QP_DEST_QPN << 1) - 1, &init), 0);

    CHECK_EQ(got.sq_psn, 0x123456);
    CHECK_EQ(got.rq_psn, 0x654321);
#define CHECK_KEPT(field) CHECK_EQ(got.field, set.field)
    CHECK_KEPT(qp_state);
    CHECK_KEPT(path_mtu);
    CHECK_KEPT(dest_qp_num);
    CHECK_KEPT(qp_access_flags);
    CHECK_KEPT(max_rd_atomic);
    CHECK_KEPT(max_dest_rd_atomic);
    CHECK_KEPT(min_rnr_timer);
    CHECK_KEPT(port_num);
    CHECK_KEPT(timeout);
    CHECK_KEPT(retry_cnt);
    CHECK_KEPT(rnr_retry);
    CHECK_KEPT(ah_attr.is_global);
    CHECK_KEPT(ah_attr.grh.sgid_index);
    CHECK(!memcmp(&got.ah_attr.grh.dgid, &e->peer.gid, sizeof e->peer.gid));
    CHECK(!memcmp(&init.cap, &e->cap, sizeof e->cap));
    CHECK(init.qp_context == e && init.send_cq == e->send_cq && init.recv_cq == e->recv_cq);
    CHECK(init.qp_type == IBV_QPT_RC && init.sq_sig_all && !init.srq);
}

/* Takes the step to `state` with one field changed, which must fail and change nothing. */
#define CHECK_REFUSED(state, field, value, error)                       \
    do {                                                                \
        struct ibv_qp_attr attr = attributes_for(e, state);             \
        attr.field = value;                                             \
        note("%s = %s", #field, #value);                                \
        int mask = IBV_QP_STATE | required_mask(e->qp->qp_type, state); \
        CHECK_EQ(ibv_modify_qp(e->qp, &attr, mask), error);             \
        CHECK_EQ(state_of(e->qp), state - 1);                           \
    } while (0)

CASE(values_out_of_range_are_refused, ALONE)
{
    struct end *e = open_end(s, OPTIONS());
    CHECK_REFUSED(IBV_QPS_INIT, port_num, 0, EINVAL);
    CHECK_REFUSED(IBV_QPS_INIT, port_num, 2, EINVAL);
    CHECK_REFUSED(IBV_QPS_INIT, qp_state, 77, EINVAL);
    if (!rxe_differs("ignores the P_Key index"))
        CHECK_REFUSED(IBV_QPS_INIT, pkey_index, 5000, EINVAL);
    move_to(e, IBV_QPS_INIT);
    CHECK_REFUSED(IBV_QPS_RTR, ah_attr.is_global, 0, EINVAL);
    CHECK_REFUSED(IBV_QPS_RTR, ah_attr.port_num, 2, EINVAL);
    CHECK_REFUSED(IBV_QPS_RTR, ah_attr.grh.sgid_index, 50, ENODATA);
    CHECK_REFUSED(IBV_QPS_RTR, path_mtu, IBV_MTU_4096 + 1, EINVAL);
    if (!rxe_differs("checks neither")) {
        CHECK_REFUSED(IBV_QPS_RTR, path_mtu, 0, EINVAL);
        CHECK_REFUSED(IBV_QPS_RTR, max_dest_rd_atomic, 255, EINVAL);
    }
    move_to(e, IBV_QPS_RTR);
    CHECK_REFUSED(IBV_QPS_RTS, timeout, 32, EINVAL);
    CHECK_REFUSED(IBV_QPS_RTS, max_rd_atomic, 255, EINVAL);
    move_to(e, IBV_QPS_RTS);
    check_traffic(e);
}

CASE(controlled_qkey_needs_privilege, ALONE)
{
    /* Gives up every capability, in case we are root. */
    struct __user_cap_header_struct self = {_LINUX_CAPABILITY_VERSION_3};
    CHECK_EQ(syscall(SYS_capset, &self, (struct __user_cap_data_struct[2]){0}), 0);
    struct end *e = open_end(s, OPTIONS(.type = IBV_QPT_UD));
    CHECK_REFUSED(IBV_QPS_INIT, qkey, 0x80010000, EPERM);
}

CASE(qp_works_again_after_reset, EVERYWHERE)
{
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= IBV_QPT_UD; type++) {
        struct end *e = connect_ends(s, OPTIONS(.type = type));
        for (int round = 0; round < 4; round++) {
            note("QP type %d, round %d", type, round);
            check_traffic(e);
            if (round % 2)
                move_to(e, IBV_QPS_ERR);
            move_to(e, IBV_QPS_RESET);
            e->mine.psn = round * 1000;
            introduce(e);
            bring_to(e, IBV_QPS_RTS);
        }
        check_traffic(e);
    }
}
