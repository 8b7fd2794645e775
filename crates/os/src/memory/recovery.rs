//! Our one signal handler: it recovers faults in our own routines and passes on all others.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::{mem, ptr};

pub(crate) const FAULTS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];

static PREVIOUS: [OnceLock<libc::sigaction>; 2] = [const { OnceLock::new() }; 2];

type Handler = extern "C" fn(c_int);
type InfoHandler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// Installs the handler, once. It stays for the life of the process.
pub fn recover_from_faults() {
    for (signal, previous) in FAULTS.into_iter().zip(&PREVIOUS) {
        // SAFETY: all-zero is a valid `sigaction`, and a null new action only queries.
        let current = unsafe {
            let mut current: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut current);
            current
        };
        if previous.set(current).is_ok() {
            // The previous handler's mask and stack are kept, since we will call it.
            let ours = libc::sigaction {
                sa_sigaction: on_fault as InfoHandler as usize,
                sa_flags: current.sa_flags & !libc::SA_RESETHAND | libc::SA_SIGINFO,
                ..current
            };
            // SAFETY: `on_fault` is async-signal-safe, and this library is never unloaded.
            unsafe { libc::sigaction(signal, &ours, ptr::null_mut()) };
        }
    }
}

extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both to a handler installed with `SA_SIGINFO`.
    let (code, machine) =
        unsafe { ((*info).si_code, &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext) };
    let was_sent = code <= 0;
    if !was_sent && crate::arch::resume_as_failed(machine) {
        return;
    }
    let Some(previous) = PREVIOUS[usize::from(signal == FAULTS[1])].get() else { return };
    let restore_default = || {
        // SAFETY: the default action is always valid.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    };
    match previous.sa_sigaction {
        libc::SIG_IGN if was_sent => {}
        libc::SIG_DFL | libc::SIG_IGN => {
            // A real fault repeats when we return, with its own address in the core dump.
            restore_default();
            if was_sent {
                // SAFETY: `raise` is async-signal-safe.
                unsafe { libc::raise(signal) };
            }
        }
        handler => {
            if previous.sa_flags & libc::SA_RESETHAND != 0 {
                restore_default();
            }
            if previous.sa_flags & libc::SA_SIGINFO != 0 {
                // SAFETY: the flag says that the handler has this type.
                unsafe { mem::transmute::<usize, InfoHandler>(handler)(signal, info, context) }
            } else {
                // SAFETY: without the flag, the handler has this type.
                unsafe { mem::transmute::<usize, Handler>(handler)(signal) }
            }
        }
    }
}
