/* withhold FEATURE,... CMD...: runs a command as if the kernel or a sandbox lacked some features.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <netinet/udp.h>
#include <stddef.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* Looks at the low half of a word of `struct seccomp_data`. One that is all zeros always holds. */
struct test {
    unsigned offset, comparison, value;
};

struct rule {
    const char *feature;
    int error; /* with 0 the call succeeds and does nothing */
    struct test tests[3];
};

/* clang-format off */
#define CALL(name) {offsetof(struct seccomp_data, nr), BPF_JEQ, SYS_##name}
#define ARGUMENT(index, comparison, value) \
    {offsetof(struct seccomp_data, args[index]), BPF_##comparison, value}
#define OPTION(call, level, name) {CALL(call), ARGUMENT(1, JEQ, level), ARGUMENT(2, JEQ, name)}
/* clang-format on */

/* These are too new for the headers. */
#define PROCMAP_QUERY _IOWR('f', 17, char[104])
#define UFFD_USER_MODE_ONLY 1

static const struct rule RULES[] = {
    {"direct-copies", EPERM, {CALL(process_vm_readv)}},
    {"direct-copies", EPERM, {CALL(process_vm_writev)}},
    {"userfaultfd", EPERM, {CALL(userfaultfd)}},
    {"namespaces", EPERM, {CALL(unshare)}},
    {"netlink", EAFNOSUPPORT, {CALL(socket), ARGUMENT(0, JEQ, AF_NETLINK)}},

    /* Linux numbers its calls, and its kinds of advice, in the order in which they came. */
    {"after-4.18", ENOSYS, {{offsetof(struct seccomp_data, nr), BPF_JGE, SYS_pidfd_send_signal}}},
    {"after-4.18", EINVAL, {CALL(madvise), ARGUMENT(2, JGE, MADV_COLD)}},
    {"after-4.18",
     EINVAL,
     {CALL(fcntl), ARGUMENT(1, JEQ, F_ADD_SEALS), ARGUMENT(2, JSET, F_SEAL_FUTURE_WRITE)}},
    {"after-4.18", EINVAL, {CALL(userfaultfd), ARGUMENT(0, JSET, UFFD_USER_MODE_ONLY)}},
    {"after-4.18", EOPNOTSUPP, {CALL(preadv2), ARGUMENT(5, JSET, RWF_NOWAIT)}},
    {"after-4.18", ENOTTY, {CALL(ioctl), ARGUMENT(1, JEQ, PROCMAP_QUERY)}},
    {"after-4.18", ENOPROTOOPT, OPTION(setsockopt, SOL_UDP, UDP_GRO)},
    {"after-4.18", ENOPROTOOPT, OPTION(getsockopt, SOL_UDP, UDP_GRO)},
    {"after-4.18", ENOPROTOOPT, OPTION(setsockopt, SOL_IPV6, IPV6_MULTICAST_ALL)},
    {"after-4.18", ENOPROTOOPT, OPTION(getsockopt, SOL_IPV6, IPV6_MULTICAST_ALL)},

    {"membarrier", ENOSYS, {CALL(membarrier)}},
    /* Only a netlink address has this length, and we bind one only to join groups. */
    {"netlink-groups", EPERM, {CALL(bind), ARGUMENT(2, JEQ, 12)}},
    /* gVisor lets a program set the options that it lacks. */
    {"socket-options", 0, {CALL(setsockopt), ARGUMENT(1, JEQ, SOL_UDP)}},
    {"socket-options", ENOPROTOOPT, {CALL(getsockopt), ARGUMENT(1, JEQ, SOL_UDP)}},
    {"socket-options", 0, OPTION(setsockopt, SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF)},
    {"socket-options", 0, OPTION(setsockopt, SOL_SOCKET, SO_ATTACH_FILTER)},
    {"socket-options", ENOPROTOOPT, OPTION(getsockopt, SOL_IP, IP_MTU)},
    {"socket-options", ENOPROTOOPT, OPTION(getsockopt, SOL_IPV6, IPV6_MTU)},
};

static struct sock_filter filter[BPF_MAXINSNS];
static unsigned short length;

static void append(struct sock_filter instruction) { filter[length++] = instruction; }

static void append_rule(const struct rule *rule)
{
    int count = 0;
    while (count < 3 && rule->tests[count].comparison)
        count++;
    for (int i = 0; i < count; i++) {
        struct test test = rule->tests[i];
        int to_next_rule = 2 * (count - 1 - i) + 1;
        append((struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, test.offset));
        append(
            (struct sock_filter)BPF_JUMP(BPF_JMP | test.comparison, test.value, 0, to_next_rule));
    }
    append((struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | rule->error));
}

static void withhold(const char *feature)
{
    unsigned short before = length;
    for (size_t i = 0; i < sizeof RULES / sizeof RULES[0]; i++)
        if (!strcmp(RULES[i].feature, feature))
            append_rule(&RULES[i]);
    if (length == before)
        errx(2, "there is no feature %s", feature);
}

int main(int argc, char **argv)
{
    if (argc < 3)
        errx(2, "usage: withhold FEATURE,... CMD...");
    for (char *feature; (feature = strsep(&argv[1], ","));)
        withhold(feature);
    append((struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW));
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){length, filter}))
        err(2, "cannot install the filter");
    execvp(argv[2], argv + 2);
    err(2, "cannot run %s", argv[2]);
}
