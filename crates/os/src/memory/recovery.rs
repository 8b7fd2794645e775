//! Our one signal handler: it recovers faults in our own routines and passes on all others.
//!
//! It must be in place, and its signals must not be blocked, whatever the program does with them.
//! So the preloaded object reports the program's changes here, and the program is shown what it set.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::{mem, ptr};

use libc::{SIG_DFL, SIG_IGN, sighandler_t, sigset_t};

pub(crate) const FAULTS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// What the program wants done for one of the signals. The kernel keeps the mask.
struct Wanted {
    handler: AtomicUsize,
    flags: AtomicI32,
}

static WANTED: [Wanted; 2] =
    [const { Wanted { handler: AtomicUsize::new(SIG_DFL), flags: AtomicI32::new(0) } }; 2];
static INSTALLED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Which of the signals the program takes to be blocked, once this thread has used our routines.
    static BLOCKED: Cell<Option<[bool; 2]>> = const { Cell::new(None) };
}

unsafe extern "C" {
    /// libc's `sigaction`, by a name that the preloaded object does not stand before.
    fn __sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
}

fn ours() -> sighandler_t {
    on_fault as Handler as sighandler_t
}

fn wanted(signal: c_int) -> Option<&'static Wanted> {
    FAULTS.iter().position(|fault| *fault == signal).map(|index| &WANTED[index])
}

pub(crate) fn current_action(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeros is a valid action, and a null new action only queries.
    unsafe {
        let mut current = mem::zeroed();
        __sigaction(signal, ptr::null(), &mut current);
        current
    }
}

/// Installs the handler. It stays for the life of the process.
pub fn recover_from_faults() {
    crate::fork::Generation::current();
    FAULTS.into_iter().for_each(stand_before_program);
    INSTALLED.store(true, Relaxed);
}

fn stand_before_program(signal: c_int) {
    let current = current_action(signal);
    if let Some(wanted) = wanted(signal).filter(|_| current.sa_sigaction != ours()) {
        wanted.flags.store(current.sa_flags, Relaxed);
        wanted.handler.store(current.sa_sigaction, Relaxed);
        // The program's mask and stack are kept, since we will call its handler.
        let sa_flags = current.sa_flags & !libc::SA_RESETHAND | libc::SA_SIGINFO;
        let action = libc::sigaction { sa_sigaction: ours(), sa_flags, ..current };
        // SAFETY: `on_fault` is async-signal-safe, and this library is never unloaded.
        unsafe { __sigaction(signal, &action, ptr::null_mut()) };
    }
}

/// For when the program may have set an action for `signal`, and is about to be told of the `old`
/// handler and its flags.
pub fn after_action_change(signal: c_int, old: &mut sighandler_t, old_flags: &mut c_int) {
    let Some(wanted) = wanted(signal).filter(|_| INSTALLED.load(Relaxed)) else { return };
    if *old == ours() {
        (*old, *old_flags) = (wanted.handler.load(Relaxed), wanted.flags.load(Relaxed));
    }
    // A child of `vfork` resets its handlers before `exec`, and shares `WANTED` with its parent.
    if !crate::fork::is_unannounced_child() {
        stand_before_program(signal);
    }
}

/// A fault whose signal is blocked kills the process, so from now on this thread never blocks them.
pub(super) fn unblock_faults() {
    // SAFETY: all zeros is the empty set, and the calls touch only the two sets.
    let before = unsafe {
        let (mut faults, mut before) = (mem::zeroed(), mem::zeroed());
        FAULTS.iter().for_each(|signal| _ = libc::sigaddset(&mut faults, *signal));
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &faults, &mut before);
        before
    };
    BLOCKED.set(Some(faults_in(&before)));
}

fn faults_in(set: &sigset_t) -> [bool; 2] {
    // SAFETY: the set is valid, and is only read.
    FAULTS.map(|signal| unsafe { libc::sigismember(set, signal) } == 1)
}

/// Has `perform`, which is `pthread_sigmask` or `sigprocmask`, change the thread's mask for the
/// program. It is given the new set and the place for the old one, and returns 0 if it succeeds.
pub fn change_mask(
    how: c_int,
    set: Option<sigset_t>,
    old: Option<&mut sigset_t>,
    perform: impl FnOnce(*const sigset_t, *mut sigset_t) -> c_int,
) -> c_int {
    let (mut set, mut old, before) = (set, old, BLOCKED.get());
    let named = set.as_ref().map(faults_in);
    if let Some(set) = set.as_mut().filter(|_| before.is_some() && how != libc::SIG_UNBLOCK) {
        // SAFETY: the set is valid.
        FAULTS.iter().for_each(|signal| _ = unsafe { libc::sigdelset(set, *signal) });
    }
    let status = perform(
        set.as_ref().map_or(ptr::null(), ptr::from_ref),
        old.as_deref_mut().map_or(ptr::null_mut(), ptr::from_mut),
    );
    let Some(before) = before.filter(|_| status == 0) else { return status };
    for (signal, _) in FAULTS.into_iter().zip(before).filter(|(_, blocked)| *blocked) {
        // SAFETY: the call has just filled the set.
        old.as_deref_mut().map(|old| unsafe { libc::sigaddset(old, signal) });
    }
    if let Some(named) = named {
        BLOCKED.set(Some(std::array::from_fn(|index| match how {
            libc::SIG_BLOCK => before[index] || named[index],
            libc::SIG_UNBLOCK => before[index] && !named[index],
            _ => named[index],
        })));
    }
    status
}

extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both to a handler installed with `SA_SIGINFO`.
    let (code, machine) =
        unsafe { ((*info).si_code, &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext) };
    let was_sent = code <= 0;
    if !was_sent && crate::arch::resume_as_failed(machine) {
        return;
    }
    let Some(wanted) = wanted(signal) else { return };
    match wanted.handler.load(Relaxed) {
        SIG_IGN if was_sent => {}
        SIG_DFL | SIG_IGN => {
            let default = libc::sigaction { sa_sigaction: SIG_DFL, ..current_action(signal) };
            // A real fault repeats when we return, with its own address in the core dump.
            // SAFETY: the default action is always valid, and `raise` is async-signal-safe.
            unsafe {
                __sigaction(signal, &default, ptr::null_mut());
                was_sent.then(|| libc::raise(signal));
            }
        }
        handler => {
            if wanted.flags.load(Relaxed) & libc::SA_RESETHAND != 0 {
                wanted.handler.store(SIG_DFL, Relaxed);
            }
            // SAFETY: the program gave this as a handler. One that takes only the signal ignores
            // the other two registers.
            unsafe { mem::transmute::<sighandler_t, Handler>(handler)(signal, info, context) }
        }
    }
}
