//! Keeping the program's signal handlers out of our critical sections.

/// Has signals wait until `work` is done, for a lock that a handler may need too. A handler may also
/// park its thread, as a garbage collector's does, while another thread waits for the lock.
pub fn deferring<T>(work: impl FnOnce() -> T) -> T {
    let deferral = Deferral::begin();
    let result = work();
    deferral.end();
    result
}

/// Signals wait until [`Self::end`]. It holds the thread's mask from before.
#[must_use]
pub struct Deferral(u64);

impl Deferral {
    pub fn begin() -> Self {
        // A seccomp filter's SIGSYS, like a fault, kills the process if it is blocked.
        let urgent = crate::memory::FAULTS.into_iter().chain([libc::SIGSYS]);
        Self(change_mask(libc::SIG_BLOCK, urgent.fold(!0, |set, signal| set & !bit(signal))))
    }

    /// Whether one of those that wait would have ended a `read` with `EINTR`.
    pub fn would_interrupt(&self) -> bool {
        let mut pending = 0u64;
        // SAFETY: the set has the size that is given.
        unsafe { libc::syscall(libc::SYS_rt_sigpending, &mut pending, size_of::<u64>()) };
        let waiting = (1..=u64::BITS as i32).filter(|signal| pending & !self.0 & bit(*signal) != 0);
        waiting.map(crate::memory::current_action).any(|action| {
            ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
                && action.sa_flags & libc::SA_RESTART == 0
        })
    }

    /// The handlers run in here, and may jump out.
    pub fn end(self) {
        change_mask(libc::SIG_SETMASK, self.0);
    }
}

fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// By number, so that neither the preloaded object nor a sanitizer takes it for the program's.
fn change_mask(how: i32, set: u64) -> u64 {
    let mut before = 0u64;
    // SAFETY: both sets have the size that is given.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, &set, &mut before, size_of::<u64>()) };
    before
}
