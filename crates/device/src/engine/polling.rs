//! Progress that the application's own calls make.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use shm::Urgency;

use super::Engine;
use super::drain::Budget;
use super::network::Acks;

const RECORDS_PER_POLL: u32 = 64;
/// More reads than it takes to empty a socket buffer of any usual size.
const SOCKET_BACKLOG: usize = 8192;
/// Even a thread whose CQ is never empty takes a request once in so many polls.
const POLLS_PER_REQUEST: u32 = 16;
/// Counts of empty polls in a row, each of which takes some 20 ns.
const NUDGE_EVERY: u32 = 256;
const YIELD_FROM: u32 = 1024;
const YIELD_EVERY: u32 = 64;

thread_local! {
    /// This thread's polls, and how many of the latest were empty.
    static POLLS: Cell<(u32, u32)> = const { Cell::new((0, 0)) };
}

/// What the application has done since the background thread last looked.
#[derive(Default)]
pub(super) struct Activity {
    pub polled: AtomicBool,
    pub armed: AtomicBool,
}

impl Engine {
    /// Advances every QP for a poll that has room for `wanted` more completions, then has `take`
    /// take them. Returns how many that took.
    #[inline(always)]
    pub fn poll(&self, wanted: usize, take: impl FnOnce() -> usize) -> usize {
        if !self.activity.polled.load(Relaxed) {
            self.activity.polled.store(true, Relaxed);
        }
        POLLS.with(|counts| {
            let (polls, empty) = counts.get();
            let receives = wanted.max(polls.is_multiple_of(POLLS_PER_REQUEST).into());
            let budget = Budget { records: RECORDS_PER_POLL, receives, urgency: Urgency::Soon };
            let worked = receives > 0 && self.drain_unattended(budget) | self.poll_wire();
            let taken = take();
            let empty = if worked || taken > 0 { 0 } else { empty.wrapping_add(1) };
            counts.set((polls.wrapping_add(1), empty));
            if empty != 0 && empty.is_multiple_of(YIELD_EVERY) {
                self.idle(empty);
            }
            taken
        })
    }

    /// Drains the peers that no other thread is draining.
    #[inline]
    fn drain_unattended(&self, budget: Budget) -> bool {
        let mut worked = false;
        for slot in self.endpoint.bell().active(self.peers.highest()) {
            if let Some(Some(inlet)) = self.peers.inlet(slot).try_lock().as_deref_mut() {
                worked |= self.drain(inlet, budget);
            }
        }
        worked
    }

    /// Whoever we wait for may be asleep, or may need our core.
    #[cold]
    fn idle(&self, empty_polls: u32) {
        if empty_polls.is_multiple_of(NUDGE_EVERY) {
            for slot in self.peers.slots() {
                self.peers.with_link(slot, |link| link.nudge());
            }
        }
        if empty_polls >= YIELD_FROM {
            rustix::thread::sched_yield();
        }
    }

    /// The application is about to wait for an event, so peers must wake us from now on.
    pub fn expect_no_polls(&self) {
        self.activity.armed.store(true, Relaxed);
        self.endpoint.bell().ask_for_wake_up(false);
        self.drain_unattended(Budget::BACKLOG);
        self.hand_wire_over();
    }

    /// Handles and acknowledges all that peers have sent so far.
    pub fn catch_up(&self) {
        self.drain_peers();
        self.drain_wire(SOCKET_BACKLOG, Acks::Now);
    }

    /// Returns whether there was anything to do.
    pub(super) fn drain_peers(&self) -> bool {
        let mut worked = false;
        for slot in self.endpoint.bell().active(self.peers.highest()) {
            if let Some(inlet) = self.peers.inlet(slot).lock().as_deref_mut() {
                worked |= self.drain(inlet, Budget::BACKLOG);
            }
        }
        worked
    }
}
