//! The sockets on which local peers wake the background thread, and which end when they do.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use control::PeerInfo;
use os::fork::Private;
use os::mapping::{Mapping, Sharing};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use shm::{Introduction, Link};
use wire::Slot;

use super::Engine;
use crate::Result;

struct Watched {
    link: Arc<Link>,
    /// Where our own wake-up calls arrive, on the link to ourselves.
    loop_end: Option<Private<OwnedFd>>,
}

impl Watched {
    fn socket(&self) -> BorrowedFd<'_> {
        self.loop_end.as_ref().map_or(self.link.as_fd(), AsFd::as_fd)
    }
}

/// What the broker passes for a new peer.
pub(super) struct NewPeer {
    pub slot: Slot,
    /// True on exactly one side.
    pub first: bool,
    pub peer_info: PeerInfo,
    pub socket: OwnedFd,
    pub shared: OwnedFd,
}

pub(super) struct PeerWatch {
    /// By their epoll tokens, which are never used twice.
    links: HashMap<u64, Watched>,
    next_token: u64,
    /// The peers that have closed their link and live on, because they had no room for its descriptors.
    unlinked: HashSet<Slot>,
}

impl PeerWatch {
    /// Begins with the process's link to itself.
    pub fn new(engine: &Engine, peer_info: PeerInfo, first_token: u64) -> Result<Self> {
        let mut this =
            Self { links: HashMap::new(), next_token: first_token, unlinked: HashSet::new() };
        let (socket, loop_end) = os::unix::pair()?;
        let (_, shared) = Mapping::create("softverbs-link", Link::SHARED_LEN, Sharing::Writable)?;
        let own = NewPeer { slot: engine.numbers.slot, first: true, peer_info, socket, shared };
        this.add(engine, own, Some(loop_end))?;
        Ok(this)
    }

    pub fn add(&mut self, engine: &Engine, peer: NewPeer, loop_end: Option<OwnedFd>) -> Result<()> {
        let NewPeer { slot: peer_slot, first, mut peer_info, socket, shared } = peer;
        self.remove_if(engine, |link| link.peer_slot() == peer_slot);
        let (own_slot, wants_packets) = (engine.numbers.slot, peer_info.bytes.pop() == Some(1));
        let peer = Introduction {
            own_slot,
            peer_slot,
            first,
            peer_info: &peer_info.bytes,
            files: &peer_info.fds,
            socket,
            shared,
        };
        let watched = Watched {
            link: engine.links.shm.endpoint.link(peer)?,
            loop_end: loop_end.map(Private::new),
        };
        let token = EventData::new_u64(self.next_token);
        epoll::add(&engine.services.epoll, watched.socket(), token, EventFlags::IN)?;
        engine.links.shm.add_peer(watched.link.clone(), wants_packets);
        if self.unlinked.remove(&peer_slot) {
            engine.links.shm.relink_all(&engine.dispatcher(), &watched.link);
        }
        self.links.insert(self.next_token, watched);
        self.next_token += 1;
        Ok(())
    }

    /// Returns whether the peer asks for our attention. If not, it has gone.
    pub fn on_ready(&mut self, engine: &Engine, token: u64) -> bool {
        let Some(watched) = self.links.get(&token) else { return false };
        let taken = rustix::net::recv(watched.socket(), &mut [0], RecvFlags::DONTWAIT);
        let is_open = matches!(taken, Ok((1.., _)) | Err(Errno::AGAIN));
        if !is_open {
            self.remove(engine, token);
        }
        is_open
    }

    pub fn remove_if(&mut self, engine: &Engine, is_meant: impl Fn(&Link) -> bool) {
        if let Some((&token, _)) = self.links.iter().find(|(_, watched)| is_meant(&watched.link)) {
            self.remove(engine, token);
        }
    }

    fn remove(&mut self, engine: &Engine, token: u64) {
        let Some(watched) = self.links.remove(&token) else { return };
        // A child that has yet to call `exec` holds the socket too, so closing would not end the watch.
        let _ = epoll::delete(&engine.services.epoll, watched.socket());
        if watched.link.peer_is_alive() {
            self.unlinked.insert(watched.link.peer_slot());
        }
        engine.links.shm.remove_peer(&engine.dispatcher(), &watched.link);
    }
}
