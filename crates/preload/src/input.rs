//! Telling the core library when the program may hear from another process, for `--strict`.

use core::ffi::{c_char, c_int};
use core::ptr::{null, null_mut};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};

use crate::next::{Arguments, Next, errno, fail};

/// `os::input` has the same struct.
#[repr(C)]
pub struct Observer {
    /// Returns whether what comes from there counts.
    before: unsafe extern "C" fn(Source) -> bool,
    /// Also takes what `before` has returned.
    after: unsafe extern "C" fn(Source, bool),
}

/// `os::input` has the same struct.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Source {
    /// The folder that `path` starts from, if there is one. -1 without a path stands for anything.
    pub fd: c_int,
    pub path: *const c_char,
}

static OBSERVER: AtomicPtr<Observer> = AtomicPtr::new(null_mut());

#[unsafe(no_mangle)]
pub extern "C" fn softverbs_observe_input(observer: &'static Observer) {
    OBSERVER.store(core::ptr::from_ref(observer).cast_mut(), Release);
}

/// The first argument is a descriptor.
pub const READS: u8 = 0;
/// A result of 0 means that nothing has happened.
const POLLS: u8 = 1;
const WAITS: u8 = 2;
/// The first argument is a stdio stream, which libc has read by calls that no wrapper sees.
const CLOSES: u8 = 3;
/// Only a command that takes or tests a lock counts.
const CONTROLS: u8 = 4;

const EINTR: c_int = 4;
const EAGAIN: c_int = 11;

unsafe extern "C" {
    fn fileno(stream: usize) -> c_int;
}

wrappers! {
    call::<READS>, None => read readv __read_chk pread pread64 __pread_chk __pread64_chk preadv
        preadv64 recv recvfrom recvmsg recvmmsg __recv_chk __recvfrom_chk accept accept4 connect
        splice eventfd_read ioctl fstat fstat64 lseek lseek64;
    call::<POLLS>, None => poll ppoll __poll_chk __ppoll_chk select pselect epoll_wait
        epoll_pwait epoll_pwait2 wait waitpid wait3 wait4;
    call::<WAITS>, None => waitid semop semtimedop msgrcv mq_receive mq_timedreceive sigwait
        sigwaitinfo sigtimedwait sigpending system pclose flock lockf lockf64 kill;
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
        CONTROLS => matches!(second as c_int, 5..=7 | 36..=38).then_some(-1),
        _ => Some(-1),
    };
    let source = || fd().map(|fd| Source { fd, path: null() });
    // SAFETY: the caller's promise.
    unsafe { if_observed(KIND, source, move || next.call(arguments)) }
}

/// Makes `call`, which may bring news from `source`. Without an observer that is a jump.
///
/// # Safety
/// The path of the source is null or a string.
#[inline(always)]
pub unsafe fn if_observed(
    kind: u8,
    source: impl FnOnce() -> Option<Source>,
    call: impl Fn() -> usize,
) -> usize {
    #[inline(never)]
    unsafe fn apart(
        observer: &Observer,
        kind: u8,
        source: impl FnOnce() -> Option<Source>,
        call: impl Fn() -> usize,
    ) -> usize {
        let errno_before = errno();
        // SAFETY: the caller's promise.
        let asked = source().map(|source| (source, unsafe { (observer.before)(source) }));
        fail(errno_before);
        let (result, errno_after) = (call(), errno());
        // An error such as a reset connection is news too.
        let has_news = match result as c_int {
            -1 => errno_after != EAGAIN && errno_after != EINTR,
            result => (kind, result) != (POLLS, 0),
        };
        if let Some((source, counts)) = asked.filter(|_| has_news) {
            // SAFETY: the caller's promise.
            unsafe { (observer.after)(source, counts) };
            fail(errno_after);
        }
        result
    }

    // SAFETY: the caller's promise, and an observer lives for ever.
    unsafe {
        match OBSERVER.load(Acquire).as_ref() {
            Some(observer) => apart(observer, kind, source, call),
            None => call(),
        }
    }
}
