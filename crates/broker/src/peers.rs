//! Introducing two processes to each other.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use control::connection::Delivery;
use control::protocol::FromBroker;
use rustix::fs::{MemfdFlags, SealFlags};
use wire::Slot;

use crate::clients::Clients;

impl Clients {
    /// Gives two processes a socket, memory and each other's peer info, unless they have them.
    /// Returns whether there is another process in `other`.
    pub fn introduce(&mut self, asker: Slot, other: Slot, shared_len: u64) -> io::Result<bool> {
        if asker == other {
            return Ok(false);
        }
        let is_of_other_user =
            |slot| self.processes.get(&slot).and_then(|it| self.other_user(it.client)).is_some();
        // Whoever maps a process's doorbell can misdirect the direct copies that others make to it.
        let may_share_memory = !is_of_other_user(asker) && !is_of_other_user(other);
        let [Some(first), Some(second)] = self.processes.get_disjoint_mut([&asker, &other]) else {
            return Ok(false);
        };
        if first.peers.contains(&other) {
            return Ok(true);
        }
        if !may_share_memory {
            first.peers.insert(other);
            second.peers.insert(asker);
            for (client, slot) in [(second.client, asker), (first.client, other)] {
                self.send(client, &FromBroker::PeerOfOtherUser(slot), &[], Delivery::Reliable);
            }
            return Ok(true);
        }
        let shared = sealed_memory(shared_len)?;
        let sockets = os::unix::pair()?;
        first.peers.insert(other);
        second.peers.insert(asker);

        // The other side first, so that it has heard of the asker before the asker can act.
        let sides = [
            (second.client, asker, first.peer_info.clone(), sockets.0),
            (first.client, other, second.peer_info.clone(), sockets.1),
        ];
        for (client, slot, peer_info, socket) in sides {
            let fds: Vec<_> =
                [&socket, &shared].into_iter().chain(&peer_info.fds).map(AsFd::as_fd).collect();
            let notice =
                FromBroker::Peer { slot, first: slot == other, peer_info: peer_info.bytes.clone() };
            self.send(client, &notice, &fds, Delivery::Reliable);
        }
        Ok(true)
    }

    /// Lets two processes be introduced again.
    pub fn forget_introduction(&mut self, one: Slot, other: Slot) {
        for (slot, peer) in [(one, other), (other, one)] {
            self.processes.get_mut(&slot).map(|process| process.peers.remove(&peer));
        }
    }
}

/// Memory that neither side can shrink under the other, which would fault on its next access.
fn sealed_memory(len: u64) -> io::Result<OwnedFd> {
    os::file_size::check(len)?;
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let memory = rustix::fs::memfd_create(c"softverbs-link", flags)?;
    rustix::fs::ftruncate(&memory, len)?;
    rustix::fs::fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(memory)
}
