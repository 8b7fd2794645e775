//! Progress that the application's own calls make.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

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
/// What a poll counts as if it asks the kernel.
const SOCKET_WEIGHT: u32 = 16;

thread_local! {
    /// How many of this thread's latest polls were empty.
    static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) };
}

/// What the application has done since the background thread last looked.
#[derive(Default)]
pub(super) struct Activity {
    pub polled: AtomicBool,
    pub armed: AtomicBool,
}

impl Activity {
    #[inline(always)]
    fn note_poll(&self) {
        if !self.polled.load(Relaxed) {
            self.polled.store(true, Relaxed);
        }
    }
}

impl Engine {
    /// Advances every QP for a poll that has room for `wanted` more completions, of a CQ whose
    /// length is `waiting`.
    #[inline(always)]
    pub fn poll(&self, wanted: usize, waiting: &AtomicUsize) {
        self.activity.note_poll();
        let budget = Budget { records: RECORDS_PER_POLL, receives: wanted, urgency: Urgency::Soon };
        let worked = self.drain_unattended(budget) | self.poll_wire();
        let is_empty = !worked && waiting.load(Relaxed) == 0;
        let weight = if self.network.is_active() { SOCKET_WEIGHT } else { 1 };
        let empty = EMPTY_POLLS.with(|count| {
            count.set(if is_empty { (count.get() | (weight - 1)).wrapping_add(1) } else { 0 });
            count.get()
        });
        if is_empty && empty.is_multiple_of(YIELD_EVERY) {
            self.idle(empty);
        }
    }

    /// For a poll whose CQ holds all that it wants. Threads may lose each other's `count`.
    #[inline(always)]
    pub fn poll_rarely(&self, count: &AtomicU32) {
        self.activity.note_poll();
        let polls = count.load(Relaxed).wrapping_add(1);
        count.store(polls, Relaxed);
        if polls.is_multiple_of(POLLS_PER_REQUEST) {
            self.take_one_request();
        }
    }

    #[cold]
    fn take_one_request(&self) {
        self.poll(1, &AtomicUsize::new(1));
    }

    /// Drains the peers that no other thread is draining.
    #[inline(always)]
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
        self.release_own_late();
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
        self.release_own_late();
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
