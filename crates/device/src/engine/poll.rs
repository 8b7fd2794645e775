//! Progress that the application's own calls make.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use os::clock::{self, uptime};
use progress::tuning::LEASE;
use progress::{Observed, Usage, Waiter, Work};
use rustix::thread::{sched_getcpu, sched_yield};

use super::{Engine, holds};

use crate::schedule::{Alarm, POLLER, WAITER};

/// What the application has done since the background thread last looked.
#[derive(Default)]
pub(super) struct Activity {
    has_polled: AtomicBool,
    has_armed: AtomicBool,
    is_next_poll_spared: AtomicBool,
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

    /// Has the first poll after this look leave all the work to the background thread, or not.
    pub fn spare_next_poll(&self, is_spared: bool) {
        self.is_next_poll_spared.store(is_spared, Relaxed);
    }

    /// Whoever the thread waits for may need its core.
    #[cold]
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
            if self.activity.is_next_poll_spared.swap(false, Relaxed) {
                return;
            }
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
        if POLLER.with_borrow_mut(|poller| poller.count_poll(work, has_completions)) {
            self.sample();
        }
    }

    #[cold]
    #[inline(never)]
    fn sample(&self) {
        let now = uptime();
        let usage = || os::thread::usage().map(|(running, sleeps)| Usage { running, sleeps });
        let sample = POLLER.with_borrow_mut(|poller| poller.sample(now, usage));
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

    /// For a thread that is about to sleep until it `has_event`: until when it should spin instead.
    pub fn plan_wait(&self, has_event: impl Fn() -> bool) -> Option<Duration> {
        if has_event() {
            return None;
        }
        let may_spin = self.services.has_fast_paths() && self.links.shm.has_active_peers();
        let end = may_spin.then(|| WAITER.with_borrow_mut(|it| it.begin(uptime()))).flatten();
        if end.is_none() && WAITER.with_borrow(Waiter::has_spared_peers) {
            self.stop_spinning();
        }
        end
    }

    /// Serves the local peers until `end`, so that nobody has to be woken for the event.
    pub fn spin_for_event(
        &self,
        end: Duration,
        has_event: impl Fn() -> bool,
        would_sleep: impl FnOnce() -> bool,
    ) {
        let shm = &self.links.shm;
        shm.endpoint.doorbell().stay_awake();
        if would_sleep() {
            while !has_event() && uptime() < end {
                shm.poll(&self.dispatcher(), 1);
            }
        }
        if has_event() {
            // The thread will probably be back before the next request, so peers need not wake anybody.
            WAITER.with_borrow_mut(|waiter| waiter.on_spin_ended(Some(uptime())));
            self.services.timers.schedule_by(clock::now() + LEASE, Alarm::Look);
        } else {
            self.stop_spinning();
        }
    }

    fn stop_spinning(&self) {
        WAITER.with_borrow_mut(|waiter| waiter.on_spin_ended(None));
        self.links.shm.expect_no_polls(&self.dispatcher());
    }

    /// The application is about to wait for an event, so the background thread must take over.
    pub fn expect_no_polls(&self) {
        holds::release_own_late(self);
        self.activity.has_armed.store(true, Relaxed);
        if !WAITER.with_borrow(|waiter| waiter.is_between_spins(uptime)) {
            self.links.shm.expect_no_polls(&self.dispatcher());
        }
        self.links.udp.expect_no_polls(&self.dispatcher());
        if !self.services.tasks.ask_for_wake_up() {
            self.services.timers.wake_background();
        }
    }
}
