//! Yama's scope 1 lets a process copy only to its descendants, and to those who have named it or an
//! ancestor of it as their ptracer.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use rustix::process::Pid;

/// The process that has named a ptracer of its own, and which. A forked child has none.
static CHOOSER: AtomicU32 = AtomicU32::new(0);
static CHOICE: AtomicUsize = AtomicUsize::new(0);

/// `None` on a kernel without Yama.
pub fn scope() -> Option<u8> {
    std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").ok()?.trim().parse().ok()
}

/// For before the program's own `prctl(PR_SET_PTRACER, ptracer)`.
pub fn note_choice(ptracer: usize) {
    CHOICE.store(ptracer, SeqCst);
    CHOOSER.store(std::process::id(), SeqCst);
}

/// Lets `ancestor` and its descendants copy to this process. There is only one ptracer, so the
/// program's own choice stays.
pub fn admit(ancestor: Pid) {
    let choice = || (CHOOSER.load(SeqCst) == std::process::id()).then(|| CHOICE.load(SeqCst));
    // SAFETY: the call takes only numbers. If it fails, copies are refused as before.
    let name =
        |ptracer: usize| unsafe { libc::syscall(libc::SYS_prctl, libc::PR_SET_PTRACER, ptracer) };
    if choice().is_none() {
        name(ancestor.as_raw_pid() as usize);
        // Another thread may have chosen meanwhile.
        choice().map(name);
    }
}
