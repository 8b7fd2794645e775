/* A peer's copy that is held up must not land in memory that has changed hands meanwhile. */
#include "end.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096

static int deregister(void *argument)
{
    struct end *e = argument;
    int result = ibv_dereg_mr(e->exposed_mr);
    e->exposed_mr = NULL;
    return result;
}

static int write_everything(void *argument)
{
    struct end *e = argument;
    POST(e, request(e, IBV_WR_RDMA_WRITE, 1, e->options.size));
    return NEXT_COMPLETION(e->send_cq).status;
}

CASE(dereg_waits_for_a_copy_that_waits_for_a_page, PROCESSES)
{
    struct end *e = connect_ends(s, OPTIONS(.size = 2 * PAGE));
    struct background *call = NULL;
    int faults = -1;
    warm_up(e, IBV_WR_RDMA_WRITE, 8);
    if (s->requester) {
        struct uffdio_register missing = {{(uintptr_t)e->local + PAGE, PAGE},
                                          UFFDIO_REGISTER_MODE_MISSING};
        CHECK((faults = syscall(SYS_userfaultfd, O_NONBLOCK)) >= 0);
        CHECK_EQ(ioctl(faults, UFFDIO_API, &(struct uffdio_api){UFFD_API}), 0);
        CHECK_EQ(ioctl(faults, UFFDIO_REGISTER, &missing), 0);
        call = start_background(write_everything, e);
        CHECK(readable_within(faults, PATIENCE_MS));
    }
    meet(s);
    if (s->responder)
        CHECK(still_blocked(call = start_background(deregister, e)));
    meet(s);
    if (s->requester)
        close(faults);
    CHECK_EQ(finish_background(call), 0);
}

static bool stops_before_copy;

/* Stands before libc's, as a breakpoint would. */
ssize_t process_vm_writev(pid_t pid, const struct iovec *local, unsigned long local_count,
                          const struct iovec *remote, unsigned long remote_count,
                          unsigned long flags)
{
    if (stops_before_copy)
        raise(SIGSTOP);
    return syscall(SYS_process_vm_writev, pid, local, local_count, remote, remote_count, flags);
}

static pid_t other_thread(void)
{
    pid_t found = 0;
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *entry; (entry = readdir(threads));)
        if (atoi(entry->d_name) > getpid())
            found = atoi(entry->d_name);
    closedir(threads);
    return found;
}

/* What the three processes of the next case tell each other. */
struct notes {
    struct card target, writer;
    pid_t targets_thread;
    bool target_is_ready, writer_is_ready, is_done;
};

static struct end *connect_by_notes(struct side *s, uint8_t *buffer, volatile struct notes *notes)
{
    struct end *e = open_end(s, OPTIONS(.timeout = 8));
    if (buffer) {
        e->mine.address = (uintptr_t)buffer;
        e->mine.rkey = ibv_reg_mr(e->pd, buffer, PAGE, FULL_ACCESS)->rkey;
    }
    *(buffer ? &notes->target : &notes->writer) = e->mine;
    *(buffer ? &notes->target_is_ready : &notes->writer_is_ready) = true;
    AWAIT(notes->target_is_ready && notes->writer_is_ready);
    e->peer = buffer ? notes->writer : notes->target;
    bring_to(e, IBV_QPS_RTS);
    return e;
}

static int await_child(pid_t child, int flags)
{
    int status;
    CHECK_EQ(waitpid(child, &status, flags), child);
    return status;
}

/* Like fork, but fails until the kernel has freed the id. */
static pid_t fork_as(pid_t wanted)
{
    FILE *last_pid = fopen("/proc/sys/kernel/ns_last_pid", "w");
    CHECK(last_pid && fprintf(last_pid, "%d", wanted - 1) && !fclose(last_pid));
    pid_t child = fork();
    if (!child && getpid() != wanted)
        _exit(0);
    return !child || child == wanted ? child : -1;
}

/* The bystander has the dead target's thread id, and memory at the same address. */
static void check_bystander_is_safe(struct side *s, bool stops_inside_post)
{
    uint8_t *buffer = map_buffer(PAGE);
    volatile struct notes *notes =
        mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t target = fork(), writer, bystander;
    if (!target) {
        connect_by_notes(s, buffer, notes);
        notes->targets_thread = other_thread();
        pause();
    }
    if (!(writer = fork())) {
        struct end *e = connect_by_notes(s, NULL, notes);
        AWAIT(notes->targets_thread);
        memset(e->local, 0xff, 8);
        for (int id = 0; id < 3; id++) {
            if (id == 2 && !(stops_before_copy = stops_inside_post))
                raise(SIGSTOP);
            POST(e, request(e, IBV_WR_RDMA_WRITE, id, 8));
            CHECK_EQ(NEXT_COMPLETION(e->send_cq).status, id < 2 ? 0 : IBV_WC_RETRY_EXC_ERR);
        }
        _exit(0);
    }
    CHECK(WIFSTOPPED(await_child(writer, WUNTRACED)));
    kill(target, SIGKILL);
    await_child(target, 0);
    /* The broker has heard of the death once it has answered a later call. */
    ibv_free_device_list(ibv_get_device_list(NULL));

    AWAIT((bystander = fork_as(notes->targets_thread)) >= 0);
    if (!bystander) {
        AWAIT(notes->is_done);
        _exit(!is_zero(buffer, PAGE));
    }
    kill(writer, SIGCONT);
    int writers_status = await_child(writer, 0);
    notes->is_done = true;
    CHECK_EQ(await_child(bystander, 0), 0);
    CHECK_EQ(writers_status, 0);
}

CASE(write_to_a_dead_peer_spares_whoever_has_its_id, ALONE) { check_bystander_is_safe(s, false); }
CASE(so_does_one_that_was_stopped_at_its_system_call, ALONE) { check_bystander_is_safe(s, true); }
