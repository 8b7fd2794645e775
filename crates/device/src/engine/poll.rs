//! Progress that the application's own calls make.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use progress::{Observed, Work};
use rustix::thread::{sched_getcpu, sched_yield};

use super::{Engine, holds};

use crate::schedule::{POLLER, WAITER, uptime};

/// What the application has done since the background thread last looked.
#[derive(Default)]
pub(super) struct Activity {
    has_polled: AtomicBool,
    has_armed: AtomicBool,
    covered_nanoseconds: AtomicU64,
    covered_at_nanoseconds: AtomicU64,
    /// One more than the number of the core that a poll has yielded and not got back, or 0.
    yielded_core: AtomicUsize,
}

impl Activity {
    /// Whether the calling thread runs on a core that a poll is waiting to get back.
    pub fn waits_for_this_core(&self) -> bool {
        self.yielded_core.load(Relaxed) == sched_getcpu() + 1
    }

    /// Whoever the thread waits for may need its core.
    #[inline(never)]
    fn yield_if_idle(&self) {
        if POLLER.with_borrow_mut(|poller| poller.measure_gap(uptime())) {
            self.yielded_core.store(sched_getcpu() + 1, Relaxed);
            sched_yield();
            self.yielded_core.store(0, Relaxed);
            POLLER.with_borrow_mut(|poller| poller.after_yield(uptime()));
        }
    }

    pub fn take(&self) -> Observed {
        Observed {
            has_polled: self.has_polled.swap(false, Relaxed),
            has_armed: self.has_armed.swap(false, Relaxed),
            covered: Duration::from_nanos(self.covered_nanoseconds.swap(0, Relaxed)),
            covered_at: Duration::from_nanos(self.covered_at_nanoseconds.load(Relaxed)),
        }
    }
}

impl Engine {
    /// Advances every QP, for a poll that has room for `most` completions of a CQ whose length is `waiting`.
    #[inline(always)]
    pub fn poll(&self, most: usize, waiting: &AtomicUsize) {
        // Only the first poll after a look writes, so that polling threads can share the cache line.
        if !self.activity.has_polled.load(Relaxed) {
            self.activity.has_polled.store(true, Relaxed);
        }
        let (wants_gap, owes_turn) = POLLER.with_borrow(|it| (it.wants_gap(), it.owes_turn()));
        if wants_gap {
            self.activity.yield_if_idle();
        }
        let has_completions = || waiting.load(Relaxed) > 0;
        let (wanted, mut work) = (most.max(1).saturating_sub(waiting.load(Relaxed)), Work::NONE);
        if wanted > 0 || owes_turn {
            work = self.links.poll(&self.dispatcher(), wanted.max(1), has_completions);
            if self.services.tasks.has_any() && (!has_completions() || owes_turn) {
                work += self.run_task();
            }
        } else if self.links.udp.rx.is_behind() {
            work = self.links.udp.poll(&self.dispatcher(), has_completions);
        }
        let has_completions = has_completions();
        if !has_completions && !work.is_any() && self.links.udp.rx.is_behind() {
            work = self.yield_to_senders(waiting);
        }
        if POLLER.with_borrow_mut(|poller| poller.count_poll(work, has_completions)) {
            self.sample();
        }
    }

    /// It looks again afterwards, so that what the poll returns is current.
    #[cold]
    fn yield_to_senders(&self, waiting: &AtomicUsize) -> Work {
        let before = uptime();
        if !POLLER.with_borrow(|poller| poller.yields_to_senders(before)) {
            return Work::NONE;
        }
        sched_yield();
        POLLER.with_borrow_mut(|poller| poller.after_yield_to_senders(before, uptime()));
        self.links.poll(&self.dispatcher(), 1, || waiting.load(Relaxed) > 0)
    }

    #[inline(never)]
    fn sample(&self) {
        let now = uptime();
        let sample = POLLER.with_borrow_mut(|poller| poller.sample(now));
        if let Some(covered) = sample.covered {
            self.activity.covered_nanoseconds.fetch_add(covered.as_nanos() as u64, Relaxed);
            self.activity.covered_at_nanoseconds.store(now.as_nanos() as u64, Relaxed);
        }
        if sample.is_waiting {
            holds::release_own_late(self);
            self.links.shm.nudge();
            POLLER.with_borrow_mut(|poller| poller.return_to_application(uptime()));
        }
    }

    /// For a thread that is about to sleep until it `has_event`. If that is likely to be soon, it
    /// serves the local peers itself meanwhile, and nobody has to be woken.
    pub fn await_event(&self, has_event: impl Fn() -> bool, would_sleep: impl FnOnce() -> bool) {
        let shm = &self.links.shm;
        if has_event() || !self.services.has_fast_paths() || !shm.has_active_peers() {
            return;
        }
        let Some(end) = WAITER.with_borrow_mut(|waiter| waiter.begin(uptime())) else { return };
        shm.endpoint.doorbell().stay_awake();
        if would_sleep() {
            while !has_event() && uptime() < end {
                shm.poll(&self.dispatcher(), 1);
            }
        }
        shm.expect_no_polls(&self.dispatcher());
    }

    /// The application is about to wait for an event, so the background thread must take over.
    pub fn expect_no_polls(&self) {
        holds::release_own_late(self);
        self.activity.has_armed.store(true, Relaxed);
        self.links.expect_no_polls(&self.dispatcher());
        if !self.services.tasks.ask_for_wake_up() {
            self.services.timers.wake_background();
        }
    }
}
