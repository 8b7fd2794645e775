/*
 * A case is one function that both sides of a connection run. It picks each side's steps with
 * `if (s->requester)` and `if (s->responder)`, and orders them with meet(). Where one side plays
 * both parts, both tests are true and meet() does nothing. Each run of a case gets new processes.
 */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/types.h>

enum topology {
    PROCESSES = 1 << 0, /* each side is a process */
    THREADS = 1 << 1,   /* each side is a thread of one process */
    ALONE = 1 << 2,     /* one thread plays both parts, so a QP is connected to itself */
    PAIRS = PROCESSES | THREADS,
    EVERYWHERE = PAIRS | ALONE,
};

struct side {
    bool requester, responder;
    enum topology topology;
    const char *device; /* NULL means the first */
    int gid_index;
    const char *address, *peer_address; /* numeric IP addresses, for the connection manager */
    int socket;                         /* to the other side */
    struct cleanup *cleanups;
};

struct test_case {
    const char *file, *name;
    void (*run)(struct side *);
    enum topology topologies;
    const char *rxe_differs;  /* why Linux's software device fails this case */
    const char *not_on_rxe;   /* why the case must not even be tried there */
    const char *not_on_wire;  /* why it holds only where peers share memory */
    const char *only_on_wire; /* why it holds only where peers exchange packets */
    bool responder_dies;      /* the case kills the responder with SIGKILL */
    struct test_case *next;
};

/* CASE(name, topologies, .field = value...) { body, which has `s` } */
#define CASE(name_, ...)                                                        \
    static void name_(struct side *s);                                          \
    __attribute__((constructor)) static void register_##name_(void)             \
    {                                                                           \
        static struct test_case entry = {__FILE__, #name_, name_, __VA_ARGS__}; \
        register_case(&entry);                                                  \
    }                                                                           \
    static void name_(__attribute__((unused)) struct side *s)

void register_case(struct test_case *entry);

/* True on Linux's software device: for leaving out one check, so that the rest still run there. */
bool rxe_differs(const char *why);

/* Runs a case as one side. The sides then meet, and each runs its cleanups. */
void play(const struct test_case *entry, struct side *s);

/* Returns once the other side has called it as often. */
void meet(struct side *s);
/* Swaps `size` bytes with the other side. */
void trade(struct side *s, const void *mine, void *theirs, size_t size);
/* Cleanups run newest first. */
void defer(struct side *s, void (*cleanup)(void *), void *argument);

/* Signals for the other side's process, whose pid comes from trade_pids(). */
pid_t trade_pids(struct side *s);
void stop_process(pid_t pid);
void kill_process(pid_t pid);

/* How long anything that must happen may take, on a slow and busy machine. */
#define PATIENCE_MS 20000
/* How long to watch for something that must not happen. */
#define QUIET_MS 30

double now_ms(void);
void sleep_ms(double duration);
bool readable_within(int fd, int timeout_ms);
void set_nonblocking(int fd);

/* A call on another thread, for checking that it blocks. */
struct background *start_background(int (*call)(void *), void *argument);
bool still_blocked(struct background *call);
int finish_background(struct background *call);

/* Sets a line that a later failure on this thread prints, to name the step of a loop. */
__attribute__((format(printf, 1, 2))) void note(const char *format, ...);
__attribute__((format(printf, 3, 4), noreturn)) void fail_at(const char *file, int line,
                                                             const char *format, ...);

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)

#define CHECK(condition)                                                  \
    do {                                                                  \
        errno = 0;                                                        \
        if (!(condition))                                                 \
            FAIL("%s is false (errno: %s)", #condition, strerror(errno)); \
    } while (0)

#define CHECK_EQ(actual, expected)                                                     \
    do {                                                                               \
        long long actual_ = (long long)(actual), expected_ = (long long)(expected);    \
        if (actual_ != expected_)                                                      \
            FAIL("%s is %lld, not %s (%lld)", #actual, actual_, #expected, expected_); \
    } while (0)

/* Checks that `call` returns `result`, such as NULL or -1, and sets errno to `error`. */
#define CHECK_FAILS(call, result, error)                                            \
    do {                                                                            \
        errno = 0;                                                                  \
        if ((call) != (result))                                                     \
            FAIL("%s did not return %s", #call, #result);                           \
        if (errno != (error))                                                       \
            FAIL("%s set errno to \"%s\", not %s", #call, strerror(errno), #error); \
    } while (0)

/* Evaluates `condition` until it holds. */
#define AWAIT(condition)                                                          \
    for (double deadline_ = now_ms() + PATIENCE_MS; !(condition); sleep_ms(0.05)) \
        if (now_ms() > deadline_)                                                 \
    FAIL("%s never became true", #condition)

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
