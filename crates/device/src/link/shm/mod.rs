//! The link to processes on this host. The `shm` crate has its rings and direct copies.

mod connection;
mod peers;
mod receive;

use std::collections::HashMap;
use std::ops::Add;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub(crate) use connection::Connection;
use os::clock;
use progress::tuning::{LEASE, REQUESTS_PER_POLL};
use progress::{Budget, Work};
use queue::{Path, QueuePair};
use shm::{Endpoint, Epoch, Link, Urgency};
use transport::{Datagram, Outbound, Unsent};
use wire::{Qpn, Slot};

use self::peers::{Peers, RxRing};
use self::receive::{Turn, TurnKind};
use super::groups::Groups;
use super::interface::{LockedQp, Qps, Then};
use crate::services::Services;
use crate::{Error, Result, lock};

/// How long datagrams for a QP whose process has gone are dropped without asking the broker again.
const ABSENCE_LASTS: Duration = Duration::from_millis(50);
const MOST_ABSENT: usize = 1 << 14;

/// `None` if no process has the peer's QPN.
pub(crate) type Way = Option<Arc<Link>>;

pub(crate) struct ShmLink {
    services: Arc<Services>,
    groups: Arc<Groups>,
    pub endpoint: Arc<Endpoint>,
    peers: Peers,
    epochs: AtomicU32,
    /// Odd while the doorbell may not show a peer that has work.
    dismissals: AtomicU32,
    absent: Mutex<HashMap<Qpn, Instant>>,
}

impl ShmLink {
    pub fn new(
        services: Arc<Services>,
        groups: Arc<Groups>,
        endpoint: Arc<Endpoint>,
        first_epoch: u32,
    ) -> Self {
        let (peers, dismissals, absent) = Default::default();
        Self { services, groups, endpoint, peers, epochs: first_epoch.into(), dismissals, absent }
    }

    /// May wait for the broker.
    pub fn reach(&self, slot: Slot) -> Result<Way> {
        let known = || self.peers.with_link(slot, Arc::clone);
        if let Some(link) = known().filter(|link| !link.peer_has_ended()) {
            return Ok(Some(link));
        }
        if !self.services.client.introduce(slot, Link::SHARED_LEN)? {
            return Ok(None);
        }
        match known() {
            None if self.peers.take_missed(slot) => Err(Error::PeerNotLinked),
            link => Ok(link),
        }
    }

    pub fn connect(&self, qp: &QueuePair, path: &Path, link: Way) -> Connection {
        // The peer may have been introduced again since `reach`.
        let current = |old: Arc<Link>| match old.peer_has_ended() && old.peer_is_alive() {
            true => self.peers.with_link(old.peer_slot(), Arc::clone).unwrap_or(old),
            false => old,
        };
        let link = link.map(current);
        let epoch = Epoch::new(self.epochs.fetch_add(1, Relaxed));
        Connection::new(self.endpoint.clone(), qp, path, link, epoch)
    }

    /// While the port is down, the peer is as good as gone.
    pub fn follow_port(&self, connection: &mut Connection, qp: &QueuePair, is_up: bool) {
        let link = self.peers.with_link(qp.attributes().destination.slot(), Arc::clone);
        connection.relink(qp, link.filter(|_| is_up));
    }

    /// Says whether the process in `slot`, if we have no link to it, is one that only packets reach.
    pub fn set_other_user(&self, slot: Slot, is_other_user: bool) {
        if self.peers.with_link(slot, |_| ()).is_none() {
            self.peers.set(slot, None, is_other_user);
        }
    }

    /// Whether the process that we have met in `slot` runs with `--link udp`, or as another user.
    #[inline]
    pub fn peer_wants_packets(&self, slot: Slot) -> bool {
        self.peers.wants_packets(slot)
    }

    #[inline]
    pub fn is_prepared(&self, qpn: Qpn) -> bool {
        self.peers.with_link(qpn.slot(), |link| !link.peer_has_ended()) == Some(true)
            || lock(&self.absent)
                .get(&qpn)
                .is_some_and(|since| clock::now() - *since < ABSENCE_LASTS)
    }

    /// It is noted by QPN, because a new process may take the slot at any time.
    pub fn note_absent(&self, qpn: Qpn) {
        let mut absent = lock(&self.absent);
        if absent.len() == MOST_ABSENT {
            absent.clear();
        }
        absent.insert(qpn, clock::now());
    }

    /// After `Full`, the QP gets a turn when there is room, or must try again at `resumption`.
    #[inline]
    pub fn send_datagram(
        &self,
        slot: Slot,
        datagram: &Datagram,
        payload: &impl Outbound,
        resumption: &mut Option<Instant>,
    ) -> Result<(), Unsent> {
        let sent = self.peers.with_link(slot, |link| link.send_datagram(datagram, payload));
        if sent == Some(Err(Unsent::Full)) {
            *resumption = Some(clock::now() + Link::DATAGRAM_TIMEOUT);
        }
        sent.unwrap_or(Err(Unsent::Unreachable))
    }

    #[inline(always)]
    fn take_turn(&self, qps: &impl Qps<Connection>, ring: &mut RxRing, kind: TurnKind) -> Work {
        Turn::run(&self.services, &self.groups, qps, ring, kind)
    }

    #[inline(always)]
    fn active_peers(&self) -> impl Iterator<Item = Slot> {
        self.endpoint.doorbell().active(self.peers.highest())
    }

    pub fn has_active_peers(&self) -> bool {
        self.active_peers().next().is_some()
    }

    /// Gives a turn to each peer that no other thread is serving.
    #[inline(always)]
    fn serve_unattended(&self, qps: &impl Qps<Connection>, kind: TurnKind) -> Work {
        let mut work = Work::NONE;
        for slot in self.active_peers() {
            if let Some(Some(ring)) = self.peers.ring(slot).try_lock().as_deref_mut() {
                work += self.take_turn(qps, ring, kind);
            }
        }
        work
    }

    fn serve(
        &self,
        qps: &impl Qps<Connection>,
        slots: impl Iterator<Item = Slot>,
        kind: TurnKind,
    ) -> Work {
        let serve_one =
            |slot| Some(self.take_turn(qps, self.peers.ring(slot).lock().as_deref_mut()?, kind));
        slots.filter_map(serve_one).fold(Work::NONE, Work::add)
    }

    #[inline(always)]
    pub fn poll(&self, qps: &impl Qps<Connection>, receives: usize) -> Work {
        let budget = Budget { requests: REQUESTS_PER_POLL, receives };
        self.serve_unattended(
            qps,
            TurnKind { budget, urgency: Urgency::Soon, ..TurnKind::WHOLE_RING },
        )
    }

    /// One turn for each peer, on the background thread.
    pub fn drain(&self, qps: &impl Qps<Connection>, urgency: Urgency) -> Work {
        self.serve(
            qps,
            self.active_peers(),
            TurnKind { awaits_offers: true, urgency, ..TurnKind::WHOLE_RING },
        )
    }

    pub fn catch_up(&self, qps: &impl Qps<Connection>) {
        let (kind, before) = (TurnKind::WITHOUT_WAITING, self.dismissals.load(SeqCst));
        self.serve(qps, self.active_peers(), kind);
        std::sync::atomic::fence(SeqCst);
        if before % 2 == 1 || self.dismissals.load(SeqCst) != before {
            self.serve(qps, self.peers.slots(), kind);
        }
    }

    pub fn expect_no_polls(&self, qps: &impl Qps<Connection>) {
        self.endpoint.doorbell().ask_for_wake_up(false);
        self.serve_unattended(qps, TurnKind::WHOLE_RING);
    }

    /// Wakes the peers that have left our requests unread. Their polls may have stopped.
    pub fn nudge(&self) {
        for slot in self.peers.slots() {
            self.peers.with_link(slot, |link| link.nudge());
        }
    }

    /// Stops looking at the peers that have sent nothing since the last call. Only the background
    /// thread may do this.
    pub fn dismiss_quiet_peers(&self, peers_skip_fences: bool) {
        // Waiting for a poller that we have just taken the core from would cost it dearly.
        let inspect = |slot, test: fn(&mut RxRing) -> bool| {
            self.peers
                .ring(slot)
                .try_lock()
                .is_none_or(|mut ring| ring.as_deref_mut().is_some_and(test))
        };
        let quiet: Vec<_> =
            self.active_peers().filter(|slot| !inspect(*slot, RxRing::take_was_used)).collect();
        if !quiet.is_empty() {
            self.dismissals.fetch_add(1, SeqCst);
            self.endpoint
                .doorbell()
                .dismiss(&quiet, peers_skip_fences, |slot| inspect(slot, RxRing::has_work));
            self.dismissals.fetch_add(1, SeqCst);
        }
    }

    /// For after asking to be woken: how soon a peer needs another look, if any has work.
    pub fn next_look(&self) -> Option<Duration> {
        let pause = |slot| {
            let mut ring = self.peers.ring(slot).lock();
            let ring = ring.as_deref_mut()?;
            ring.has_work().then_some(if ring.is_stopped { LEASE } else { Duration::ZERO })
        };
        self.active_peers().filter_map(pause).min()
    }

    pub fn add_peer(&self, link: Arc<Link>, wants_packets: bool) {
        let slot = link.peer_slot();
        self.peers.set(slot, Some(link), wants_packets);
        self.share_memory();
        // The peer may have sent, and been dismissed as unknown, before this.
        self.endpoint.doorbell().ring(slot, || {});
    }

    /// For a peer that has been introduced again. The QPs to it have lost their earlier link.
    pub fn relink_all(&self, qps: &impl Qps<Connection>, link: &Arc<Link>) {
        qps.for_each(|LockedQp { qp, connection, port, .. }| match connection {
            Some(connection)
                if qp.attributes().destination.slot() == link.peer_slot()
                    && !connection.uses(link) =>
            {
                connection.on_peer_returned(qp, port.is_up().then(|| link.clone()));
                Then::Transmit
            }
            _ => Then::Nothing,
        });
    }

    fn share_memory(&self) {
        let links: Vec<_> =
            self.peers.slots().filter_map(|it| self.peers.with_link(it, Arc::clone)).collect();
        links.iter().for_each(|link| link.share_memory_with(links.len()));
    }

    /// An introduction to the process in `slot` has failed on our side.
    pub fn note_missed(&self, slot: Slot) {
        self.peers.note_missed(slot);
    }

    /// Handles what the peer has sent, and then lets the timeouts of its QPs run.
    pub fn remove_peer(&self, qps: &impl Qps<Connection>, link: &Link) {
        link.close();
        self.serve(qps, [link.peer_slot()].into_iter(), TurnKind::WITHOUT_WAITING);
        self.peers.set(link.peer_slot(), None, false);
        self.share_memory();
        qps.for_each(|locked| match locked.connection.filter(|it| it.uses(link)) {
            Some(connection) => {
                connection.on_peer_ended(locked.qp);
                Then::Transmit
            }
            None => Then::Nothing,
        });
        while let Some(qpn) = link.next_waiting() {
            qps.with(qpn, |_| Then::Transmit);
        }
    }
}
