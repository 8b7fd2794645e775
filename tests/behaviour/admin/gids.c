/* The GID table, as addresses come and go. The requester changes them; the responder holds them. */
#include <unistd.h>

#include "interface.h"

/* The index of IP(2), the address that these cases delete. */
#define SLOT 2

static struct end *start(struct side *s)
{
    make_interface(s);
    struct end *e = open_end(s, OPTIONS());
    if (s->requester)
        CHECK_EQ(add_address(e->context, IP(2)), SLOT);
    AWAIT(index_of(e->context, IP(2)) == SLOT);
    s->gid_index = SLOT;
    meet(s);
    return e;
}

static struct ibv_ah *create_ah(struct end *e)
{
    struct ibv_qp_attr attr = attributes_for(e, IBV_QPS_RTR);
    return ibv_create_ah(e->pd, &attr.ah_attr);
}

static void check_reads_as_empty(struct end *e)
{
    union ibv_gid gid = {.raw = {1}};
    struct ibv_gid_entry entries[8];
    CHECK_EQ(ibv_query_gid(e->context, 1, SLOT, &gid), 0);
    CHECK(is_zero(gid.raw, sizeof gid));
    CHECK_EQ(ibv_query_gid_ex(e->context, 1, SLOT, entries, 0), ENODATA);
    ssize_t count = ibv_query_gid_table(e->context, entries, COUNT(entries), 0);
    CHECK(count >= 2);
    while (count--)
        CHECK(entries[count].gid_index != SLOT);
    CHECK_FAILS(create_ah(e), NULL, ENODATA);
}

CASE(every_context_hears_of_a_change_after_it_shows, PAIRS)
{
    make_interface(s);
    struct end *e = open_end(s, OPTIONS());
    const char *verbs[] = {"add", "delete"};
    for (int deleted = 0; deleted < 2; deleted++) {
        CHECK(no_event_comes(e));
        meet(s);
        if (s->requester)
            shell("ip address %s %s/24 dev " INTERFACE, verbs[deleted], IP(2));
        await_port_event(e->context, IBV_EVENT_GID_CHANGE);
        CHECK_EQ(index_of(e->context, IP(2)), deleted ? -1 : SLOT);
    }
    CHECK(no_event_comes(e));
}

CASE(deletion_leaves_a_hole_for_the_next_address, ALONE)
{
    struct end *e = start(s);
    CHECK_EQ(add_address(e->context, IP(3)), SLOT + 1);
    delete_address(e->context, IP(2));
    CHECK_EQ(index_of(e->context, IP(3)), SLOT + 1);
    check_reads_as_empty(e);
    move_to(e, IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes_for(e, IBV_QPS_RTR);
    int mask = IBV_QP_STATE | required_mask(IBV_QPT_RC, IBV_QPS_RTR);
    CHECK_EQ(ibv_modify_qp(e->qp, &attr, mask), ENODATA);
    CHECK_EQ(add_address(e->context, IP(4)), SLOT);
}

/* Deletes the address that an object of type `holder` in the responder's process refers to. */
static void check_pending(struct end *e, const char *holder)
{
    pid_t pid = trade_pids(e->side);
    if (e->side->requester) {
        delete_address(e->context, IP(2));
        check_reads_as_empty(e);
        CHECK_EQ(add_address(e->context, IP(2)), SLOT + 1);
        if (!rxe_differs("nothing shows who holds a GID"))
            shell("\"$SOFTVERBS_EXE\" gids | grep -E '^" DEVICE " +%d +%s +" INTERFACE
                  " +pending: held by %s [0-9]+ of pid %d '",
                  SLOT, IP(2), holder, pid);
    }
    meet(e->side);
}

static void check_free(struct end *e)
{
    if (e->side->requester)
        CHECK_EQ(add_address(e->context, IP(4)), SLOT);
}

CASE(an_address_handle_keeps_its_slot_pending, PROCESSES | ALONE)
{
    struct end *e = start(s);
    struct ibv_ah *first = NULL, *last = NULL;
    if (s->responder)
        CHECK((first = create_ah(e)) && (last = create_ah(e)) && !ibv_destroy_ah(first));
    check_pending(e, "ah");
    if (s->responder)
        CHECK_EQ(ibv_destroy_ah(last), 0);
    meet(s);
    check_free(e);
}

CASE(a_qp_keeps_its_slot_pending_even_in_reset, PROCESSES)
{
    struct end *e = start(s);
    if (s->responder) {
        bring_to(e, IBV_QPS_RTR);
        move_to(e, IBV_QPS_RESET);
    }
    check_pending(e, "qp");
    CHECK_EQ(ibv_destroy_qp(e->qp), 0);
    e->qp = NULL;
    meet(s);
    check_free(e);
}

CASE(a_bound_id_keeps_its_slot_pending, PROCESSES)
{
    struct end *e = start(s);
    struct rdma_cm_id *id = new_id(open_channel(s), RDMA_PS_TCP);
    if (s->responder)
        CHECK_EQ(rdma_bind_addr(id, ADDRESS(IP(2), 0)), 0);
    check_pending(e, "cm_id");
    destroy_id(&id);
    meet(s);
    check_free(e);
}

CASE(a_holder_that_is_killed_lets_go, PROCESSES, .responder_dies = true)
{
    struct end *e = start(s);
    pid_t pid = trade_pids(s);
    if (s->responder)
        CHECK(create_ah(e));
    check_pending(e, "ah");
    if (s->responder)
        pause();
    kill_process(pid);
    check_free(e);
}

CASE(a_join_whose_event_is_never_fetched_holds_nothing, ALONE)
{
    struct end *e = start(s);
    struct rdma_event_channel *channel = open_channel(s);
    for (int round = 0; round < 1000; round++) {
        note("round %d", round);
        struct rdma_cm_id *id = new_id(channel, RDMA_PS_UDP);
        CHECK_EQ(rdma_bind_addr(id, ADDRESS(IP(2), 0)), 0);
        CHECK_EQ(rdma_join_multicast(id, ADDRESS("239.1.2.3", 0), NULL), 0);
        if (round % 2)
            CHECK_EQ(rdma_leave_multicast(id, ADDRESS("239.1.2.3", 0)), 0);
        destroy_id(&id);
    }
    note("replacing the address");
    delete_address(e->context, IP(2));
    check_free(e);
}
