/* What a forked child, such as a daemon, finds when it turns to its parent's objects. */
#include "cm.h"
#include "end.h"
#include "outside.h"

#include <sys/wait.h>
#include <unistd.h>

#define SHARED_ON_LINUX .not_on_rxe = "on Linux a child shares its parent's objects"

static void run_in_child(void (*work)(void *), void *argument)
{
    pid_t child = fork();
    if (child == 0) {
        alarm(PATIENCE_MS / 1000);
        work(argument);
        _exit(0);
    }
    int status;
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK_EQ(status, 0);
}

static void wait_for_a_request(void *argument)
{
    struct rdma_event_channel *channel = argument;
    CHECK(readable_within(channel->fd, 0));
    CHECK_FAILS(rdma_get_cm_event(channel, &(struct rdma_cm_event *){0}), -1, EIO);
}

CASE(a_listeners_channel_wakes_the_child_with_an_error, ALONE, SHARED_ON_LINUX)
{
    struct link *l = open_link(s, RDMA_PS_TCP);
    run_in_child(wait_for_a_request, l->server);
    CHECK(!readable_within(l->server->fd, 0));
    send_request(l);
}

static void wait_for_a_completion(void *argument)
{
    struct ibv_comp_channel *channel = argument;
    CHECK(readable_within(channel->fd, 0));
    CHECK_FAILS(ibv_get_cq_event(channel, &(struct ibv_cq *){0}, &(void *){0}), -1, EIO);
}

CASE(a_completion_channel_wakes_the_child_with_an_error, ALONE, SHARED_ON_LINUX)
{
    struct end *e = open_end(s, OPTIONS(.channel = true));
    run_in_child(wait_for_a_completion, e->channel);
    CHECK(!readable_within(e->channel->fd, 0));
}

static void wait_for_the_port(void *argument)
{
    struct end *e = argument;
    int fd = e->context->async_fd;
    CHECK(readable_within(fd, 0));
    CHECK_FAILS(ibv_get_async_event(e->context, &(struct ibv_async_event){0}), -1, EAGAIN);
    CHECK(e->context->async_fd == fd && !readable_within(fd, 0));
    inject("port-down");
    EXPECT_EVENT(e, PORT_ERR, NULL);
}

CASE(the_async_descriptor_goes_on_to_serve_the_child, ALONE, NEEDS_FAULTS)
{
    struct end *e = open_end(s, OPTIONS());
    set_nonblocking(e->context->async_fd);
    run_in_child(wait_for_the_port, e);
    CHECK(no_event_comes(e));
}

static void build_a_request(void *qp)
{
    ibv_wr_start(qp);
    CHECK_EQ(ibv_wr_complete(qp), EIO);
}

static void start_polling(void *cq)
{
    CHECK_EQ(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}), EIO);
}

static int fork_to_build(void *qp) { return run_in_child(build_a_request, qp), 0; }
static int fork_to_poll(void *cq) { return run_in_child(start_polling, cq), 0; }

CASE(a_lock_that_another_thread_held_does_not_hang_the_child, ALONE, SHARED_ON_LINUX)
{
    struct end *e = connect_ends(s, OPTIONS(.send_ops = IBV_QP_EX_WITH_SEND));
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
    ibv_wr_start(qp);
    finish_background(start_background(fork_to_build, qp));
    ibv_wr_abort(qp);

    struct end flushed = *e;
    struct ibv_cq_ex *cq = ibv_create_cq_ex(e->context, &(struct ibv_cq_init_attr_ex){.cqe = 4});
    CHECK(flushed.recv_cq = ibv_cq_ex_to_cq(cq));
    flushed.qp = create_qp(&flushed);
    bring_to(&flushed, IBV_QPS_INIT);
    RECEIVE(&flushed, 1, 0, 8);
    move_to(&flushed, IBV_QPS_ERR);
    AWAIT(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) == 0);
    finish_background(start_background(fork_to_poll, cq));
    ibv_end_poll(cq);
    CHECK_EQ(ibv_destroy_qp(flushed.qp), 0);
    CHECK_EQ(ibv_destroy_cq(flushed.recv_cq), 0);
}
