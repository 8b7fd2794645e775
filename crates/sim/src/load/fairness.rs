//! How long a QP may go without a completion.

use std::time::Duration;

use super::scenario::{FlowPlan, Role, Scenario};

/// The slowest poll, some RNR delays, and a few probes in vain.
const WHEN_ALONE: Duration = Duration::from_millis(20);
/// What a congestion window lets through in a round trip, even after many losses.
const SMALLEST_WINDOW: u64 = 16 << 10;
/// What a packet's headers and system calls cost, in bytes.
const PER_REQUEST: u64 = 1000;
/// The most that one QP moves while others wait.
const TURN: u64 = 1 << 20;

/// A lost packet may cost its QP what it costs on a NIC, which is one ACK timeout.
pub const AFTER_LOSS: Duration = Duration::from_millis(268);

/// A stall at each end, and the pauses that the other kinds make in one process.
pub const UNDER_CHAOS: Duration = Duration::from_secs(4);

/// Whether senders keep overflowing sockets, beyond the first windows, which they send blindly. The
/// full socket of a paused process also loses each retry, of which a NIC would send seven for each QP.
pub fn has_collapsed(scenario: &Scenario, arrivals: u64, overflows: u64) -> bool {
    let has_pause = scenario.processes.iter().any(|it| !it.pause.is_empty());
    let retries = if has_pause { 7 * scenario.flows.len() as u64 } else { 0 };
    overflows > 1000 * scenario.processes.len() as u64 + retries + arrivals / 4
}

/// Twice the time in which every QP can have a turn with all that it has posted. It does not depend
/// on how much more the others go on to post.
pub fn longest_wait(scenario: &Scenario, flow: &FlowPlan) -> Duration {
    let bytes = |it: &FlowPlan| {
        let posted = u64::from(it.depth) * (u64::from(it.len) + PER_REQUEST);
        if flow.role == Role::Bulk { posted } else { posted.min(TURN) }
    };
    let all: u64 = scenario.flows.iter().map(bytes).sum();
    if scenario.is_local(flow) {
        return WHEN_ALONE + 2 * Duration::from_nanos(2 * all);
    }
    let on_wire = Duration::from_nanos(all) * (2 + scenario.network.nanoseconds_per_byte);
    let round_trips = 2 * scenario.network.latency * (4 + all / SMALLEST_WINDOW) as u32;
    WHEN_ALONE + 2 * (on_wire + round_trips)
}

/// When the wait for a completion begins to count, if the last was at `since`. After a pause, a peer
/// whose probes have backed off meanwhile gets as long again.
pub fn wait_counts_from(scenario: &Scenario, since: Duration, now: Duration) -> Duration {
    let begun = scenario.processes.iter().map(|it| &it.pause).filter(|it| it.start <= now);
    begun.map(|pause| pause.end + (pause.end - pause.start)).fold(since, Duration::max)
}
