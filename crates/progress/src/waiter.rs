//! Whether a thread that waits for a completion event looks for it a while before it sleeps.
//!
//! Sleeping costs two wake-ups, the background thread's and its own. That is more than a short wait.

use std::time::Duration;

use crate::tuning::{LONGEST_SPIN_FOR_EVENT, SHORT_WAIT_FOR_EVENT, WAITS_BETWEEN_SPINS};

#[derive(Clone, Copy, Debug)]
pub struct Waiter {
    /// When the wait began, and whether with a spin.
    begun: Option<(Duration, bool)>,
    last_wait: Duration,
    since_spin: u32,
    /// The waits to leave after a spin that was in vain, as when the peer needs this core.
    pause: u32,
    /// When a spin last found its event, unless the thread has asked for wake-ups since.
    found_at: Option<Duration>,
}

impl Waiter {
    pub const NEW: Self =
        Self { begun: None, last_wait: Duration::MAX, since_spin: 0, pause: 0, found_at: None };

    /// Returns until when to spin.
    pub fn begin(&mut self, now: Duration) -> Option<Duration> {
        // Two threads that wake each other both wait long, until one of them tries.
        let tries = self.last_wait < 2 * LONGEST_SPIN_FOR_EVENT
            && self.since_spin >= *WAITS_BETWEEN_SPINS.start();
        let spins =
            self.since_spin >= self.pause && (self.last_wait < SHORT_WAIT_FOR_EVENT || tries);
        self.since_spin = if spins { 0 } else { self.since_spin.saturating_add(1) };
        self.begun = Some((now, spins));
        spins.then_some(now + LONGEST_SPIN_FOR_EVENT)
    }

    pub fn on_spin_ended(&mut self, found_at: Option<Duration>) {
        self.found_at = found_at;
    }

    /// Whether the thread's last spin has told peers that they need not wake anybody.
    pub fn has_spared_peers(&self) -> bool {
        self.found_at.is_some()
    }

    /// Whether arming a CQ now is probably followed by another spin, and not by a sleep.
    pub fn is_between_spins(&self, now: impl FnOnce() -> Duration) -> bool {
        self.found_at.is_some_and(|then| now().saturating_sub(then) < SHORT_WAIT_FOR_EVENT)
    }

    pub fn end(&mut self, now: impl FnOnce() -> Duration) {
        let Some((begun, has_spun)) = self.begun.take() else { return };
        self.last_wait = now().saturating_sub(begun);
        let (least, most) = WAITS_BETWEEN_SPINS.into_inner();
        match (has_spun, self.last_wait < LONGEST_SPIN_FOR_EVENT) {
            (false, _) => {}
            (true, true) => self.pause = 0,
            (true, false) => self.pause = (2 * self.pause).clamp(least, most),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of waits that begin with a spin, if they take so many microseconds with and without one.
    fn share_spun(spinning: u64, asleep: u64) -> f64 {
        let (mut waiter, mut now, mut spins) = (Waiter::NEW, Duration::ZERO, 0);
        for _ in 0..10_000 {
            let has_spun = waiter.begin(now).is_some();
            now += Duration::from_micros(if has_spun { spinning } else { asleep });
            spins += u32::from(has_spun);
            waiter.end(|| now);
        }
        f64::from(spins) / 10_000.0
    }

    #[test]
    fn a_thread_spins_only_where_that_makes_its_waits_short() {
        assert!(share_spun(2, 100) > 0.99);
        assert_eq!(share_spun(1000, 1000), 0.0);
        assert!(share_spun(90, 110) < 0.04);
        assert!(share_spun(120, 20) < 0.005);
    }
}
