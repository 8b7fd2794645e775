/* Running one test in several processes, which meet and trade numbers through shared memory. */
#pragma once

#define _GNU_SOURCE
#include "../examples/loopback.h"

#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MOST_QPS 10001
#define MOST_PROCESSES 80

static struct {
    pthread_barrier_t barrier;
    uint32_t qpns[MOST_PROCESSES][MOST_QPS];
    struct ibv_sge buffers[MOST_PROCESSES];
    double figures[MOST_PROCESSES][3];
    pid_t pids[MOST_PROCESSES];
    _Atomic int finished;
} * shared;

static int rank, ranks;

struct test {
    const char *name;
    void (*run)(int count, double *figures);
    int ranks; /* 0 means COUNT */
};

static double microseconds(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static double now(void) { return microseconds(CLOCK_MONOTONIC); }
static void meet(void) { pthread_barrier_wait(&shared->barrier); }

/* A line of smaps_rollup, in KiB. Shared pages count in part. */
static double memory_figure(const char *name)
{
    char text[2000] = "";
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    NEED(file && fread(text, 1, sizeof text - 1, file) && !fclose(file) && strstr(text, name));
    return atof(strstr(text, name) + strlen(name));
}

static void keep_to_core(int index)
{
    cpu_set_t cores, own;
    sched_getaffinity(0, sizeof cores, &cores);
    CPU_ZERO(&own);
    for (int core = 0, seen = 0; !CPU_COUNT(&own); core++)
        if (CPU_ISSET(core, &cores) && seen++ == index % CPU_COUNT(&cores))
            CPU_SET(core, &own);
    NEED(!sched_setaffinity(0, sizeof own, &own));
}

static void keep_to_own_core(void) { keep_to_core(rank); }

static double sum_of(int figure)
{
    double sum = 0;
    for (int i = 0; i < ranks; i++)
        sum += shared->figures[i][figure];
    return sum;
}

/* The arguments are TEST COUNT. Once one process has failed, the others are ended. */
static void run_ranks(int argc, char **argv, const struct test *test, void (*prepare)(void))
{
    NEED(argc == 3);
    while (strcmp(test->name, argv[1]))
        NEED((++test)->name);
    int count = atoi(argv[2]), status;
    NEED((ranks = test->ranks ?: count) <= MOST_PROCESSES);
    NEED(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}));

    pthread_barrierattr_t across;
    pthread_barrierattr_init(&across);
    pthread_barrierattr_setpshared(&across, PTHREAD_PROCESS_SHARED);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrier_init(&shared->barrier, &across, ranks);
    for (rank = 0; rank < ranks; rank++)
        if (!fork()) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            alarm(200);
            prepare();
            test->run(count, shared->figures[rank]);
            meet();
            exit(0);
        }
    while (wait(&status) > 0)
        NEED(status == 0);
}
