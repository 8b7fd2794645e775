//! Whether it pays to offer a peer half of each long copy.
//!
//! It does if the peer has a core to spare, which shows only in trying. So each link counts the time
//! that offers have saved and cost, and makes none while they have cost more. Copies that are not
//! shared make up for that slowly, so that trying never takes more than a hundredth of their time.

use std::time::Duration;

use crate::tuning::{COST_OF_UNTAKEN_OFFER, MOST_SAVED_BY_OFFERS, TRIAL_OF_OFFERS};

/// Bytes in a nanosecond, at about the speed of a direct copy.
const SPEED: u32 = 10;

#[derive(Debug)]
pub struct Sharing {
    saved_nanoseconds: i64,
    is_paused: bool,
}

impl Default for Sharing {
    fn default() -> Self {
        Self { saved_nanoseconds: nanoseconds(TRIAL_OF_OFFERS), is_paused: false }
    }
}

fn nanoseconds(time: Duration) -> i64 {
    time.as_nanos() as i64
}

impl Sharing {
    /// For a copy of `len` bytes that could be shared.
    pub fn should_offer(&mut self, len: u32) -> bool {
        if self.is_paused {
            self.add((len / SPEED / 100).into());
        }
        !self.is_paused
    }

    /// The peer has copied `len` bytes, which may be none, and has kept us waiting for `wait`.
    pub fn count(&mut self, len: u32, wait: Duration) {
        let cost = if len == 0 { COST_OF_UNTAKEN_OFFER } else { Duration::ZERO };
        // A peer that was stopped for long says no more of its cores than a time slice would.
        self.add(i64::from(len / SPEED) - nanoseconds(cost + wait.min(2 * MOST_SAVED_BY_OFFERS)));
    }

    fn add(&mut self, saved: i64) {
        self.saved_nanoseconds =
            nanoseconds(MOST_SAVED_BY_OFFERS).min(self.saved_nanoseconds + saved);
        let least = if self.is_paused { nanoseconds(TRIAL_OF_OFFERS) } else { 0 };
        self.is_paused = self.saved_nanoseconds < least;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: u32 = 64 << 10;
    const COPIES: u32 = 1_000_000;

    /// The share of copies that are offered, if `answer` is what becomes of each offer.
    fn share_offered(sharing: &mut Sharing, answer: impl Fn(u32) -> (u32, Duration)) -> f64 {
        let mut offers = 0;
        for _ in 0..COPIES {
            if sharing.should_offer(LEN) {
                offers += 1;
                let (len, wait) = answer(offers);
                sharing.count(len, wait);
            }
        }
        f64::from(offers) / f64::from(COPIES)
    }

    #[test]
    fn offers_stop_while_they_do_not_pay_and_return_once_they_do() {
        let (sharing, slice) = (&mut Sharing::default(), Duration::from_millis(3));
        let late_once_in =
            |count| move |offer| (LEN / 2, if offer % count == 0 { slice } else { Duration::ZERO });
        assert!(share_offered(sharing, |_| (0, Duration::ZERO)) < 0.02);
        assert!(share_offered(sharing, late_once_in(100)) < 0.02);
        assert!(share_offered(sharing, late_once_in(10_000)) > 0.9);
    }
}
