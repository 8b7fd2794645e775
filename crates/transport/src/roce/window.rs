//! A congestion window.
//!
//! Sizes are in wire bytes: payload bytes, and some more for each packet.

use std::time::{Duration, Instant};

use progress::tuning::{
    CONGESTED_AFTER_CNP, GROWTH_AFTER_CNP, INITIAL_WINDOW, LARGEST_FOR_LEAST_RATE, LARGEST_WINDOW,
    LEAST_RATE, ROUND_TRIP_PER_GROWTH, SMALLEST_WINDOW, WINDOW_GROWTH,
};
use wire::Mtu;

use crate::Clock;
use crate::requester::wire_bytes;

/// The payload that one system call sends, which is also a QP's turn while others wait.
pub(super) const BATCH: u32 = 62 << 10;
const LONGEST_READ: u64 = 64 << 10;
/// Each QP in flight gets ACKs of its own, which must all fit our socket's buffer. If the last is
/// lost and the peer then ends, a message that has arrived would fail.
const MOST_QPS: u32 = 128;

#[derive(Debug)]
pub(super) struct Window {
    size: u64,
    smallest: u64,
    used: u64,
    /// How many QPs have a share of it.
    qps: u32,
    has_lost: bool,
    /// The wire bytes that were in flight at the last loss, and have not been acknowledged since.
    recovering: u64,
    /// How often it has shrunk.
    cuts: u32,
    last_cnp: Option<LastCnp>,
}

/// After a CNP, the window grows with the time and in proportion to the round trip. Senders to one
/// socket then end up at like rates, although some get ten times as many round trips as others.
#[derive(Debug)]
struct LastCnp {
    at: Instant,
    size: u64,
    /// Bytes for each square of a millisecond.
    growth: u64,
}

impl Default for Window {
    fn default() -> Self {
        Self {
            size: INITIAL_WINDOW,
            smallest: SMALLEST_WINDOW,
            used: 0,
            qps: 0,
            has_lost: false,
            recovering: 0,
            cuts: 0,
            last_cnp: None,
        }
    }
}

impl Window {
    /// The wire bytes of all QPs that are in flight.
    pub fn used(&self) -> u64 {
        self.used
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// It changes when the host answers in a way that shows congestion.
    pub fn cuts(&self) -> u32 {
        self.cuts
    }

    /// For a QP that has this `share` already.
    pub fn has_room(&self, share: u64) -> bool {
        self.used < self.size && (share > 0 || self.qps < MOST_QPS)
    }

    /// The wire bytes that may be sent now, and the most of it that is one QP's turn.
    pub fn room(&self, mtu: Mtu) -> (u64, u64) {
        // Whole batches, even if that goes over the size a little, or they would crumble.
        let batch = wire_bytes(BATCH / mtu.bytes() * mtu.bytes(), mtu).min(self.size.div_ceil(4));
        let free = self.size.saturating_sub(self.used).next_multiple_of(batch);
        (free, free.min(batch))
    }

    /// The most that one READ request should ask for.
    pub fn read_limit(&self) -> u64 {
        LONGEST_READ.min(self.size / 2)
    }

    /// Changes one QP's `share` of the window to `wire_bytes`.
    pub fn hold(&mut self, share: &mut u64, wire_bytes: u64) {
        self.qps = self.qps - u32::from(*share > 0) + u32::from(wire_bytes > 0);
        self.used = self.used - std::mem::replace(share, wire_bytes) + wire_bytes;
    }

    pub fn on_acknowledged(&mut self, wire_bytes: u64, clock: &impl Clock) {
        let was_in_use = self.used >= self.size / 2;
        self.recovering = self.recovering.saturating_sub(wire_bytes);
        if was_in_use && self.recovering == 0 {
            let growth = if self.has_lost {
                (WINDOW_GROWTH.min(self.size / 16) * wire_bytes).div_ceil(self.size)
            } else {
                wire_bytes
            };
            self.size = self.ceiling(clock).min(self.size + growth);
        }
    }

    fn ceiling(&self, clock: &impl Clock) -> u64 {
        self.last_cnp.as_ref().map_or(LARGEST_WINDOW, |cnp| {
            let milliseconds = (clock.now() - cnp.at).as_millis().min(u16::MAX.into()) as u64;
            LARGEST_WINDOW.min(cnp.size + cnp.growth * milliseconds.pow(2))
        })
    }

    pub fn has_had_cnp_lately(&self, now: Instant) -> bool {
        self.last_cnp.as_ref().is_some_and(|cnp| now - cnp.at < CONGESTED_AFTER_CNP)
    }

    pub fn on_cnp(&mut self, now: Instant, round_trip: Duration) {
        let for_least_rate = LEAST_RATE * round_trip.as_micros() as u64;
        self.smallest = for_least_rate.clamp(SMALLEST_WINDOW, LARGEST_FOR_LEAST_RATE);
        self.on_congestion();
        self.size = self.size.max(self.smallest);
        let growth = (round_trip.as_nanos() / ROUND_TRIP_PER_GROWTH.as_nanos()) as u64;
        let growth = growth.clamp(*GROWTH_AFTER_CNP.start(), *GROWTH_AFTER_CNP.end());
        self.last_cnp = Some(LastCnp { at: now, size: self.size, growth });
    }

    /// Losses within one window count as one.
    fn on_congestion(&mut self) {
        if self.recovering == 0 {
            self.shrink();
        }
    }

    /// For the loss of a QP's packet at `lost`, when it has sent up to `sent`. A resend that is
    /// lost too shows that the window is still too large, although nothing was acknowledged.
    pub fn on_loss(&mut self, last: &mut LastLoss, lost: u64, sent: u64) {
        if lost < last.sent && last.cuts == self.cuts {
            self.shrink();
        } else {
            self.on_congestion();
        }
        *last = LastLoss { sent, cuts: self.cuts };
    }

    fn shrink(&mut self) {
        self.size = self.smallest.max(self.size * 7 / 10);
        (self.has_lost, self.recovering) = (true, self.used.min(self.size));
        self.cuts = self.cuts.wrapping_add(1);
    }
}

/// How far a QP had sent at its last loss, and how often the window had shrunk by then.
#[derive(Debug, Default)]
pub(super) struct LastLoss {
    sent: u64,
    cuts: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a full window grows by in the 20 ms after a CNP.
    fn growth_after_cnp(round_trip: Duration) -> u64 {
        let (mut window, start) = (Window::default(), Instant::now());
        window.on_cnp(start, round_trip);
        let (cut, mut share, mut now) = (window.size(), 0, start);
        assert!(cut < INITIAL_WINDOW);
        while now < start + Duration::from_millis(20) {
            now += round_trip;
            window.hold(&mut share, window.size());
            window.on_acknowledged(share, &now);
        }
        window.size() - cut
    }

    #[test]
    fn endless_cnps_leave_a_near_and_a_far_sender_like_rates() {
        let least = |microseconds| {
            let mut window = Window::default();
            (0..100)
                .for_each(|_| window.on_cnp(Instant::now(), Duration::from_micros(microseconds)));
            window.size()
        };
        assert_eq!(least(1800), 3 * least(600));
        assert_eq!((least(10), least(30_000)), (SMALLEST_WINDOW, LARGEST_FOR_LEAST_RATE));
    }

    #[test]
    fn after_a_cnp_a_near_sender_gains_no_more_rate_than_a_far_one() {
        let [near, far] = [200, 2000].map(Duration::from_micros).map(growth_after_cnp);
        assert!(near > 0);
        assert_eq!(far, 10 * near);
    }
}
