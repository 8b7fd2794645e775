//! What two processes share, as one of them sees it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use memory::PeerRegions;
use os::fork::Private;
use os::lock::Lock;
use os::mapping::{Mapping, View};
use os::thread::Tid;
use progress::tuning::{FRAGMENT, RING_BYTES_PER_PROCESS};
use progress::{LongSends, RunQueue};
use rustix::net::{self, SendFlags};
use wire::{Qpn, Slot};

use crate::Grants;
use crate::descriptor;
use crate::direct::Copier;
use crate::doorbell::Doorbell;
use crate::offer::OfferWords;
use crate::ring::{Count, Producer};
use crate::sharing::Offers;

/// How many records a ring holds.
pub const RING_SLOTS: u32 = 512;

pub(crate) type Ring<'a> = crate::ring::Ring<'a, RING_SLOTS, BULK>;
const BULK: u32 = 512 << 10;

/// All that one side writes. Requests and responses have a ring each, so that neither side can be
/// kept from answering by requests of its own.
#[derive(Clone, Copy)]
pub(crate) struct Half<'a>(&'a [AtomicU64]);

impl<'a> Half<'a> {
    const WORDS: usize = OfferWords::WORDS + 2 * Ring::WORDS;

    #[inline]
    pub fn offer(self) -> OfferWords<'a> {
        OfferWords(&self.0.as_chunks().0[0])
    }

    #[inline]
    pub fn requests(self) -> Ring<'a> {
        Ring::new(&self.0[OfferWords::WORDS..])
    }

    #[inline]
    pub fn responses(self) -> Ring<'a> {
        Ring::new(&self.0[OfferWords::WORDS + Ring::WORDS..])
    }
}

/// Which half a process writes. On its link to itself it reads the same one.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    First,
    Second,
    Both,
}

/// The sending end of the request ring.
#[derive(Default)]
pub(crate) struct TxRing {
    pub producer: Producer,
    /// The QPs that found no room, in turn.
    pub waiting: RunQueue<Qpn>,
    /// The only QP that may send while others wait, and whether it has begun to.
    pub turn: Option<(Qpn, bool)>,
    /// The QP that the latest record was for.
    pub last_destination: Qpn,
    /// Where the peer was seen to have stopped, and how often.
    stalled_at: (Option<Count>, u32),
    /// Where the peer was when a datagram first found no room, and when.
    full_since: Option<(Count, Instant)>,
}

pub struct Link {
    own_slot: Slot,
    peer_slot: Slot,
    ours: View<{ Half::WORDS }>,
    theirs: View<{ Half::WORDS }>,
    /// With the copy descriptors.
    peer_doorbell: View<{ descriptor::WORDS }>,
    peer_grants: Grants,
    socket: Private<OwnedFd>,
    pub(crate) copier: Option<Copier>,
    pub(crate) offers: Lock<Offers>,
    pub(crate) long_sends: Lock<LongSends>,
    pub(crate) tx: Lock<TxRing>,
    bulk_limit: AtomicU32,
    closed: AtomicBool,
    corrupt: AtomicBool,
}

impl Link {
    pub const SHARED_LEN: usize = 8 * 2 * Half::WORDS;
    pub const DATAGRAM_TIMEOUT: Duration = Duration::from_millis(200);

    pub(crate) fn new(
        [own_slot, peer_slot]: [Slot; 2],
        role: Role,
        shared: Mapping,
        (peer_doorbell, peer_regions, peer_grants): (Mapping, PeerRegions, Grants),
        socket: OwnedFd,
        peer_thread: Option<Tid>,
    ) -> Self {
        let (ours, theirs) = match role {
            Role::First => (0, Half::WORDS),
            Role::Second => (Half::WORDS, 0),
            Role::Both => (0, 0),
        };
        let shared = Arc::new(shared);
        let (ours, theirs) = (View::new(shared.clone(), ours), View::new(shared, theirs));
        let (socket, tx, closed) = (Private::new(socket), Lock::default(), false.into());
        let (peer_doorbell, tables) =
            (View::new(peer_doorbell, 0), (peer_regions, peer_grants.clone()));
        let copier = peer_thread.map(|it| Copier::new(it, tables, peer_doorbell.clone(), own_slot));
        Self {
            own_slot,
            peer_slot,
            ours,
            theirs,
            peer_doorbell,
            socket,
            copier,
            offers: Lock::default(),
            long_sends: Lock::default(),
            peer_grants,
            tx,
            bulk_limit: BULK.into(),
            closed,
            corrupt: false.into(),
        }
    }

    #[inline]
    pub fn peer_slot(&self) -> Slot {
        self.peer_slot
    }

    #[inline]
    pub(crate) fn ours(&self) -> Half<'_> {
        Half(self.ours.words())
    }

    #[inline]
    pub(crate) fn theirs(&self) -> Half<'_> {
        Half(self.theirs.words())
    }

    /// Keeps the memory that a process fills with payloads from growing with its peers.
    pub fn share_memory_with(&self, links: usize) {
        let limit = (RING_BYTES_PER_PROCESS / links.next_power_of_two())
            .clamp(FRAGMENT as usize, BULK as usize);
        if self.bulk_limit.swap(limit as u32, Relaxed) != limit as u32 {
            self.tx.lock().producer.bulk_limit = self.bulk_limit();
        }
    }

    #[inline]
    pub(crate) fn bulk_limit(&self) -> Option<u32> {
        Some(self.bulk_limit.load(Relaxed)).filter(|limit| *limit < BULK)
    }

    /// The kernel may know this before our background thread has closed the link.
    #[inline]
    pub fn peer_has_ended(&self) -> bool {
        self.is_closed() || self.peer_grants.liveness().has_ended()
    }

    pub fn peer_is_alive(&self) -> bool {
        self.peer_grants.liveness().is_alive()
    }

    /// The number that the peer's next request will have, or an earlier one.
    pub fn next_request(&self) -> Count {
        self.theirs().requests().written_count()
    }

    /// Tells the peer that there is work for it.
    #[inline(always)]
    pub(crate) fn ring_doorbell(&self) {
        Doorbell::new(self.peer_doorbell.words()).ring(self.own_slot, || self.wake_peer());
    }

    #[cold]
    fn wake_peer(&self) {
        // A full socket is a wake-up already, and our background thread finds a closed one.
        let _ = net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Wakes a peer that has taken none of our requests since the last call. Its application may
    /// have stopped polling, which its own thread notices only much later.
    pub fn nudge(&self) {
        let Some(mut tx) = self.tx.try_lock() else { return };
        let at = self.ours().requests().backlog_at(&tx.producer);
        let (before, sightings) = tx.stalled_at;
        let sightings = if at == before { sightings.saturating_add(1) } else { 1 };
        tx.stalled_at = (at, sightings);
        drop(tx);
        if at.is_some() && sightings == 2 {
            self.wake_peer();
        }
    }

    /// Whether it is time for [`Self::next_waiting`]. Say so if you have just freed slots.
    #[inline]
    pub fn has_new_room(&self, has_freed_slots: bool) -> bool {
        // Either a sender that finds no room sees the freed slots, or we see that it waits.
        let _tx = has_freed_slots.then(|| self.tx.lock());
        self.ours().requests().has_new_room()
    }

    /// For a sender that has found no room.
    pub(crate) fn is_stuck(&self) -> bool {
        let (read, mut tx) = (self.ours().requests().read_count(), self.tx.lock());
        tx.full_since.take_if(|(then, _)| *then != read);
        let now = os::clock::now();
        now - tx.full_since.get_or_insert((read, now)).1 >= Self::DATAGRAM_TIMEOUT
    }

    /// Whether some QP has found no room since [`Self::next_waiting`].
    pub fn is_full_again(&self) -> bool {
        self.ours().requests().producer_waits()
    }

    /// The next QP that may try to send again.
    pub fn next_waiting(&self) -> Option<Qpn> {
        let mut tx = self.tx.lock();
        self.ours().requests().stop_waiting();
        let next = tx.waiting.pop();
        tx.turn = next.map(|qpn| (qpn, false));
        next
    }

    /// From now on nothing is sent, and a peer that still lives sees the link end.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
        drop(self.tx.lock());
        self.copier.iter().for_each(Copier::finish_chunks);
    }

    /// Closes a link whose memory makes no sense, and believes nothing more of it.
    #[cold]
    pub(crate) fn mark_corrupt(&self) {
        self.corrupt.store(true, Relaxed);
        self.close();
    }

    #[inline]
    pub(crate) fn is_corrupt(&self) -> bool {
        self.corrupt.load(Relaxed)
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }
}

/// The socket on which the peer wakes us, and which ends when the peer does.
impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
