//! Waiting without being woken.

use std::time::Duration;

/// Waits a little longer each time for something that another thread is about to do.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    const SPINS: u32 = 200;
    const YIELDS: u32 = 50;
    const NAP: Duration = Duration::from_micros(50);

    pub fn pause(&mut self) {
        self.0 = self.0.saturating_add(1);
        if self.0 <= Self::SPINS {
            std::hint::spin_loop();
        } else if self.0 <= Self::SPINS + Self::YIELDS {
            rustix::thread::sched_yield();
        } else {
            // Yielding does not help a thread of lower priority.
            nap(Self::NAP);
        }
    }

    pub(super) fn naps(&self) -> u32 {
        self.0.saturating_sub(Self::SPINS + Self::YIELDS)
    }

    pub fn is_spinning(&self) -> bool {
        self.0 < Self::SPINS
    }
}

/// Unlike `std`'s sleep, this is not a cancellation point.
pub(crate) fn nap(time: Duration) {
    let _ = rustix::thread::nanosleep(&time.try_into().expect("a nap fits a timespec"));
}
