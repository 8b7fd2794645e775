//! What a process shows all its peers, and how links are made from that.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use os::mapping::{Mapping, Sharing, View};
use os::thread::{Tid, pid_namespace};
use wire::Slot;

use crate::bell::Bell;
use crate::direct::Copier;
use crate::link::Role;
use crate::{Grants, Link};

const BELL_LEN: usize = 8 * Bell::WORDS;

pub struct Endpoint {
    bell: View<{ Bell::WORDS }>,
    pub grants: Grants,
    pid_namespace: Option<u64>,
}

/// What is known of a peer when a link to it is made.
pub struct Introduction<'a> {
    pub own_slot: Slot,
    pub peer_slot: Slot,
    /// True on exactly one side.
    pub first: bool,
    /// The peer's [`Endpoint::card`] and files.
    pub card: &'a [u8],
    pub files: &'a [OwnedFd],
    /// A byte sent here wakes the peer.
    pub socket: OwnedFd,
    /// [`Link::SHARED_LEN`] zeroed bytes.
    pub shared: OwnedFd,
}

impl Endpoint {
    /// Also returns the files for peers.
    pub fn new() -> io::Result<(Self, [OwnedFd; 2])> {
        let (bell, bell_file) = Mapping::create("softverbs-bell", BELL_LEN, Sharing::Writable)?;
        let (grants, grants_file) = Grants::create()?;
        Ok((
            Self { bell: View::new(bell, 0), grants, pid_namespace: pid_namespace() },
            [bell_file, grants_file],
        ))
    }

    /// Tells peers how to copy directly, through a thread that lives as long as the endpoint.
    pub fn card(&self, thread: Tid) -> Vec<u8> {
        let describe = |id: u64| [&id.to_ne_bytes()[..], &thread.0.to_ne_bytes()].concat();
        // valgrind would not see a peer's copy, and would take the bytes for uninitialised.
        self.pid_namespace.filter(|_| !is_under_valgrind()).map(describe).unwrap_or_default()
    }

    /// The peer's thread, if its number means the same here.
    fn thread_on(&self, card: &[u8]) -> Option<Tid> {
        let (namespace, thread) = card.split_first_chunk()?;
        let thread = Tid(u32::from_ne_bytes(thread.try_into().ok()?));
        (self.pid_namespace? == u64::from_ne_bytes(*namespace)).then_some(thread)
    }

    #[inline]
    pub fn bell(&self) -> Bell<'_> {
        Bell::new(self.bell.words())
    }

    pub fn link(&self, peer: Introduction) -> io::Result<Arc<Link>> {
        let [bell, grants, ..] = peer.files else { return Err(io::ErrorKind::InvalidData.into()) };
        let copier = match self.thread_on(peer.card) {
            Some(thread) => Some(Copier::new(thread, Grants::open(grants)?)),
            None => None,
        };
        let role = match peer.first {
            _ if peer.peer_slot == peer.own_slot => Role::Both,
            true => Role::First,
            false => Role::Second,
        };
        let shared = Mapping::open(peer.shared, Link::SHARED_LEN, Sharing::Writable)?;
        let bell = Mapping::open(bell, BELL_LEN, Sharing::Writable)?;
        let slots = [peer.own_slot, peer.peer_slot];
        Ok(Arc::new(Link::new(slots, role, shared, bell, peer.socket, copier)))
    }
}

fn is_under_valgrind() -> bool {
    std::env::var("LD_PRELOAD").is_ok_and(|libraries| libraries.contains("vgpreload_core"))
}
