//! What a process owes and has seen on the wire, kept where its exit can reach it without locks.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use os::fork::PerProcess;
use os::lock::Backoff;
use transport::roce::DropCause;

use crate::say;

/// The background thread needs a millisecond or two, unless it has been stopped.
const LONGEST_EXIT_WAIT: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Tally {
    owes_acks: AtomicBool,
    drops: [AtomicU64; DropCause::ALL.len()],
}

static TALLY: PerProcess<Tally> = PerProcess::new();

/// What a dropped packet was, and whether correct programs on a sound network see such packets.
fn describe(cause: DropCause) -> (&'static str, bool) {
    match cause {
        DropCause::Truncated => ("truncated", false),
        DropCause::Length => ("with a wrong length", false),
        DropCause::Opcode => ("with an unknown or unfitting opcode", false),
        DropCause::Icrc => ("with a wrong ICRC", false),
        DropCause::Pkey => ("with a wrong P_Key", false),
        DropCause::Qkey => ("with a wrong Q_Key", false),
        DropCause::Address => ("with addresses that are not its QP's", false),
        DropCause::OtherHost => ("from another host, despite --local", false),
        DropCause::Overrun => ("beyond the depth of READs and atomics", false),
        DropCause::UnknownQp => ("for an unknown QP", true),
        DropCause::NotReady => ("for a QP that does not receive", true),
        DropCause::NoReceive => ("with no receive to hold it", true),
    }
}

#[cold]
pub(crate) fn count_drop(cause: DropCause, source: std::net::IpAddr) {
    let (what, routine) = describe(cause);
    if TALLY.get().drops[cause as usize].fetch_add(1, Relaxed) == 0 && !routine {
        say(format_args!("dropped a packet from {source}: {what}"));
    }
}

pub(super) fn set_owes_acks(owes: bool) {
    TALLY.get().owes_acks.store(owes, Relaxed);
}

pub(super) fn settle_at_exit() {
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    if !REGISTERED.swap(true, Relaxed) {
        os::thread::at_exit(on_exit);
    }
}

/// `exit` may come from a signal handler that interrupted us, so the sending is left to our thread.
extern "C" fn on_exit() {
    let (tally, started, mut backoff) = (TALLY.get(), Instant::now(), Backoff::default());
    while tally.owes_acks.load(Relaxed) && started.elapsed() < LONGEST_EXIT_WAIT {
        backoff.pause();
    }
    let counts =
        DropCause::ALL.map(|cause| (tally.drops[cause as usize].load(Relaxed), describe(cause)));
    let seen = || counts.iter().filter(|(count, _)| *count > 0);
    if seen().any(|(_, (_, routine))| !routine) {
        let parts: Vec<_> = seen().map(|(count, (what, _))| format!("{count} {what}")).collect();
        say(format_args!("packets dropped in all: {}", parts.join("; ")));
    }
}
