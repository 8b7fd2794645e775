/* Chooses cases, runs each in new processes under a deadline, and reports. */
#include "harness.h"

#include <err.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <getopt.h>
#include <linux/capability.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define CASE_DEADLINE_S 60

static const char usage[] =
    "usage: behaviour [OPTION]... [PATTERN]...\n"
    "Runs the cases whose names, such as data.send/threads, match a shell pattern; by default "
    "all.\n"
    "  --device NAME         default: the first\n"
    "  --gid-index N         default: 1\n"
    "  --address IP          for the connection manager; default: 127.0.0.1\n"
    "  --peer-device NAME, --peer-gid-index N, --peer-address IP\n"
    "                        the same for a responder in its own process, if they differ\n"
    "  --peer-netns PATH     the network namespace that such a responder enters\n"
    "  --wire                the sides exchange packets\n"
    "  --rxe                 this is Linux's software device: allow its known differences\n"
    "  --list                print the names and run nothing\n";

static struct test_case *cases, **cases_end = &cases;
static struct side near = {.gid_index = 1, .address = "127.0.0.1"}, far = {.gid_index = -1};
static const char *far_netns;
static bool on_wire, on_rxe, list_only;

void register_case(struct test_case *entry)
{
    *cases_end = entry;
    cases_end = &entry->next;
}

bool rxe_differs(const char *why)
{
    (void)why;
    return on_rxe;
}

struct part {
    const struct test_case *entry;
    struct side side;
};

static void *play_part(void *argument)
{
    struct part *part = argument;
    play(part->entry, &part->side);
    return NULL;
}

/* Entering a namespace takes a capability, which must not help the library. */
static void drop_capabilities(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    if (syscall(SYS_capset, &header, none) || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        err(2, "cannot drop capabilities");
}

/* Starts a process that plays `part`, and `second` on another thread unless it is NULL. */
static pid_t spawn(struct part *part, struct part *second, const char *netns)
{
    pid_t pid = fork();
    if (pid < 0)
        err(2, "fork");
    if (pid > 0)
        return pid;

    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (netns && setns(open(netns, O_RDONLY | O_CLOEXEC), CLONE_NEWNET))
        err(2, "cannot enter %s", netns);
    if (far_netns)
        drop_capabilities();
    pthread_t thread;
    if (second)
        CHECK_EQ(pthread_create(&thread, NULL, play_part, second), 0);
    play_part(part);
    if (second)
        CHECK_EQ(pthread_join(thread, NULL), 0);
    exit(0);
}

static bool ended_well(int status, bool may_be_killed)
{
    if (WIFEXITED(status))
        return WEXITSTATUS(status) == 0;
    if (may_be_killed && WTERMSIG(status) == SIGKILL)
        return true;
    printf("    ended by a signal: %s\n", strsignal(WTERMSIG(status)));
    return false;
}

/* Waits for the requester and the responder, if any. The first failure ends both. */
static bool supervise(pid_t pids[2], bool responder_dies)
{
    sigset_t child_ended;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    double deadline = now_ms() + CASE_DEADLINE_S * 1e3;
    bool passed = true;
    while (passed && (pids[0] || pids[1])) {
        sigtimedwait(&child_ended, NULL, &(struct timespec){.tv_sec = 1});
        for (int i = 0, status; i < 2; i++) {
            if (pids[i] && waitpid(pids[i], &status, WNOHANG) > 0) {
                pids[i] = 0;
                passed &= ended_well(status, i == 1 && responder_dies);
            }
        }
        if (now_ms() > deadline) {
            printf("    still running after %d s\n", CASE_DEADLINE_S);
            passed = false;
        }
    }
    for (int i = 0; i < 2; i++) {
        if (pids[i]) {
            kill(pids[i], SIGKILL);
            waitpid(pids[i], NULL, 0);
        }
    }
    return passed;
}

static bool run_case(const struct test_case *entry, enum topology topology)
{
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets))
        err(2, "socketpair");
    struct part parts[2] = {{entry, near}, {entry, topology == PROCESSES ? far : near}};
    for (int i = 0; i < 2; i++) {
        parts[i].side.topology = topology;
        parts[i].side.requester = i == 0;
        parts[i].side.responder = i == 1 || topology == ALONE;
        parts[i].side.peer_address = parts[1 - i].side.address;
        parts[i].side.socket = sockets[i];
    }
    pid_t pids[2] = {spawn(&parts[0], topology == THREADS ? &parts[1] : NULL, NULL)};
    if (topology == PROCESSES)
        pids[1] = spawn(&parts[1], NULL, far_netns);
    close(sockets[0]);
    close(sockets[1]);
    return supervise(pids, entry->responder_dies);
}

static const char *reason_to_skip(const struct test_case *entry)
{
    if (on_rxe && entry->not_on_rxe)
        return entry->not_on_rxe;
    return on_wire ? entry->not_on_wire : entry->only_on_wire;
}

/* Returns whether the outcome counts as a failure. */
static bool run_and_report(const struct test_case *entry, enum topology topology, const char *name)
{
    if (reason_to_skip(entry)) {
        printf("skipped  %s: %s\n", name, reason_to_skip(entry));
        return false;
    }
    const char *excuse = on_rxe ? entry->rxe_differs : NULL;
    bool passed = run_case(entry, topology);
    if (passed)
        printf("ok       %s%s\n", name, excuse ? " (though marked as differing)" : "");
    else if (excuse)
        printf("differs  %s: %s\n", name, excuse);
    else
        printf("FAILED   %s\n", name);
    return !passed && !excuse;
}

static int parse_gid_index(const char *text)
{
    char *end;
    long index = strtol(text, &end, 10);
    if (end == text || *end || index < 0 || index > UINT8_MAX)
        errx(2, "a GID index is a number from 0 to 255, not \"%s\"", text);
    return index;
}

static void parse_options(int argc, char **argv)
{
    static const struct option options[] = {
        {"device", required_argument, NULL, 'd'},
        {"peer-device", required_argument, NULL, 'D'},
        {"gid-index", required_argument, NULL, 'g'},
        {"peer-gid-index", required_argument, NULL, 'G'},
        {"address", required_argument, NULL, 'a'},
        {"peer-address", required_argument, NULL, 'A'},
        {"peer-netns", required_argument, NULL, 'N'},
        {"wire", no_argument, NULL, 'w'},
        {"rxe", no_argument, NULL, 'r'},
        {"list", no_argument, NULL, 'l'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        switch (option) {
        case 'd': near.device = optarg; break;
        case 'D': far.device = optarg; break;
        case 'g': near.gid_index = parse_gid_index(optarg); break;
        case 'G': far.gid_index = parse_gid_index(optarg); break;
        case 'a': near.address = optarg; break;
        case 'A': far.address = optarg; break;
        case 'N': far_netns = optarg; break;
        case 'w': on_wire = true; break;
        case 'r': on_rxe = true; break;
        case 'l': list_only = true; break;
        case 'h': fputs(usage, stdout); exit(0);
        default: fputs(usage, stderr); exit(2);
        }
    }
    far.device = far.device ?: near.device;
    far.address = far.address ?: near.address;
    if (far.gid_index < 0)
        far.gid_index = near.gid_index;
}

static bool is_chosen(const char *name, char **patterns)
{
    for (char **pattern = patterns; *pattern; pattern++)
        if (fnmatch(*pattern, name, FNM_LEADING_DIR) == 0)
            return true;
    return !*patterns;
}

int main(int argc, char **argv)
{
    static const char *const topology_names[] = {
        [PROCESSES] = "processes", [THREADS] = "threads", [ALONE] = "alone"};
    parse_options(argc, argv);
    setlinebuf(stdout);
    sigset_t child_ended;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    sigprocmask(SIG_BLOCK, &child_ended, NULL);

    int chosen = 0, failed = 0;
    for (const struct test_case *entry = cases; entry; entry = entry->next) {
        for (enum topology topology = PROCESSES; topology <= ALONE; topology <<= 1) {
            char name[200];
            const char *file = basename(entry->file);
            snprintf(name, sizeof name, "%.*s.%s/%s", (int)strcspn(file, "."), file, entry->name,
                     topology_names[topology]);
            if (!(entry->topologies & topology) || !is_chosen(name, argv + optind))
                continue;
            chosen++;
            if (list_only)
                puts(name);
            else
                failed += run_and_report(entry, topology, name);
        }
    }
    if (!chosen)
        errx(2, "no case matches");
    if (!list_only)
        printf("%d cases, %d failed\n", chosen, failed);
    return failed > 0;
}
