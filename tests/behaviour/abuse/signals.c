/* Whatever a program does with SIGSEGV, a bad buffer gives an error completion. */
#include "end.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

static void check_bad_buffer_is_an_error(struct side *s, void (*meddle)(void), bool after_traffic)
{
    struct end *e = connect_ends(s, OPTIONS());
    if (after_traffic)
        check_traffic(e);
    meddle();
    RECEIVE(e, 1, 0, 8);
    CHECK_EQ(mprotect(e->local, e->options.size, PROT_NONE), 0);
    POST(e, request(e, IBV_WR_SEND, 1, 8));
    EXPECT(e->send_cq, 1, LOC_PROT_ERR);
}

static void block_all(void)
{
    sigset_t all;
    sigfillset(&all);
    CHECK_EQ(pthread_sigmask(SIG_BLOCK, &all, NULL), 0);
}

static void check_still_shown_as_blocked(void)
{
    sigset_t now;
    CHECK_EQ(sigprocmask(SIG_SETMASK, NULL, &now), 0);
    CHECK(sigismember(&now, SIGSEGV) && sigismember(&now, SIGBUS) && sigismember(&now, SIGTERM));
}

CASE(blocked_before_any_traffic, ALONE)
{
    check_bad_buffer_is_an_error(s, block_all, false);
    check_still_shown_as_blocked();
}

CASE(blocked_later, ALONE)
{
    check_bad_buffer_is_an_error(s, block_all, true);
    check_still_shown_as_blocked();
}

static sigjmp_buf after_fault;

static void on_fault(int signal) { siglongjmp(after_fault, signal); }

static void install_handler(void)
{
    struct sigaction old;
    CHECK_EQ(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_fault}, &old), 0);
    CHECK(old.sa_handler == SIG_DFL && !(old.sa_flags & SA_SIGINFO));
}

static void remove_handler(void) { CHECK(signal(SIGSEGV, SIG_DFL) == on_fault); }

CASE(handler_installed_later_and_removed_again, ALONE)
{
    if (sigsetjmp(after_fault, true))
        FAIL("the program's handler got the library's fault");
    check_bad_buffer_is_an_error(s, install_handler, true);
    if (!sigsetjmp(after_fault, true)) {
        *(volatile char *)mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) = 1;
        FAIL("the program's own fault did not reach its handler");
    }
    if (sigsetjmp(after_fault, true))
        FAIL("the handler was not removed");
    check_bad_buffer_is_an_error(s, remove_handler, true);
}

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
static void set_as_system_v(void) { CHECK(sigset(SIGSEGV, SIG_DFL) == SIG_DFL); }
static void ignore_as_system_v(void) { CHECK_EQ(sigignore(SIGSEGV), 0); }

CASE(action_set_by_the_calls_of_system_v, ALONE)
{
    check_bad_buffer_is_an_error(s, set_as_system_v, true);
    check_bad_buffer_is_an_error(s, ignore_as_system_v, true);
    CHECK(signal(SIGSEGV, SIG_DFL) == SIG_IGN);
}

static void map_and_unmap(void)
{
    munmap(mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1);
}

static volatile sig_atomic_t interruptions;

static void on_timer(int)
{
    map_and_unmap();
    interruptions++;
}

CASE(handler_can_unmap_while_its_thread_does, ALONE)
{
    timer_t timer;
    struct sigevent event = {
        .sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGUSR1, ._sigev_un._tid = gettid()};
    struct timespec period = {.tv_nsec = 200000};
    struct end *e = open_end(s, OPTIONS());
    signal(SIGUSR1, on_timer);
    CHECK_EQ(timer_create(CLOCK_MONOTONIC, &event, &timer), 0);
    CHECK_EQ(timer_settime(timer, 0, &(struct itimerspec){period, period}, NULL), 0);
    while (interruptions < 5000)
        map_and_unmap();
    while (interruptions < 10000)
        CHECK_EQ(ibv_dereg_mr(ibv_reg_mr(e->pd, e->local, 1, 0)), 0);
    CHECK_EQ(timer_delete(timer), 0);
}
