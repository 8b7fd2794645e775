//! Telling the core library when the program may hear from another process, for `--strict`.

use core::ffi::c_int;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64};

use crate::next::{Arguments, Next, errno, fail};

/// `os::input` has the same struct.
#[repr(C)]
pub struct Observer {
    /// Takes the descriptor, [`ANYWHERE`] or [`BY_NAME`], and returns whether what comes from there counts.
    before: extern "C" fn(c_int) -> bool,
    /// Also takes what `before` has returned.
    after: extern "C" fn(c_int, bool),
}

static OBSERVER: AtomicPtr<Observer> = AtomicPtr::new(null_mut());

/// Returns the set of the signals that have ever had a handler.
#[unsafe(no_mangle)]
pub extern "C" fn softverbs_observe_input(observer: &'static Observer) -> &'static AtomicU64 {
    OBSERVER.store(core::ptr::from_ref(observer).cast_mut(), Release);
    &crate::signals::HANDLED
}

/// The first argument is a descriptor.
pub const READS: u8 = 0;
/// A result of 0 means that nothing has happened.
pub const POLLS: u8 = 1;
const WAITS: u8 = 2;
/// The first argument is a stdio stream, which libc has read by calls that no wrapper sees.
const CLOSES: u8 = 3;
/// Only a command that takes or tests a lock counts.
const CONTROLS: u8 = 4;
pub const NAMES: u8 = 5;

/// `os::input` has the same two. The second is for calls on paths and processes, which are mostly
/// made for other ends.
pub const ANYWHERE: c_int = -1;
pub const BY_NAME: c_int = -2;

const EINTR: c_int = 4;
const EAGAIN: c_int = 11;

unsafe extern "C" {
    fn fileno(stream: usize) -> c_int;
}

wrappers! {
    call::<READS>, None => read readv __read_chk pread pread64 __pread_chk __pread64_chk preadv
        preadv64 preadv2 preadv64v2 recv recvfrom recvmsg recvmmsg __recv_chk __recvfrom_chk accept accept4 connect
        splice eventfd_read ioctl fstat fstat64 lseek lseek64;
    call::<POLLS>, None => poll ppoll __poll_chk __ppoll_chk select pselect epoll_wait
        epoll_pwait epoll_pwait2 wait waitpid wait3 wait4;
    call::<WAITS>, None => waitid semop semtimedop msgrcv mq_receive mq_timedreceive sigwait
        sigwaitinfo sigtimedwait sigpending system pclose flock lockf lockf64;
    call::<NAMES>, None => kill readdir readdir64 unlink unlinkat remove rename renameat mkdir
        mkdirat rmdir link linkat symlink symlinkat renameat2 creat creat64 mkfifo mkfifoat chmod
        fchmodat truncate truncate64 utime utimes utimensat;
    call::<CLOSES>, None => fclose;
    call::<CONTROLS>, None => fcntl fcntl64;
}

/// # Safety
/// As for the function that `next` is.
#[inline(always)]
unsafe fn call<const KIND: u8>(next: &Next, arguments @ [first, second, ..]: Arguments) -> usize {
    let fd = || match KIND {
        READS => Some(first as c_int).filter(|fd| *fd >= 0),
        // SAFETY: the caller's promise.
        CLOSES => Some(unsafe { fileno(first) }).filter(|fd| *fd >= 0),
        // From `F_GETLK` to `F_SETLKW`, and their forms for open file descriptions.
        CONTROLS => matches!(second as c_int, 5..=7 | 36..=38).then_some(ANYWHERE),
        NAMES => Some(BY_NAME),
        _ => Some(ANYWHERE),
    };
    // SAFETY: the caller's promise.
    if_observed(KIND, fd, move || unsafe { next.call(arguments) })
}

/// Makes `call`, which may bring news from what `fd` gives.
/// Without an observer that is a jump.
#[inline(always)]
pub fn if_observed(
    kind: u8,
    fd: impl FnOnce() -> Option<c_int>,
    call: impl FnOnce() -> usize,
) -> usize {
    // SAFETY: an observer lives for ever.
    match unsafe { OBSERVER.load(Acquire).as_ref() } {
        Some(observer) => observed(observer, kind, fd, call),
        None => call(),
    }
}

#[inline(never)]
fn observed(
    observer: &Observer,
    kind: u8,
    fd: impl FnOnce() -> Option<c_int>,
    call: impl FnOnce() -> usize,
) -> usize {
    let errno_before = errno();
    let asked = fd().map(|fd| (fd, (observer.before)(fd)));
    fail(errno_before);
    let (result, errno_after) = (call(), errno());
    // An error such as a reset connection is news too.
    let has_news = match result as c_int {
        -1 => errno_after != EAGAIN && errno_after != EINTR,
        result => (kind, result) != (POLLS, 0),
    };
    if let Some((fd, counts)) = asked.filter(|_| has_news) {
        (observer.after)(fd, counts);
        fail(errno_after);
    }
    result
}
