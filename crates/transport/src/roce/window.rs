//! What the QPs to one host share: a congestion window, and an estimate of the round trip.
//!
//! Sizes are loads: payload bytes, and some more for each packet.

use std::collections::VecDeque;
use std::time::Duration;

use wire::{Mtu, Qpn};

use crate::requester::load;

/// Fits a socket buffer of the default size.
const INITIAL: u64 = 128 << 10;
const SMALLEST: u64 = 16 << 10;
const LARGEST: u64 = 1 << 20;
/// Added in each round trip, once a loss has shown how much is too much.
const GROWTH: u64 = 8 << 10;
/// The payload that one system call sends, which is also a QP's turn while others wait.
pub(super) const BATCH: u32 = 62 << 10;
const LONGEST_READ: u64 = 64 << 10;

const FIRST_PROBE_DELAY: Duration = Duration::from_millis(20);
/// A peer may hold an acknowledgement back for about this long.
const SHORTEST_PROBE_DELAY: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub struct Window {
    size: u64,
    used: u64,
    has_lost: bool,
    /// The load that was in flight at the last loss, and has not been acknowledged since.
    recovering: u64,
    /// The smoothed round trip and its variation.
    round_trip: Option<(Duration, Duration)>,
    waiting: VecDeque<Qpn>,
}

impl Default for Window {
    fn default() -> Self {
        let waiting = VecDeque::new();
        Self { size: INITIAL, used: 0, has_lost: false, recovering: 0, round_trip: None, waiting }
    }
}

impl Window {
    /// The load of all QPs that is in flight.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// Whether a QP waits although there is room. Whoever used the window last sees to that.
    pub fn has_turn_due(&self) -> bool {
        self.used < self.size && !self.waiting.is_empty()
    }

    /// The QP to call [`super::Connection::take_turn`] on, if it still exists.
    pub fn next_turn(&mut self) -> Option<Qpn> {
        self.has_turn_due().then(|| self.waiting.pop_front())?
    }

    pub(super) fn wait(&mut self, qpn: Qpn) {
        self.waiting.push_back(qpn);
    }

    /// The load that a QP may send now. Nobody overtakes those who wait.
    pub(super) fn allowance(&self, has_turn: bool, mtu: Mtu) -> u64 {
        // Whole batches, even if that goes over the size a little, or they would crumble.
        let batch = load(BATCH / mtu.bytes() * mtu.bytes(), mtu).min(self.size / 4);
        let free = self.size.saturating_sub(self.used).next_multiple_of(batch);
        match (self.waiting.is_empty(), has_turn) {
            (true, _) => free,
            (false, true) => free.min(batch),
            (false, false) => 0,
        }
    }

    /// The most that one READ request should ask for.
    pub(super) fn read_limit(&self) -> u64 {
        LONGEST_READ.min(self.size / 2)
    }

    /// Changes one QP's `share` of the load to `load`.
    pub(super) fn hold(&mut self, share: &mut u64, load: u64) {
        self.used = self.used - std::mem::replace(share, load) + load;
    }

    pub(super) fn on_acknowledged(&mut self, load: u64) {
        let was_in_use = self.used >= self.size / 2;
        self.recovering = self.recovering.saturating_sub(load);
        if was_in_use && self.recovering == 0 {
            let growth = if self.has_lost { (GROWTH * load).div_ceil(self.size) } else { load };
            self.size = LARGEST.min(self.size + growth);
        }
    }

    /// Losses within one window count as one.
    pub(super) fn on_loss(&mut self) {
        if self.recovering == 0 {
            self.size = SMALLEST.max(self.size * 7 / 10);
            (self.has_lost, self.recovering) = (true, self.used.min(self.size));
        }
    }

    /// The weights are those of TCP (RFC 6298).
    pub(super) fn on_round_trip(&mut self, sample: Duration) {
        self.round_trip = Some(match self.round_trip {
            None => (sample, sample / 2),
            Some((mean, variation)) => {
                ((mean * 7 + sample) / 8, (variation * 3 + mean.abs_diff(sample)) / 4)
            }
        });
    }

    /// How long silence is normal.
    pub(super) fn probe_delay(&self) -> Duration {
        let delay = |(mean, variation): (Duration, Duration)| mean + mean.max(variation * 4);
        self.round_trip.map_or(FIRST_PROBE_DELAY, delay).max(SHORTEST_PROBE_DELAY)
    }
}
