//! What a process shows all its peers, and how links are made from that.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicUsize, fence};

use memory::{PeerRegions, SPARE_WORDS};
use os::mapping::{Mapping, Sharing, View};
use os::thread::{Tid, pid_namespace};
use wire::Slot;

use crate::descriptor::{self, CopyDescriptor};
use crate::doorbell::Doorbell;
use crate::link::Role;
use crate::{Grants, Link, Revoked};

const DOORBELL_LEN: usize = 8 * descriptor::WORDS;

pub struct Endpoint {
    /// With the copy descriptors.
    doorbell: View<{ descriptor::WORDS }>,
    /// No slot above this has had a link.
    highest_peer: AtomicUsize,
    pub grants: Grants,
    pid_namespace: Option<u64>,
    /// valgrind would not see a peer's copy, and would take the bytes for uninitialised.
    is_under_valgrind: bool,
}

/// What is known of a peer when a link to it is made.
pub struct Introduction<'a> {
    pub own_slot: Slot,
    pub peer_slot: Slot,
    /// True on exactly one side.
    pub first: bool,
    /// The peer's [`Endpoint::peer_info`], and the files of its doorbell and its regions.
    pub peer_info: &'a [u8],
    pub files: &'a [OwnedFd],
    /// A byte sent here wakes the peer.
    pub socket: OwnedFd,
    /// [`Link::SHARED_LEN`] zeroed bytes.
    pub shared: OwnedFd,
}

impl Endpoint {
    /// `spare` is in the file of the table of regions. Also returns the file of the doorbell.
    pub fn new(spare: View<SPARE_WORDS>) -> io::Result<(Self, OwnedFd)> {
        let (doorbell, doorbell_file) =
            Mapping::create("softverbs-doorbell", DOORBELL_LEN, Sharing::Writable)?;
        Ok((
            Self {
                doorbell: View::new(doorbell, 0),
                highest_peer: 0.into(),
                grants: Grants(spare),
                pid_namespace: pid_namespace(),
                is_under_valgrind: os::sanitizer::is_under_valgrind(),
            },
            doorbell_file,
        ))
    }

    /// Tells peers how to copy directly, through the thread that holds the grants' liveness.
    pub fn peer_info(&self, thread: Tid) -> Vec<u8> {
        let describe = |id: u64| [&id.to_ne_bytes()[..], &thread.0.to_ne_bytes()].concat();
        self.pid_namespace
            .filter(|_| self.grants.liveness().is_alive() && !self.is_under_valgrind)
            .map(describe)
            .unwrap_or_default()
    }

    /// The peer's thread, if its number means the same here.
    fn thread_on(&self, peer_info: &[u8]) -> Option<Tid> {
        let (namespace, thread) = peer_info.split_first_chunk()?;
        let thread = Tid(u32::from_ne_bytes(thread.try_into().ok()?));
        (self.pid_namespace? == u64::from_ne_bytes(*namespace)).then_some(thread)
    }

    #[inline]
    pub fn doorbell(&self) -> Doorbell<'_> {
        Doorbell::new(self.doorbell.words())
    }

    pub fn link(&self, peer: Introduction) -> io::Result<Arc<Link>> {
        let [doorbell, regions, ..] = peer.files else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        self.highest_peer.fetch_max(peer.peer_slot.index(), Relaxed);
        let role = match peer.first {
            _ if peer.peer_slot == peer.own_slot => Role::Both,
            true => Role::First,
            false => Role::Second,
        };
        let shared = Mapping::open(peer.shared, Link::SHARED_LEN, Sharing::Writable)?;
        let doorbell = Mapping::open(doorbell, DOORBELL_LEN, Sharing::Writable)?;
        let (regions, spare) = PeerRegions::open(regions)?;
        let (slots, thread) = ([peer.own_slot, peer.peer_slot], self.thread_on(peer.peer_info));
        Ok(Arc::new(Link::new(
            slots,
            role,
            shared,
            (doorbell, regions, Grants(spare)),
            peer.socket,
            thread,
        )))
    }

    /// Returns once no thread of any process is copying through what has been revoked in the
    /// grants. It takes no lock and does not allocate.
    pub fn quiesce(&self, revoked: Revoked) {
        match revoked {
            // Our own threads use a QP only under its lock, which the caller holds.
            Revoked::Qp(_) => fence(SeqCst),
            Revoked::Region(_) | Revoked::Pages => os::memory::wait_for_accesses(),
        }
        for slot in (1..=self.highest_peer.load(Relaxed)).filter_map(Slot::new) {
            for index in 0..descriptor::PER_PEER {
                CopyDescriptor::new(self.doorbell.words(), slot, index).quiesce(revoked);
            }
        }
    }
}
