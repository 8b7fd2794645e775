/* What a program sees of each fault that leaves its device working. */
#include <arpa/inet.h>
#include <stdio.h>

#include "cm.h"
#include "end.h"
#include "outside.h"

#define NEEDS_PACKETS .only_on_wire = "the local link has no packets"
#define DELAY_MS 40

static void inject_at(bool is_hit, struct side *s, const char *fault)
{
    if (is_hit)
        inject(fault);
    meet(s);
}

CASE(the_nth_call_fails_and_leaves_nothing, ALONE, NEEDS_FAULTS)
{
    struct end *e = connect_ends(s, OPTIONS());
    inject("ibv_reg_mr=EFAULT@2");
    for (int call = 1; call <= 3; call++) {
        struct ibv_mr *mr = ibv_reg_mr(e->pd, e->local, 8, 0);
        CHECK_EQ(mr ? ibv_dereg_mr(mr) : errno, call == 2 ? EFAULT : 0);
    }
    inject("ibv_post_recv");
    CHECK_EQ(try_receive(e, 1, NULL, 0), ENOMEM);
    inject("ibv_post_send=EINVAL");
    CHECK_EQ(try_post(e, request(e, IBV_WR_SEND, 1, 8)), EINVAL);
    CHECK(stays_empty(e->send_cq));
    check_traffic(e);
}

CASE(a_connect_that_was_failed_can_be_made_again, PROCESSES, NEEDS_FAULTS)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    if (s->requester) {
        inject("rdma_connect=ENETUNREACH");
        CHECK_FAILS(rdma_connect(l->active, NULL), -1, ENETUNREACH);
    }
    send_request(l);
    accept_request(l);
    check_link_traffic(l);
}

CASE(the_nth_request_fails_and_the_rest_are_flushed, PROCESSES, NEEDS_FAULTS)
{
    struct end *e = connect_ends(s, OPTIONS());
    warm_up(e, IBV_WR_RDMA_WRITE, 8);
    if (s->requester) {
        inject("request=REM_ACCESS_ERR@2");
        RECEIVE(e, 9, 0, 8);
        fill(e->local, 300, 1);
        for (int id = 1; id <= 3; id++)
            POST(e, unsignaled(request(e, IBV_WR_RDMA_WRITE, id, 100 * id)));
        EXPECT(e->send_cq, 2, REM_ACCESS_ERR);
        EXPECT(e->send_cq, 3, WR_FLUSH_ERR);
        EXPECT(e->recv_cq, 9, WR_FLUSH_ERR);
        CHECK_EQ(state_of(e->qp), IBV_QPS_ERR);
    }
    meet(s);
    if (s->responder) {
        CHECK_FILLED(e->exposed, 100, 1);
        CHECK(is_zero(e->exposed + 100, 200));
    }
}

CASE(a_failed_datagram_stops_only_the_send_queue, ALONE, NEEDS_FAULTS)
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UD));
    inject("request=LOC_PROT_ERR");
    RECEIVE(e, 9, 0, 100);
    POST(e, request(e, IBV_WR_SEND, 1, 8));
    EXPECT(e->send_cq, 1, LOC_PROT_ERR);
    CHECK_EQ(state_of(e->qp), IBV_QPS_SQE);
    CHECK(stays_empty(e->recv_cq));
}

CASE(a_fault_waits_for_a_count_or_a_time, ALONE, NEEDS_FAULTS)
{
    struct end *e = connect_ends(s, OPTIONS());
    inject("fatal@3");
    for (int id = 1; id <= 3; id++) {
        POST(e, request(e, IBV_WR_RDMA_WRITE, id, 8));
        CHECK_EQ(NEXT_COMPLETION(e->send_cq).status, id < 3 ? 0 : IBV_WC_WR_FLUSH_ERR);
    }
    EXPECT_EVENT(e, DEVICE_FATAL, NULL);

    e = connect_ends(s, OPTIONS());
    double start = now_ms();
    inject("port-down@100ms");
    EXPECT_EVENT(e, PORT_ERR, NULL);
    CHECK(now_ms() - start >= 100);
}

CASE(clear_undoes_what_stands_and_what_waits, ALONE, NEEDS_FAULTS)
{
    struct end *e = connect_ends(s, OPTIONS());
    for (const char **it = (const char *[]){"ibv_alloc_pd", "max_qp=1", "remove", 0}; *it; it++)
        inject(*it);
    EXPECT_EVENT(e, DEVICE_FATAL, NULL);
    inject("clear");
    check_traffic(connect_ends(s, OPTIONS()));
}

CASE(limits_are_stated_and_kept, ALONE, NEEDS_FAULTS)
{
    struct end *e = open_end(s, OPTIONS());
    const char *faults[] = {"max_qp=2", "max_cqe=255", "max_qp_wr=16", "max_qp_rd_atom=2",
                            "max_mr_size=8K"};
    for (size_t i = 0; i < COUNT(faults); i++)
        inject(faults[i]);
    struct ibv_device_attr most;
    CHECK_EQ(ibv_query_device(e->context, &most), 0);
    CHECK(most.max_qp == 2 && most.max_cqe == 255 && most.max_qp_wr == 16);
    CHECK(most.max_qp_rd_atom == 2 && most.max_mr_size == 8 * KiB);

    struct ibv_qp_init_attr init = {
        .send_cq = e->send_cq, .recv_cq = e->recv_cq, .cap = {17}, .qp_type = IBV_QPT_RC};
    CHECK_FAILS(ibv_create_qp(e->pd, &init), NULL, EINVAL);
    init.cap.max_send_wr = 16;
    struct ibv_qp *second = ibv_create_qp(e->pd, &init);
    CHECK(second);
    CHECK_FAILS(ibv_create_qp(e->pd, &init), NULL, ENOMEM);
    CHECK_EQ(ibv_destroy_qp(second), 0);
    CHECK_EQ(ibv_destroy_qp(create_qp(e)), 0);
    CHECK_FAILS(ibv_create_cq(e->context, 256, NULL, NULL, 0), NULL, EINVAL);
    CHECK_FAILS(ibv_reg_mr(e->pd, e->local, 8 * KiB + 1, 0), NULL, EINVAL);

    move_to(e, IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes_for(e, IBV_QPS_RTR);
    int mask = IBV_QP_STATE | required_mask(IBV_QPT_RC, IBV_QPS_RTR);
    for (attr.max_dest_rd_atomic = 3; attr.max_dest_rd_atomic > 1; attr.max_dest_rd_atomic--)
        CHECK_EQ(ibv_modify_qp(e->qp, &attr, mask), attr.max_dest_rd_atomic > 2 ? EINVAL : 0);
}

CASE(memlock_counts_the_pages_of_each_region, ALONE, NEEDS_FAULTS)
{
    struct end *e = open_end(s, OPTIONS(.size = 64 * KiB));
    inject("memlock=136K");
    struct ibv_mr *two_pages = ibv_reg_mr(e->pd, e->local + 4095, 2, 0);
    CHECK(two_pages);
    CHECK_FAILS(ibv_reg_mr(e->pd, e->local, 1, 0), NULL, ENOMEM);
    struct ibv_mr *unpinned = ibv_reg_mr(e->pd, e->local, 64 * KiB, IBV_ACCESS_ON_DEMAND);
    CHECK(unpinned && !ibv_dereg_mr(unpinned) && !ibv_dereg_mr(two_pages));
    CHECK((two_pages = ibv_reg_mr(e->pd, e->local, 8 * KiB, 0)) && !ibv_dereg_mr(two_pages));
}

static int index_of(struct end *e, const union ibv_gid *wanted)
{
    union ibv_gid gid;
    for (int index = 0; index < e->port.gid_tbl_len; index++)
        if (!ibv_query_gid(e->context, 1, index, &gid) && !memcmp(&gid, wanted, sizeof gid))
            return index;
    return -1;
}

CASE(gids_go_and_come, ALONE, NEEDS_FAULTS)
{
    struct end *e = open_end(s, OPTIONS());
    char fault[32];
    snprintf(fault, sizeof fault, "gid-remove=%d", s->gid_index);
    inject(fault);
    EXPECT_EVENT(e, GID_CHANGE, NULL);
    CHECK_EQ(index_of(e, &e->mine.gid), -1);
    struct ibv_ah_attr way = attributes_for(e, IBV_QPS_RTR).ah_attr;
    CHECK_FAILS(ibv_create_ah(e->pd, &way), NULL, ENODATA);

    union ibv_gid added;
    inet_pton(AF_INET6, "2001:db8::7", &added);
    inject("gid-add=2001:db8::7");
    EXPECT_EVENT(e, GID_CHANGE, NULL);
    CHECK(index_of(e, &added) > s->gid_index);
    inject("clear");
    CHECK(index_of(e, &e->mine.gid) == s->gid_index && index_of(e, &added) == -1);
}

CASE(a_partition_loses_all_and_raises_no_event, PROCESSES, NEEDS_FAULTS)
{
    struct end *patient = connect_ends(s, OPTIONS(.timeout = 18, .retry_cnt = 7));
    struct end *hasty = connect_ends(s, OPTIONS(.timeout = 12, .retry_cnt = 1));
    warm_up(patient, IBV_WR_RDMA_WRITE, 4 * KiB);
    inject_at(s->responder, s, "partition");
    if (s->requester) {
        fill(patient->local, 4 * KiB, 1);
        POST(patient, request(patient, IBV_WR_RDMA_WRITE, 1, 4 * KiB));
    }
    POST(hasty, request(hasty, IBV_WR_RDMA_WRITE, 2, 8));
    EXPECT(hasty->send_cq, 2, RETRY_EXC_ERR);
    CHECK(no_event_comes(patient) && is_zero(patient->exposed, 4 * KiB));
    CHECK(!ibv_query_port(hasty->context, 1, &hasty->port) && hasty->port.state == IBV_PORT_ACTIVE);
    meet(s);
    inject_at(s->responder, s, "clear");
    if (s->requester)
        EXPECT(patient->send_cq, 1, SUCCESS);
    meet(s);
    if (s->responder)
        CHECK_FILLED(patient->exposed, 4 * KiB, 1);
}

CASE(a_delay_at_either_end_slows_every_operation, PROCESSES, NEEDS_FAULTS)
{
    struct end *e = connect_ends(s, OPTIONS());
    enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND};
    for (int at_requester = 0; at_requester < 2; at_requester++) {
        warm_up(e, IBV_WR_RDMA_WRITE, 64 * KiB);
        RECEIVE(e, 1, 0, 8);
        inject_at(s->requester == at_requester, s, "delay=40ms");
        for (size_t i = 0; s->requester && i < COUNT(opcodes); i++) {
            note("opcode %d, with the delay at end %d", opcodes[i], at_requester);
            double start = now_ms();
            POST(e, request(e, opcodes[i], 2, 8));
            EXPECT(e->send_cq, 2, SUCCESS);
            CHECK(now_ms() - start >= DELAY_MS);
        }
        if (s->responder)
            EXPECT(e->recv_cq, 1, SUCCESS);
        meet(s);
        inject_at(true, s, "clear");
    }
}

CASE(a_delay_slows_the_connection_manager, PROCESSES, NEEDS_FAULTS)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    double start = now_ms();
    inject_at(s->responder, s, "delay=40ms");
    send_request(l);
    CHECK(!s->responder || now_ms() - start >= DELAY_MS);
    accept_request(l);
    check_link_traffic(l);
}

CASE(a_reliable_connection_hides_every_packet_fault, PROCESSES, NEEDS_FAULTS, NEEDS_PACKETS)
{
    struct end *e = connect_ends(s, OPTIONS(.size = 256 * KiB));
    const char *faults[] = {"loss=3%", "reorder=3%", "duplicate=3%", "corrupt=3%"};
    for (size_t i = 0; i < COUNT(faults); i++)
        inject_at(true, s, faults[i]);
    if (s->requester) {
        for (uint64_t sum = 0; sum < 50; sum++) {
            struct request add = request(e, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 8);
            add.wr.wr.atomic.compare_add = 1;
            POST(e, add);
            EXPECT(e->send_cq, 1, SUCCESS);
            CHECK_EQ(*(uint64_t *)e->local, sum);
        }
        fill(e->local, 256 * KiB, 1);
        POST(e, request(e, IBV_WR_RDMA_WRITE, 2, 256 * KiB));
        EXPECT(e->send_cq, 2, SUCCESS);
        memset(e->local, 0, 256 * KiB);
        POST(e, request(e, IBV_WR_RDMA_READ, 3, 256 * KiB));
        EXPECT(e->send_cq, 3, SUCCESS);
        CHECK_FILLED(e->local, 256 * KiB, 1);
    }
}

/* Sends one datagram that meets the fault and one that does not. Returns their lengths as digits.
 */
static int arrivals_under(struct end *e, const char *fault, int count)
{
    int digits = 0;
    for (int i = 0; i < count; i++)
        RECEIVE(e, 1, 0, 100);
    inject(fault);
    POST(e, request(e, IBV_WR_SEND, 2, 1));
    inject("clear");
    POST(e, request(e, IBV_WR_SEND, 2, 2));
    for (int i = 0; i < count; i++)
        digits = 10 * digits + EXPECT(e->recv_cq, 1, SUCCESS).byte_len - GRH_SIZE;
    return digits;
}

CASE(datagrams_show_each_packet_fault, ALONE, NEEDS_FAULTS, NEEDS_PACKETS)
{
    struct end *e = connect_ends(s, OPTIONS(.type = IBV_QPT_UD, .depth = 64));
    CHECK_EQ(arrivals_under(e, "loss=100%", 1), 2);
    CHECK_EQ(arrivals_under(e, "corrupt=100%", 1), 2);
    CHECK_EQ(arrivals_under(e, "duplicate=100%", 3), 112);

    inject("reorder=50%");
    int overtaken = 0;
    for (int i = 0; i < 50; i++) {
        RECEIVE(e, 1, 0, 100);
        POST(e, request(e, IBV_WR_SEND, 2, i));
    }
    for (int i = 0; i < 50; i++)
        overtaken += (int)EXPECT(e->recv_cq, 1, SUCCESS).byte_len != GRH_SIZE + i;
    CHECK(overtaken > 0);
}

CASE(late_requests_use_their_buffers_once_the_thread_waits, PROCESSES, NEEDS_FAULTS)
{
    struct end *e = connect_ends(s, OPTIONS());
    warm_up(e, IBV_WR_RDMA_WRITE, 100);
    if (s->requester) {
        inject("late=1m");
        POST(e, request(e, IBV_WR_RDMA_WRITE, 1, 100));
        fill(e->local, 100, 1);
        EXPECT(e->send_cq, 1, SUCCESS);

        memset(e->local, 0, 100);
        POST(e, request(e, IBV_WR_RDMA_READ, 2, 100));
        sleep_ms(QUIET_MS);
        CHECK(is_zero(e->local, 100));
        EXPECT(e->send_cq, 2, SUCCESS);
        CHECK_FILLED(e->local, 100, 1);

        /* A thread that never waits still gets its turn. */
        inject("late=5ms");
        POST(e, request(e, IBV_WR_SEND, 3, 8));
    } else {
        RECEIVE(e, 4, 0, 8);
        EXPECT(e->recv_cq, 4, SUCCESS);
    }
}
