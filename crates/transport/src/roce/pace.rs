//! A speed limit for traffic that nothing acknowledges: UC, UD and the data of long READs.

use std::time::{Duration, Instant};

/// About 1 GB/s, which a receiver on an ordinary socket keeps up with.
const NANOS_PER_KIB: u64 = 1000;
/// What may go at once. It fits a socket buffer of the default size.
const BURST: u64 = 128 << 10;
const MOST_HALVINGS: u32 = 8;

#[derive(Debug, Default)]
pub struct Pace {
    /// When all that was sent would have left, at the present speed.
    busy_until: Option<Instant>,
    halvings: u32,
}

impl Pace {
    fn time_for(&self, wire_bytes: u64) -> Duration {
        Duration::from_nanos((wire_bytes * NANOS_PER_KIB) << self.halvings >> 10)
    }

    /// The wire bytes that may be sent now.
    pub fn allowance(&self, now: Instant) -> u64 {
        let backlog = self.busy_until.map_or(Duration::ZERO, |until| until.duration_since(now));
        BURST.saturating_sub((backlog.as_nanos() as u64) * 1024 / (NANOS_PER_KIB << self.halvings))
    }

    pub fn spend(&mut self, wire_bytes: u64, now: Instant) {
        self.busy_until =
            Some(self.busy_until.map_or(now, |until| until.max(now)) + self.time_for(wire_bytes));
    }

    /// When half a burst may go again.
    pub fn resumption(&self, now: Instant) -> Instant {
        self.busy_until
            .and_then(|until| until.checked_sub(self.time_for(BURST / 2)))
            .map_or(now, |at| at.max(now))
    }

    pub(super) fn slow_down(&mut self) {
        self.halvings = (self.halvings + 1).min(MOST_HALVINGS);
    }

    pub(super) fn speed_up(&mut self) {
        self.halvings = self.halvings.saturating_sub(1);
    }
}
