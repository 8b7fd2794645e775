//! The links to other processes, by slot.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use os::lock::Lock;
use shm::{Link, Receiver, Urgency};
use wire::Slot;

/// The receiving end of a link.
pub(super) struct Inlet {
    pub link: Arc<Link>,
    pub receiver: Receiver,
    /// Whether anything has come since the background thread last looked.
    pub stirred: bool,
    /// Whether the next request waits for the application to catch up.
    pub held_back: bool,
    /// Under a delay: when the peer's requests are due, up to each count of them.
    pub due: VecDeque<(Instant, u32)>,
}

impl Inlet {
    pub fn has_work(&mut self) -> bool {
        self.receiver.has_work(&self.link, Urgency::Now)
    }
}

#[derive(Default)]
struct Peer {
    inlet: Lock<Option<Box<Inlet>>>,
    /// Apart from the inlet, because a QP's lock may be held when this one is taken.
    link: Lock<Option<Arc<Link>>>,
    /// An introduction failed on our side.
    missed: AtomicBool,
    wants_packets: AtomicBool,
}

/// Only the background thread adds and removes links.
pub(crate) struct Peers {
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
    pub(super) fn highest(&self) -> usize {
        self.highest.load(Acquire)
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> {
        (1..=self.highest()).filter_map(Slot::new)
    }

    #[inline]
    pub(super) fn inlet(&self, slot: Slot) -> &Lock<Option<Box<Inlet>>> {
        &self.by_slot[slot.index()].inlet
    }

    #[inline]
    pub fn with_link<T>(&self, slot: Slot, work: impl FnOnce(&Arc<Link>) -> T) -> Option<T> {
        self.by_slot[slot.index()].link.lock().as_ref().map(work)
    }

    pub(super) fn set(&self, slot: Slot, link: Option<Arc<Link>>) {
        let peer = &self.by_slot[slot.index()];
        self.highest.fetch_max(slot.index(), Release);
        let inlet = |link| {
            Box::new(Inlet {
                link,
                receiver: Receiver::default(),
                stirred: false,
                held_back: false,
                due: VecDeque::new(),
            })
        };
        *peer.inlet.lock() = link.clone().map(inlet);
        *peer.link.lock() = link;
    }

    pub(super) fn set_wants_packets(&self, slot: Slot, wants: bool) {
        self.by_slot[slot.index()].wants_packets.store(wants, Relaxed);
    }

    /// Whether the process that we have a link to in `slot` runs with `--link udp`.
    #[inline]
    pub(super) fn wants_packets(&self, slot: Slot) -> bool {
        self.by_slot[slot.index()].wants_packets.load(Relaxed)
    }

    pub(super) fn note_missed(&self, slot: Slot) {
        self.by_slot[slot.index()].missed.store(true, Relaxed);
    }

    pub(super) fn take_missed(&self, slot: Slot) -> bool {
        self.by_slot[slot.index()].missed.swap(false, Relaxed)
    }
}
