//! The links to other processes, by slot.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use os::lock::Lock;
use shm::{Link, Receiver, Urgency};
use wire::{Qpn, Slot};

/// The receiving end of a link.
pub(super) struct RxRing {
    pub link: Arc<Link>,
    pub receiver: Receiver,
    pub was_used: bool,
    /// Whether the next request has to wait, for a receive or for an injected delay.
    pub is_stopped: bool,
    /// The QP whose messages have found no receive, and since when.
    pub waits_for_receive: Option<(Qpn, Instant)>,
    /// Under a delay: when the peer's requests are due, up to each count of them.
    pub due: VecDeque<(Instant, u32)>,
}

impl RxRing {
    pub fn has_work(&mut self) -> bool {
        self.receiver.has_work(&self.link, Urgency::Now)
    }

    /// Whether anything has come since the last call.
    pub fn take_was_used(&mut self) -> bool {
        std::mem::take(&mut self.was_used)
    }
}

#[derive(Default)]
struct Peer {
    ring: Lock<Option<Box<RxRing>>>,
    /// Apart from the ring, because a QP's lock may be held when this one is taken.
    link: Lock<Option<Arc<Link>>>,
    /// An introduction failed on our side.
    missed: AtomicBool,
    wants_packets: AtomicBool,
}

/// Only the background thread adds and removes links.
pub(super) struct Peers {
    by_slot: Box<[Peer]>,
    highest: AtomicUsize,
}

impl Default for Peers {
    fn default() -> Self {
        Self { by_slot: (0..Slot::COUNT).map(|_| Peer::default()).collect(), highest: 0.into() }
    }
}

impl Peers {
    /// No slot above this has had a link.
    #[inline]
    pub fn highest(&self) -> usize {
        self.highest.load(Acquire)
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        (1..=self.highest()).filter_map(Slot::new)
    }

    #[inline]
    pub fn ring(&self, slot: Slot) -> &Lock<Option<Box<RxRing>>> {
        &self.by_slot[slot.index()].ring
    }

    #[inline]
    pub fn with_link<T>(&self, slot: Slot, work: impl FnOnce(&Arc<Link>) -> T) -> Option<T> {
        self.by_slot[slot.index()].link.lock().as_ref().map(work)
    }

    pub fn set(&self, slot: Slot, link: Option<Arc<Link>>, wants_packets: bool) {
        let peer = &self.by_slot[slot.index()];
        self.highest.fetch_max(slot.index(), Release);
        peer.wants_packets.store(wants_packets, Relaxed);
        let ring = |link| {
            let (receiver, was_used, is_stopped, waits_for_receive, due) = Default::default();
            Box::new(RxRing { link, receiver, was_used, is_stopped, waits_for_receive, due })
        };
        *peer.ring.lock() = link.clone().map(ring);
        *peer.link.lock() = link;
    }

    #[inline]
    pub fn wants_packets(&self, slot: Slot) -> bool {
        self.by_slot[slot.index()].wants_packets.load(Relaxed)
    }

    pub fn note_missed(&self, slot: Slot) {
        self.by_slot[slot.index()].missed.store(true, Relaxed);
    }

    pub fn take_missed(&self, slot: Slot) -> bool {
        self.by_slot[slot.index()].missed.swap(false, Relaxed)
    }
}
