/* Programs that close descriptors which they did not open, or their own standard streams. */
#include "end.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

CASE(closed_streams_stay_closed, ALONE)
{
    int errors = fcntl(STDERR_FILENO, F_DUPFD, 3), taken = 0;
    for (int fd = 0; fd < 3; fd++)
        close(fd);
    struct end *e = connect_ends(s, OPTIONS(.channel = true));
    check_traffic(e);
    for (int fd = 0; fd < 3; fd++)
        taken += fcntl(fd, F_GETFD) >= 0;
    dup2(errors, STDERR_FILENO);
    CHECK_EQ(taken, 0);
}

static void close_one_by_one(void)
{
    for (int fd = 3; fd < 1024; fd++)
        close(fd);
}

static void close_from_three(void) { closefrom(3); }
static void close_as_range(void) { CHECK_EQ(close_range(3, ~0u, 0), 0); }
static void close_by_number(void) { CHECK_EQ(syscall(SYS_close_range, 3, ~0u, 0), 0); }

CASE(closing_everything_closes_only_the_programs, ALONE)
{
    void (*const closers[])(void) = {close_one_by_one, close_from_three, close_as_range,
                                     close_by_number};
    struct end *e = connect_ends(s, OPTIONS());
    for (size_t i = 0; i < COUNT(closers); i++) {
        note("way %zu", i);
        int low = dup(STDERR_FILENO), high = fcntl(STDERR_FILENO, F_DUPFD, 500);
        closers[i]();
        CHECK_FAILS(fcntl(low, F_GETFD), -1, EBADF);
        CHECK_FAILS(fcntl(high, F_GETFD), -1, EBADF);
        check_traffic(e);
        check_traffic(connect_ends(s, OPTIONS()));
    }
}

CASE(low_numbers_are_the_programs_and_ours_are_not_replaced, ALONE)
{
    int refused = 0;
    struct end *e = connect_ends(s, OPTIONS());
    for (int fd = 3; fd < 100; fd++) {
        note("descriptor %d", fd);
        if (fd != e->context->async_fd && dup2(STDERR_FILENO, fd) < 0) {
            refused++;
            if (errno != EBUSY || fd < 32)
                FAIL("dup2 failed with %s", strerror(errno));
            CHECK_FAILS(syscall(SYS_dup3, STDERR_FILENO, fd, 0), -1, EBUSY);
        }
    }
    CHECK(refused > 0);
    check_traffic(connect_ends(s, OPTIONS()));
}
