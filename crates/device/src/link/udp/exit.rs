//! What a process still owes the wire when it exits, kept where `exit` can reach it without locks.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use os::fork::PerProcess;
use os::lock::Backoff;

use crate::diag::report_drops;

/// The background thread needs a millisecond or two, unless it has been stopped.
const LONGEST_EXIT_WAIT: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Unsent {
    acks: AtomicBool,
    /// Sockets that were too full to take their last packets.
    full_sockets: AtomicUsize,
}

static UNSENT: PerProcess<Unsent> = PerProcess::new();

pub(super) fn set_owes_acks(owes: bool) {
    UNSENT.get().acks.store(owes, Relaxed);
}

/// `exit` waits while one of these exists.
pub(super) struct UnsentPackets(&'static Unsent);

impl UnsentPackets {
    pub fn new() -> Self {
        UNSENT.get().full_sockets.fetch_add(1, Relaxed);
        Self(UNSENT.get())
    }
}

impl Drop for UnsentPackets {
    fn drop(&mut self) {
        self.0.full_sockets.fetch_sub(1, Relaxed);
    }
}

pub(super) fn flush_at_exit() {
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    if !REGISTERED.swap(true, Relaxed) {
        os::thread::at_exit(on_exit);
    }
}

/// `exit` may come from a signal handler that interrupted us, so the sending is left to our thread.
extern "C" fn on_exit() {
    let (unsent, started, mut backoff) = (UNSENT.get(), Instant::now(), Backoff::default());
    let owes = || unsent.acks.load(Relaxed) || unsent.full_sockets.load(Relaxed) > 0;
    while owes() && started.elapsed() < LONGEST_EXIT_WAIT {
        backoff.pause();
    }
    report_drops();
}
