//! Telling the core library when the program may hear from another process, for `--strict`.

use core::ffi::c_int;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr};

use crate::next::{Arguments, Next, errno, fail};

/// `os::input` has the same struct.
#[repr(C)]
pub struct Observer {
    /// Takes the descriptor or -1, and returns whether what comes from there counts.
    before: extern "C" fn(c_int) -> bool,
    after: extern "C" fn(),
}

static OBSERVER: AtomicPtr<Observer> = AtomicPtr::new(null_mut());
static HAS_STREAMS: AtomicBool = AtomicBool::new(false);

/// Returns a flag that is set once the program has a stdio stream on a socket or pipe of its own.
/// libc reads those by calls that no wrapper sees.
#[unsafe(no_mangle)]
pub extern "C" fn softverbs_observe_input(observer: &'static Observer) -> &'static AtomicBool {
    OBSERVER.store(core::ptr::from_ref(observer).cast_mut(), Release);
    &HAS_STREAMS
}

/// The first argument is a descriptor.
const READS: u8 = 0;
/// A result of 0 means that nothing has happened.
const POLLS: u8 = 1;
const WAITS: u8 = 2;

wrappers! {
    if_observed::<READS>, None => read readv __read_chk recv recvfrom recvmsg recvmmsg __recv_chk
        __recvfrom_chk accept accept4 eventfd_read;
    if_observed::<POLLS>, None => poll ppoll __poll_chk __ppoll_chk select pselect epoll_wait
        epoll_pwait epoll_pwait2 wait waitpid wait3 wait4;
    if_observed::<WAITS>, None => waitid semop semtimedop msgrcv mq_receive mq_timedreceive sigwait
        sigwaitinfo sigtimedwait;
    open_stream, None => fdopen popen;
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
    let counts = (observer.before)(if kind == READS { arguments[0] as c_int } else { -1 });
    fail(errno_before);
    // SAFETY: the caller's promise.
    let result = unsafe { next.call(arguments) };
    if counts && result as c_int != -1 && (kind, result as c_int) != (POLLS, 0) {
        (observer.after)();
    }
    result
}

/// # Safety
/// As for `fdopen` or `popen`.
unsafe fn open_stream(next: &Next, arguments: Arguments) -> usize {
    // SAFETY: the caller's promise. The mode is a string, so it has a second byte unless it is empty.
    unsafe {
        let stream = next.call(arguments);
        let mode = arguments[1] as *const u8;
        if stream != 0 && (*mode == b'r' || *mode.add(1) == b'+') {
            HAS_STREAMS.store(true, Relaxed);
        }
        stream
    }
}
