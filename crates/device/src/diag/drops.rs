//! Counting the packets that are dropped. It takes no lock, so that `exit` can report them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use os::fork::PerProcess;
use transport::roce::DropCause;

use super::say;

static DROPS: PerProcess<[AtomicU64; DropCause::ALL.len()]> = PerProcess::new();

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
    if DROPS.get()[cause as usize].fetch_add(1, Relaxed) == 0 && !routine {
        let advice = if cause == DropCause::Icrc { control::NAT_ADVICE } else { "" };
        say(format_args!("dropped a packet from {source}: {what}{advice}"));
    }
}

/// For when the process exits.
pub(crate) fn report_drops() {
    let counts =
        DropCause::ALL.map(|cause| (DROPS.get()[cause as usize].load(Relaxed), describe(cause)));
    let seen = || counts.iter().filter(|(count, _)| *count > 0);
    if seen().any(|(_, (_, routine))| !routine) {
        let parts: Vec<_> = seen().map(|(count, (what, _))| format!("{count} {what}")).collect();
        say(format_args!("packets dropped in all: {}", parts.join("; ")));
    }
}
