//! Whether long SENDs are quicker through the ring or as direct copies.
//!
//! The ring copies each byte twice, but on two cores at once and with no pages to pin. That wins where
//! the cores share a cache, and loses elsewhere. Threads and virtual processors move, so each link
//! times its long SENDs, and now and then tries the way that it is not using.

use std::time::Duration;

use crate::tuning::{
    BYTES_PER_TIMING, RARER_TRIALS_OF_DIRECT_COPIES, TIMINGS_BEFORE_FIRST_TRIAL,
    TIMINGS_PER_TIMING_OF_TRIAL,
};

/// The shortest of so many timings stands for a way, since a longer one may have a pause in it.
const COMPARED: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyWay {
    Direct,
    Ring,
}

#[derive(Debug)]
pub struct LongSends {
    preferred: CopyWay,
    timings_until_trial: u32,
    /// The way that is being timed, and how many timings in a row it has had.
    timed: (CopyWay, usize),
    bytes: u32,
    started: Duration,
    /// By way.
    latest: [[Duration; COMPARED]; 2],
}

impl Default for LongSends {
    fn default() -> Self {
        Self {
            preferred: CopyWay::Direct,
            timings_until_trial: TIMINGS_BEFORE_FIRST_TRIAL,
            timed: (CopyWay::Direct, 0),
            bytes: 0,
            started: Duration::ZERO,
            latest: [[Duration::MAX; _]; _],
        }
    }
}

impl LongSends {
    /// For the next SEND, which keeps it to its end.
    pub fn way(&self) -> CopyWay {
        match (self.preferred, self.timings_until_trial) {
            (CopyWay::Direct, 0) => CopyWay::Ring,
            (CopyWay::Ring, 0) => CopyWay::Direct,
            (preferred, _) => preferred,
        }
    }

    /// So many bytes of long SENDs have just gone that way.
    pub fn count(&mut self, way: CopyWay, bytes: u32, now: impl FnOnce() -> Duration) {
        if way != self.timed.0 {
            (self.timed, self.bytes, self.started) = ((way, 0), 0, now());
            return;
        }
        self.bytes += bytes;
        if self.bytes < BYTES_PER_TIMING {
            return;
        }
        let (now, timings) = (now(), self.timed.1 + 1);
        self.latest[way as usize][timings % COMPARED] =
            now.saturating_sub(self.started) * BYTES_PER_TIMING / self.bytes;
        (self.timed.1, self.bytes, self.started) = (timings, 0, now);
        if way == self.preferred {
            let has_slowed = way == CopyWay::Ring && !self.is_ring_quicker();
            let passed = if has_slowed { RARER_TRIALS_OF_DIRECT_COPIES } else { 1 };
            self.timings_until_trial = self.timings_until_trial.saturating_sub(passed);
        } else if timings == COMPARED {
            self.end_trial();
        } else if timings > COMPARED {
            // A SEND of many timings goes on after its trial has ended.
            self.timings_until_trial =
                self.timings_until_trial.saturating_add(self.timings_per_timing_of_trial());
        }
    }

    /// The ring must be clearly quicker, since it also takes the receiver's time.
    fn is_ring_quicker(&self) -> bool {
        let [direct, ring] = self.latest.map(|timings| timings.into_iter().min());
        ring < direct.map(|time| time - time / 20)
    }

    fn end_trial(&mut self) {
        self.preferred = if self.is_ring_quicker() { CopyWay::Ring } else { CopyWay::Direct };
        self.timings_until_trial = COMPARED as u32 * self.timings_per_timing_of_trial();
    }

    fn timings_per_timing_of_trial(&self) -> u32 {
        match self.preferred {
            CopyWay::Direct => TIMINGS_PER_TIMING_OF_TRIAL,
            CopyWay::Ring => TIMINGS_PER_TIMING_OF_TRIAL * RARER_TRIALS_OF_DIRECT_COPIES,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Link {
        sends: LongSends,
        now: Duration,
    }

    impl Link {
        /// The share of SENDs of so many MiB that take the ring, if a MiB takes so many microseconds
        /// directly and through the ring.
        fn share_in_ring(&mut self, mebibytes: u32, times: [u64; 2]) -> f64 {
            let (count, mut in_ring) = (100_000 / mebibytes, 0);
            for send in 0..count {
                let way = self.sends.way();
                in_ring += u32::from(way == CopyWay::Ring);
                self.now += Duration::from_millis(if send % 50 == 0 { 3 } else { 0 });
                for _ in 0..mebibytes {
                    self.now += Duration::from_micros(times[way as usize]);
                    self.sends.count(way, 1 << 20, || self.now);
                }
            }
            f64::from(in_ring) / f64::from(count)
        }
    }

    #[test]
    fn the_quicker_way_is_taken_as_the_two_change_places() {
        let link = &mut Link::default();
        assert!(link.share_in_ring(1, [60, 100]) < 0.04);
        assert!(link.share_in_ring(1, [60, 30]) > 0.98);
        assert!(link.share_in_ring(1, [60, 60]) < 0.05);
    }

    #[test]
    fn trials_take_no_greater_share_of_longer_sends() {
        assert!(Link::default().share_in_ring(64, [60, 100]) < 0.04);
        assert!(Link::default().share_in_ring(64, [60, 30]) > 0.95);
    }
}
