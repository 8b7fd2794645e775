//! Memory barriers whose whole cost falls on the side that is seldom taken.
//!
//! Two threads that each store and then load need a fence each. If one of them runs a barrier of
//! this module instead, the kernel fences the other, which then only has to restrain its compiler.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand as Command, membarrier};

static ENABLED: AtomicBool = AtomicBool::new(false);

/// Makes this process subject to barriers, if the kernel lets it. This is quickest while the
/// process has one thread.
pub fn enable() {
    let commands = [Command::RegisterPrivateExpedited, Command::RegisterGlobalExpedited];
    ENABLED.store(commands.into_iter().all(|command| membarrier(command).is_ok()), Relaxed);
}

/// Whether this process can run barriers, and is reached by those of others.
#[inline]
pub fn is_enabled() -> bool {
    ENABLED.load(Relaxed)
}

/// What the frequent side does between its store and its load, while barriers are enabled.
#[inline(always)]
pub fn light() {
    compiler_fence(SeqCst);
}

/// Fences every thread of this process.
pub fn across_threads() {
    run(Command::PrivateExpedited);
}

/// Fences every thread of every process that has called [`enable`].
pub fn across_processes() {
    run(Command::GlobalExpedited);
}

#[cold]
fn run(command: Command) {
    if membarrier(command).is_err() {
        // A seccomp filter has come since. No store stays in a processor's buffer for this long.
        ENABLED.store(false, Relaxed);
        crate::lock::nap(Duration::from_millis(10));
    }
}
