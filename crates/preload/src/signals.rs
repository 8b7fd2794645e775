//! Keeping the core library's handler for SIGSEGV and SIGBUS in force, whatever the program sets.

use core::ffi::{c_int, c_void};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::next::{Arguments, Next};

/// A bit for each signal that has ever had a handler, from signal 1 on.
pub static HANDLED: AtomicU64 = AtomicU64::new(0);

unsafe extern "C" {
    fn softverbs_after_sigaction(signal: c_int, old: *mut c_void);
    safe fn softverbs_after_signal(signal: c_int, old: usize) -> usize;
    fn softverbs_change_mask(how: c_int, set: usize, old: usize, next: *mut c_void) -> c_int;
}

wrappers! {
    set_action, None => sigaction;
    set_handler, None => signal bsd_signal ssignal sysv_signal __sysv_signal sigset;
    ignore, None => sigignore;
    change_mask, None => sigprocmask pthread_sigmask;
}

fn note_handler(signal: usize, handler: usize) {
    const SIG_HOLD: usize = 2;
    let bit = 1_u64.checked_shl((signal as u32).wrapping_sub(1));
    HANDLED.fetch_or(bit.filter(|_| handler > SIG_HOLD).unwrap_or(0), Relaxed);
}

/// # Safety
/// As for `sigaction`.
unsafe fn set_action(next: &Next, arguments @ [signal, action, old, ..]: Arguments) -> usize {
    // SAFETY: the caller's promise. After a success, `old` is null or has been filled. An action begins
    // with its handler.
    unsafe {
        note_handler(signal, (action as *const usize).as_ref().map_or(0, |handler| *handler));
        let status = next.call(arguments);
        if status as c_int == 0 {
            softverbs_after_sigaction(signal as c_int, old as _);
        }
        status
    }
}

/// # Safety
/// As for `signal`.
unsafe fn set_handler(next: &Next, arguments @ [signal, handler, ..]: Arguments) -> usize {
    note_handler(signal, handler);
    // SAFETY: the caller's promise.
    softverbs_after_signal(signal as c_int, unsafe { next.call(arguments) })
}

/// # Safety
/// As for `sigignore`.
unsafe fn ignore(next: &Next, [signal, ..]: Arguments) -> usize {
    // SAFETY: the caller's promise.
    unsafe { set_handler(next, [signal, 0, 0, 0, 0, 0]) }
}

/// # Safety
/// As for `sigprocmask`.
unsafe fn change_mask(next: &Next, [how, set, old, ..]: Arguments) -> usize {
    // SAFETY: the caller's promise.
    unsafe { softverbs_change_mask(how as c_int, set, old, next.address()) as usize }
}
