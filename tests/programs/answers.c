/*
 * answers WAY [early]: a client reuses a buffer before it polls, once its peer has said in that way
 * that the message has arrived. With `early` it does not wait for that, which is a mistake.
 */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "../../examples/chaos/chaos.h"

#define WAY(name) !strcmp(way, name)

static const char *way;
static int side, note, old_file;
static atomic_int *shared_flag, heard;

static void *hear(void *unused)
{
    NEED(read(side, &(char){0}, 1) == 1);
    heard = 1;
    return NULL;
}

static void on_signal(int number)
{
    signal(number, SIG_DFL);
    heard = 1;
}

static void await_answer(void)
{
    if (WAY("read"))
        hear(NULL);
    if (WAY("spinning-recv"))
        while (recv(side, &(char){0}, 1, MSG_DONTWAIT) != 1)
            sched_yield();
    if (WAY("epoll")) {
        struct epoll_event event = {EPOLLIN};
        int set = epoll_create1(0);
        NEED(!epoll_ctl(set, EPOLL_CTL_ADD, side, &event) && epoll_wait(set, &event, 1, -1) == 1);
    }
    if (WAY("exit"))
        NEED(wait(NULL) > 0);
    if (WAY("stdio"))
        NEED(fgetc(fdopen(side, "r")) != EOF);
    if (WAY("stdin"))
        NEED(!dup2(side, 0) && getchar() != EOF);
    if (WAY("closed-stream")) {
        FILE *stream = fdopen(dup(side), "r");
        NEED(fgetc(stream) != EOF && !fclose(stream));
    }
    if (WAY("reset"))
        NEED(read(side, &(char){0}, 1) == -1 && errno == ECONNRESET);
    if (WAY("numbered-call"))
        NEED(syscall(SYS_read, side, &(char){0}, 1) == 1);
    if (WAY("numbered-poll"))
        NEED(syscall(SYS_ppoll, &(struct pollfd){side, POLLIN}, 1, NULL, NULL, 8) == 1);
    if (WAY("lock"))
        NEED(!lockf(note, F_LOCK, 0));
    if (WAY("fcntl"))
        NEED(!fcntl(note, F_SETLKW, &(struct flock){.l_type = F_WRLCK}));
    for (int ready = 0; WAY("ioctl") && !ready;)
        NEED(!ioctl(side, FIONREAD, &ready));
    for (struct stat status = {0}; WAY("growing-file") && !status.st_size;)
        NEED(!fstat(note, &status));
    while ((WAY("new-file") && access("done", F_OK)) || (WAY("unlink") && unlink("done")) ||
           (WAY("removed-file") && !access("note", F_OK)) ||
           (WAY("written-file") && pread(note, &(char){0}, 1, 0) < 1))
        sched_yield();
    /* These are no answers. */
    if (WAY("opened-file"))
        NEED(open("/proc/self/exe", O_RDONLY) >= 0);
    if (WAY("nothing"))
        NEED(read(eventfd(0, EFD_NONBLOCK), &(long){0}, 8) == -1 && !poll(NULL, 0, 0));
    if (WAY("stdio-file"))
        NEED(fgetc(fdopen(old_file, "r")) != EOF);
    while (((WAY("reading-thread") || WAY("signal")) && !heard) ||
           (WAY("shared-memory") && !*shared_flag))
        sched_yield();
}

static void between_processes(int is_early)
{
    int sockets[2];
    NEED(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    if (WAY("shared-memory"))
        shared_flag = mmap(NULL, 4, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (WAY("signal"))
        signal(SIGUSR1, on_signal);
    unlink("done");
    NEED((old_file = open("/proc/self/exe", O_RDONLY)) >= 0);
    NEED((note = open("note", O_RDWR | O_CREAT | O_TRUNC, 0600)) >= 0);
    int is_server = !fork();
    NEED(!is_server || !lockf(note, F_LOCK, 0));
    side = sockets[is_server];
    close(sockets[!is_server]);
    struct loopback l = open_loopback(IBV_QPT_RC);
    NEED(write(side, &l.client.qp->qp_num, 4) == 4);
    NEED(read(side, &l.client.attr.dest_qp_num, 4) == 4);
    connect_end(&l.client);
    receive(&l.client, 8);
    NEED(write(side, "", 1) == 1 && read(side, &(char){0}, 1) == 1);
    if (is_server) {
        complete(&l.client);
        NEED(WAY("reset") ? !close(side) : write(side, "", 1) == 1);
        NEED(write(note, "", 1) == 1 && !close(note) && !rename("note", "done"));
        if (WAY("signal"))
            NEED(!kill(getppid(), SIGUSR1));
        if (shared_flag)
            *shared_flag = 1;
    } else {
        if (WAY("reading-thread"))
            NEED(!pthread_create(&(pthread_t){0}, NULL, hear, NULL) && !usleep(20000));
        /* A socket that is closed with unread bytes resets its peer. */
        if (WAY("reset"))
            NEED(write(side, "", 1) == 1);
        start(&l, IBV_WR_SEND, 8);
        bytes_of(&l.client)[0] += is_early;
        await_answer();
        /* What an old file holds is no answer. */
        if (WAY("file"))
            NEED(read(old_file, l.client.mr->addr, 8) == 8);
        else
            bytes_of(&l.client)[1]++;
        complete(&l.client);
        wait(NULL);
    }
    close_loopback(&l);
}

static void *watch_target(void *end)
{
    while (!bytes_of(end)[0])
        sched_yield();
    heard = 1;
    pause();
    return NULL;
}

static void in_one_process(int is_early)
{
    struct loopback l = connect_loopback();
    int is_send = WAY("own-receive");
    receive(&l.server, 8);
    if (!is_send)
        NEED(!pthread_create(&(pthread_t){0}, NULL, watch_target, &l.server));
    bytes_of(&l.client)[0] = 1;
    start(&l, is_send ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, 8);
    bytes_of(&l.client)[0] += is_early;
    if (is_send)
        complete(&l.server);
    while (!is_send && !heard)
        sched_yield();
    bytes_of(&l.client)[1]++;
    complete(&l.client);
    close_loopback(&l);
}

int main(int argc, char **argv)
{
    way = argv[1];
    (WAY("own-receive") || WAY("own-thread") ? in_one_process : between_processes)(argc > 2);
}
