//! Keeping the core library's handler for SIGSEGV and SIGBUS in force, whatever the program sets.

use core::ffi::{c_int, c_void};

use crate::next::{Arguments, Next};

unsafe extern "C" {
    fn softverbs_after_sigaction(signal: c_int, old: *mut c_void);
    safe fn softverbs_after_signal(signal: c_int, old: usize) -> usize;
    fn softverbs_change_mask(how: c_int, set: usize, old: usize, next: *mut c_void) -> c_int;
}

wrappers! {
    set_action, None => sigaction;
    set_handler, None => signal bsd_signal ssignal sysv_signal __sysv_signal sigset sigignore;
    change_mask, None => sigprocmask pthread_sigmask;
}

/// # Safety
/// As for `sigaction`.
unsafe fn set_action(next: &Next, arguments @ [signal, _, old, ..]: Arguments) -> usize {
    // SAFETY: the caller's promise. After a success, `old` is null or has been filled.
    unsafe {
        let status = next.call(arguments);
        if status as c_int == 0 {
            softverbs_after_sigaction(signal as c_int, old as _);
        }
        status
    }
}

/// # Safety
/// As for `signal`.
unsafe fn set_handler(next: &Next, arguments: Arguments) -> usize {
    // SAFETY: the caller's promise.
    softverbs_after_signal(arguments[0] as c_int, unsafe { next.call(arguments) })
}

/// # Safety
/// As for `sigprocmask`.
unsafe fn change_mask(next: &Next, [how, set, old, ..]: Arguments) -> usize {
    // SAFETY: the caller's promise.
    unsafe { softverbs_change_mask(how as c_int, set, old, next.address()) as usize }
}
