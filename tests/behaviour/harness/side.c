/* What a case can do besides calling the libraries. */
#include "harness.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

struct cleanup {
    void (*run)(void *);
    void *argument;
    struct cleanup *next;
};

struct background {
    int (*call)(void *);
    void *argument;
    pthread_t thread;
    atomic_bool started, done;
    int result;
};

static __thread const char *role = "helper thread";
static __thread char last_note[256];

void play(const struct test_case *entry, struct side *s)
{
    role = s->topology == ALONE ? "alone" : s->requester ? "requester" : "responder";
    entry->run(s);
    note("cleaning up");
    if (!entry->responder_dies)
        meet(s);
    while (s->cleanups) {
        struct cleanup *newest = s->cleanups;
        s->cleanups = newest->next;
        newest->run(newest->argument);
        free(newest);
    }
}

void defer(struct side *s, void (*cleanup)(void *), void *argument)
{
    struct cleanup *entry = malloc(sizeof *entry);
    CHECK(entry);
    *entry = (struct cleanup){cleanup, argument, s->cleanups};
    s->cleanups = entry;
}

void trade(struct side *s, const void *mine, void *theirs, size_t size)
{
    if (s->topology == ALONE) {
        memmove(theirs, mine, size);
        return;
    }
    if (send(s->socket, mine, size, MSG_NOSIGNAL) != (ssize_t)size ||
        TEMP_FAILURE_RETRY(recv(s->socket, theirs, size, 0)) != (ssize_t)size)
        FAIL("the other side is gone or out of step");
}

void meet(struct side *s)
{
    char token = 0;
    trade(s, &token, &token, 1);
}

pid_t trade_pids(struct side *s)
{
    pid_t pid = getpid();
    trade(s, &pid, &pid, sizeof pid);
    return pid;
}

/* Whether each thread that the process still has is in one of `states`, as /proc spells them. */
static bool threads_are(pid_t pid, const char *states)
{
    char path[320], state;
    bool all = true;
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    if (!threads)
        return true;
    for (struct dirent *thread; (thread = readdir(threads));) {
        snprintf(path, sizeof path, "/proc/%d/task/%s/stat", pid, thread->d_name);
        FILE *stat = thread->d_name[0] == '.' ? NULL : fopen(path, "r");
        if (!stat)
            continue;
        if (fscanf(stat, "%*d (%*[^)]) %c", &state) == 1 && !strchr(states, state))
            all = false;
        fclose(stat);
    }
    closedir(threads);
    return all;
}

void stop_process(pid_t pid)
{
    CHECK_EQ(kill(pid, SIGSTOP), 0);
    AWAIT(threads_are(pid, "T"));
}

void kill_process(pid_t pid)
{
    CHECK_EQ(kill(pid, SIGKILL), 0);
    AWAIT(threads_are(pid, "ZX"));
}

double now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

void sleep_ms(double duration)
{
    long long ns = duration * 1e6;
    struct timespec left = {ns / 1000000000, ns % 1000000000};
    TEMP_FAILURE_RETRY(nanosleep(&left, &left));
}

bool readable_within(int fd, int timeout_ms)
{
    struct pollfd watched = {fd, POLLIN};
    CHECK(TEMP_FAILURE_RETRY(poll(&watched, 1, timeout_ms)) >= 0);
    return watched.revents & POLLIN;
}

void set_nonblocking(int fd) { CHECK_EQ(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK), 0); }

static void *run_background(void *argument)
{
    struct background *call = argument;
    call->started = true;
    call->result = call->call(call->argument);
    call->done = true;
    return NULL;
}

struct background *start_background(int (*function)(void *), void *argument)
{
    struct background *call = malloc(sizeof *call);
    CHECK(call);
    *call = (struct background){function, argument};
    CHECK_EQ(pthread_create(&call->thread, NULL, run_background, call), 0);
    AWAIT(call->started);
    return call;
}

bool still_blocked(struct background *call)
{
    sleep_ms(QUIET_MS);
    return !call->done;
}

int finish_background(struct background *call)
{
    AWAIT(call->done);
    CHECK_EQ(pthread_join(call->thread, NULL), 0);
    int result = call->result;
    free(call);
    return result;
}

void note(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_note, sizeof last_note, format, arguments);
    va_end(arguments);
}

void fail_at(const char *file, int line, const char *format, ...)
{
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    dprintf(STDOUT_FILENO, "    %s:%d: %s: %s%s%s\n", file, line, role, message,
            *last_note ? "; during: " : "", last_note);
    _exit(1);
}
