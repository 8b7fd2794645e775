//! The scheduler's ties to the system: its clock, its timers and its run queue. The `progress` crate
//! has its decisions.

mod tasks;
mod timers;

use std::cell::RefCell;
use std::time::Instant;

use os::clock;
use progress::{Poller, Waiter, Work};
pub(crate) use tasks::{Task, Tasks};
pub(crate) use timers::{Alarm, Timers};

thread_local! {
    pub(crate) static POLLER: RefCell<Poller> = const { RefCell::new(Poller::NEW) };
    pub(crate) static WAITER: RefCell<Waiter> = const { RefCell::new(Waiter::NEW) };
}

/// Time that this thread spends posting does not count against its polls.
#[inline(always)]
pub(crate) fn count_post(work: Work) {
    // A short post takes less time than counting it would.
    if work > Work::FEW_REQUESTS {
        POLLER.with_borrow_mut(|poller| poller.count_post(work));
    }
}

pub(crate) struct SystemClock;

impl transport::Clock for SystemClock {
    fn now(&self) -> Instant {
        clock::now()
    }
}

/// Shows that all which peers had sent a moment ago has been handled, as a NIC would have handled
/// it. Changing a QP's state and taking a key away both ask for one.
#[derive(Clone, Copy)]
pub(crate) struct CaughtUp(());

impl CaughtUp {
    /// For the links, once each of them has.
    pub fn by_every_link() -> Self {
        Self(())
    }
}
