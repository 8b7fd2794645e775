/* A CQ's capacity, and notification through a completion channel. */
#include "end.h"

#include <pthread.h>
#include <signal.h>

CASE(capacity_is_one_below_a_power_of_two, ALONE)
{
    const int asked[] = {1, 2, 3, 4, 100, 255, 256}, given[] = {1, 3, 3, 7, 127, 255, 511};
    struct end *e = open_end(s, OPTIONS());
    for (size_t i = 0; i < COUNT(asked); i++) {
        struct ibv_cq *cq = ibv_create_cq(e->context, asked[i], NULL, NULL, 0);
        CHECK(cq);
        CHECK_EQ(cq->cqe, given[i]);
        CHECK_EQ(ibv_destroy_cq(cq), 0);
    }
}

CASE(full_cq_loses_nothing, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.cqe = 7));
    for (int id = 0; id < 7; id++)
        POST(e, request(e, IBV_WR_RDMA_WRITE, id, 8));
    CHECK(no_event_comes(e));
    for (int id = 0; id < 7; id++)
        EXPECT(e->send_cq, id, SUCCESS);
}

static void check_overrun(struct end *e, struct ibv_cq *cq)
{
    EXPECT_EVENT(e, CQ_ERR, cq);
    if (!rxe_differs("carries on after an overrun")) {
        EXPECT_EVENT(e, QP_FATAL, e->qp);
        CHECK_EQ(state_of(e->qp), IBV_QPS_ERR);
        CHECK(no_event_comes(e));
    }
}

CASE(send_overrun_is_fatal, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS(.cqe = 7));
    if (s->requester) {
        for (int id = 0; id < 8; id++)
            POST(e, request(e, IBV_WR_RDMA_WRITE, id, 8));
        check_overrun(e, e->send_cq);
    }
}

CASE(receive_overrun_is_fatal, PAIRS)
{
    struct end *e = connect_ends(s, OPTIONS(.cqe = 7));
    for (int id = 0; id < 8; id++) {
        if (s->responder)
            RECEIVE(e, id, 0, 8);
        else
            POST(e, unsignaled(request(e, IBV_WR_SEND, id, 8)));
    }
    if (s->responder)
        check_overrun(e, e->recv_cq);
}

static void expect_notification(struct end *e, struct ibv_cq *expected)
{
    struct ibv_cq *cq;
    void *cq_context;
    CHECK_EQ(ibv_get_cq_event(e->channel, &cq, &cq_context), 0);
    CHECK(cq == expected && cq_context == e);
    ibv_ack_cq_events(cq, 1);
}

/* Sends one message, and checks whether the responder, which does not poll, is notified of it. */
static void check_notified(struct end *e, enum ibv_wr_opcode opcode, int flags, bool notified)
{
    if (e->side->responder)
        RECEIVE(e, 1, 0, GRH_SIZE + 8);
    meet(e->side);
    if (e->side->requester) {
        struct request r = request(e, opcode, 1, 8);
        r.wr.send_flags |= flags;
        POST(e, r);
        EXPECT(e->send_cq, 1, SUCCESS);
    }
    meet(e->side);
    if (e->side->responder) {
        CHECK_EQ(readable_within(e->channel->fd, notified ? PATIENCE_MS : QUIET_MS), notified);
        if (notified)
            expect_notification(e, e->recv_cq);
        CHECK(!readable_within(e->channel->fd, 0));
        EXPECT(e->recv_cq, 1, SUCCESS);
    }
}

CASE(each_arming_notifies_once, EVERYWHERE)
{
    struct end *e = connect_ends(s, OPTIONS(.channel = true));
    check_notified(e, IBV_WR_SEND, 0, false);
    CHECK_EQ(ibv_req_notify_cq(e->recv_cq, 0), 0);
    CHECK_EQ(ibv_req_notify_cq(e->recv_cq, 0), 0);
    check_notified(e, IBV_WR_SEND, 0, true);
    check_notified(e, IBV_WR_SEND, IBV_SEND_SOLICITED, false);
}

CASE(a_completion_between_an_empty_poll_and_arming_notifies, ALONE,
     .rxe_differs = "only later completions notify")
{
    struct end *e = connect_ends(s, OPTIONS(.channel = true));
    struct ibv_wc wc;
    RECEIVE(e, 1, 0, 8);
    CHECK_EQ(ibv_poll_cq(e->recv_cq, 1, &wc), 0);
    move_to(e, IBV_QPS_ERR);
    CHECK_EQ(ibv_req_notify_cq(e->recv_cq, 0), 0);
    CHECK(readable_within(e->channel->fd, 5000));
    expect_notification(e, e->recv_cq);
}

CASE(solicited_only_ignores_other_messages, EVERYWHERE)
{
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= IBV_QPT_UD; type++) {
        note("QP type %d", type);
        struct end *e = connect_ends(s, OPTIONS(.type = type, .channel = true));
        CHECK_EQ(ibv_req_notify_cq(e->recv_cq, 1), 0);
        check_notified(e, IBV_WR_SEND, 0, false);
        check_notified(e, IBV_WR_SEND, IBV_SEND_SOLICITED, true);
        CHECK_EQ(ibv_req_notify_cq(e->recv_cq, 1), 0);
        check_notified(e, type == IBV_QPT_UD ? IBV_WR_SEND_WITH_IMM : IBV_WR_RDMA_WRITE_WITH_IMM,
                       IBV_SEND_SOLICITED, true);
    }
}

CASE(solicited_only_does_not_narrow_an_arming, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.channel = true));
    CHECK_EQ(ibv_req_notify_cq(e->recv_cq, 0), 0);
    CHECK_EQ(ibv_req_notify_cq(e->recv_cq, 1), 0);
    check_notified(e, IBV_WR_SEND, 0, true);
}

CASE(errors_count_as_solicited, ALONE, .rxe_differs = "a flush does not notify")
{
    struct end *e = connect_ends(s, OPTIONS(.channel = true));
    RECEIVE(e, 1, 0, 8);
    CHECK_EQ(ibv_req_notify_cq(e->recv_cq, 1), 0);
    move_to(e, IBV_QPS_ERR);
    CHECK(readable_within(e->channel->fd, 5000));
    expect_notification(e, e->recv_cq);
}

CASE(sender_that_sleeps_is_notified, EVERYWHERE)
{
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                          IBV_WR_ATOMIC_FETCH_AND_ADD};
    struct end *e = connect_ends(s, OPTIONS(.channel = true, .size = 4 * MiB));
    for (int id = 0; s->requester && id < 6; id++) {
        CHECK_EQ(ibv_req_notify_cq(e->send_cq, 0), 0);
        POST(e, request(e, opcodes[id % 3], id, id % 3 == 2 ? 8 : 4 * MiB));
        expect_notification(e, e->send_cq);
        EXPECT(e->send_cq, id, SUCCESS);
    }
}

/* A lost wake-up leaves both sides asleep. */
CASE(sleeping_ping_pong, PAIRS)
{
    struct end *e = connect_ends(s, OPTIONS(.channel = true));
    RECEIVE(e, 0, 0, 8);
    for (int round = 0; round < 1000; round++) {
        if (s->requester)
            POST(e, request(e, IBV_WR_SEND, round, 8));
        struct ibv_wc wc;
        CHECK_EQ(ibv_req_notify_cq(e->recv_cq, 0), 0);
        while (ibv_poll_cq(e->recv_cq, 1, &wc) == 0) {
            expect_notification(e, e->recv_cq);
            CHECK_EQ(ibv_req_notify_cq(e->recv_cq, 0), 0);
        }
        CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == (uint64_t)round);
        RECEIVE(e, round + 1, 0, 8);
        if (s->responder)
            POST(e, request(e, IBV_WR_SEND, round, 8));
        EXPECT(e->send_cq, round, SUCCESS);
    }
}

CASE(nonblocking_descriptors_give_eagain, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.channel = true));
    struct ibv_async_event event;
    struct ibv_cq *cq;
    void *cq_context;
    set_nonblocking(e->channel->fd);
    set_nonblocking(e->context->async_fd);
    CHECK_FAILS(ibv_get_async_event(e->context, &event), -1, EAGAIN);
    CHECK_FAILS(ibv_get_cq_event(e->channel, &cq, &cq_context), -1, EAGAIN);
    CHECK_EQ(ibv_req_notify_cq(e->recv_cq, 0), 0);
    check_notified(e, IBV_WR_SEND, 0, true);
    CHECK_FAILS(ibv_get_cq_event(e->channel, &cq, &cq_context), -1, EAGAIN);
}

/* These return the errno of a failed wait. */
static void *wait_for_completion(void *end)
{
    struct ibv_cq *cq;
    void *cq_context;
    return (void *)(long)(ibv_get_cq_event(((struct end *)end)->channel, &cq, &cq_context) ? errno
                                                                                           : 0);
}

static void *wait_for_async_event(void *end)
{
    struct ibv_async_event event;
    return (void *)(long)(ibv_get_async_event(((struct end *)end)->context, &event) ? errno : 0);
}

static void *(*const waits[])(void *) = {wait_for_completion, wait_for_async_event};

CASE(waiting_thread_can_be_cancelled, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.channel = true));
    CHECK_EQ(ibv_req_notify_cq(e->recv_cq, 0), 0);
    /* Once as the wait begins, and once when it is under way. */
    for (int round = 0; round < 4; round++) {
        pthread_t thread;
        void *result;
        CHECK_EQ(pthread_create(&thread, NULL, waits[round % 2], e), 0);
        sleep_ms(round / 2 * QUIET_MS);
        CHECK_EQ(pthread_cancel(thread), 0);
        CHECK_EQ(pthread_join(thread, &result), 0);
        CHECK(result == PTHREAD_CANCELED);
    }
    check_notified(e, IBV_WR_SEND, 0, true);
}

static void do_nothing(int signal) { (void)signal; }

CASE(signal_interrupts_a_wait, ALONE)
{
    struct end *e = connect_ends(s, OPTIONS(.channel = true));
    CHECK_EQ(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = do_nothing}, NULL), 0);
    for (size_t i = 0; i < COUNT(waits); i++) {
        pthread_t thread;
        void *error;
        CHECK_EQ(pthread_create(&thread, NULL, waits[i], e), 0);
        AWAIT((pthread_kill(thread, SIGUSR1), pthread_tryjoin_np(thread, &error) == 0));
        CHECK_EQ((long)error, EINTR);
    }
}
