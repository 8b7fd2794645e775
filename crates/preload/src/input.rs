//! Telling the core library when the program may hear from another process, for `--strict`.

use core::ffi::c_int;
use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};

use crate::next::{Arguments, Next, errno, fail};

/// `os::input` has the same struct.
#[repr(C)]
pub struct Observer {
    /// Takes the descriptor or -1, and returns whether what comes from there counts.
    before: extern "C" fn(c_int) -> bool,
    after: extern "C" fn(),
}

static OBSERVER: AtomicPtr<Observer> = AtomicPtr::new(null_mut());

#[unsafe(no_mangle)]
pub extern "C" fn softverbs_observe_input(observer: &'static Observer) {
    OBSERVER.store(core::ptr::from_ref(observer).cast_mut(), Release);
}

/// The first argument is a descriptor.
const READS: u8 = 0;
/// A result of 0 means that nothing has happened.
const POLLS: u8 = 1;
const WAITS: u8 = 2;
/// The first argument is a stdio stream, which libc has read by calls that no wrapper sees.
const CLOSES: u8 = 3;

const EINTR: c_int = 4;
const EAGAIN: c_int = 11;

unsafe extern "C" {
    fn fileno(stream: usize) -> c_int;
}

wrappers! {
    if_observed::<READS>, None => read readv __read_chk recv recvfrom recvmsg recvmmsg __recv_chk
        __recvfrom_chk accept accept4 connect splice eventfd_read;
    if_observed::<POLLS>, None => poll ppoll __poll_chk __ppoll_chk select pselect epoll_wait
        epoll_pwait epoll_pwait2 wait waitpid wait3 wait4;
    if_observed::<WAITS>, None => waitid semop semtimedop msgrcv mq_receive mq_timedreceive sigwait
        sigwaitinfo sigtimedwait system pclose;
    if_observed::<CLOSES>, None => fclose;
}

/// Without an observer the call is a jump.
///
/// # Safety
/// As for the function that `next` is.
#[inline(always)]
unsafe fn if_observed<const KIND: u8>(next: &Next, arguments: Arguments) -> usize {
    // SAFETY: the caller's promise, and an observer lives for ever.
    unsafe {
        match OBSERVER.load(Acquire).as_ref() {
            Some(observer) => observed(observer, KIND, next, arguments),
            None => next.call(arguments),
        }
    }
}

/// # Safety
/// As for [`if_observed`].
#[inline(never)]
unsafe fn observed(observer: &Observer, kind: u8, next: &Next, arguments: Arguments) -> usize {
    let errno_before = errno();
    let may_bring_news = |fd| fd >= 0 && (observer.before)(fd);
    let counts = match kind {
        READS => may_bring_news(arguments[0] as c_int),
        // SAFETY: the caller's promise.
        CLOSES => may_bring_news(unsafe { fileno(arguments[0]) }),
        _ => (observer.before)(-1),
    };
    fail(errno_before);
    // SAFETY: the caller's promise.
    let result = unsafe { next.call(arguments) };
    // An error such as a reset connection is news too.
    let has_news = match result as c_int {
        -1 => errno() != EAGAIN && errno() != EINTR,
        result => (kind, result) != (POLLS, 0),
    };
    if counts && has_news {
        (observer.after)();
    }
    result
}
