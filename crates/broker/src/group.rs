//! The sockets on the RoCEv2 port: one for each slot, so that the kernel hands each packet straight
//! to the process that has its QP.
//! Where the kernel cannot, the broker reads the first member and relays to the rest.
//!
//! Closing a member would renumber the others. So the group only grows, and all of it is kept in flight
//! with every process that uses the wire, from where the next broker takes it over.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use control::protocol::Refusal;
use os::in_flight::InFlightFds;
use os::udp::{Received, Relay};
use os::unix::MAX_FDS;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::process::Resource;
use wire::packet::{self, PORT};
use wire::{Qpn, Slot};

/// A second group of the same user would bind without an error and receive nothing, so whoever has
/// the port holds this name, whatever its version or instance.
const LOCK: &str = "softverbs/udp-4791";
/// More datagrams than a member's buffer holds, so that only a flood can outlast the clearing.
const MAX_STALE: usize = 1 << 15;

/// The fields close in this order, so the lock is free only once the port is.
pub struct Group {
    in_flight: InFlightFds,
    members: Vec<OwnedFd>,
    relay: Option<Relay>,
    _lock: OwnedFd,
}

impl Group {
    /// Takes the port.
    pub fn open() -> Result<Self, Refusal> {
        let lock = [lock_port()?];
        let in_flight = InFlightFds::new().map_err(refusal)?;
        in_flight.keep(&lock).map_err(refusal)?;
        let [_lock] = lock;
        let mut group = Self { in_flight, members: Vec::new(), relay: None, _lock };
        group.grow(!os::udp::can_steer())?;
        group.relay = Relay::if_needed(&group.members[0], &group.members[1]).map_err(refusal)?;
        Ok(group)
    }

    /// Whether the port could be taken now.
    pub fn probe() -> Result<(), Refusal> {
        lock_port().map(drop)
    }

    /// Takes over an earlier broker's group.
    pub fn adopt(in_flight: InFlightFds) -> io::Result<Self> {
        let mut kept = in_flight.copies()?.into_iter();
        let (lock, members) = (kept.next(), Vec::from_iter(kept));
        let _lock = lock.filter(|_| members.len() > 1).ok_or(io::ErrorKind::InvalidData)?;
        let relay = Relay::if_needed(&members[0], &members[1])?;
        Ok(Self { in_flight, members, relay, _lock })
    }

    /// The member of slot 0, which no process has and QP 1 is in.
    pub fn first(&self) -> BorrowedFd<'_> {
        self.members[0].as_fd()
    }

    /// Passes on a datagram of the first member that is for others. Returns whether it was.
    pub fn relay(&mut self, received: &Received, packet: &[u8]) -> bool {
        let Some(relay) = &mut self.relay else { return false };
        let slot =
            packet::decode(packet).map_or(0, |(header, _)| header.destination.slot().index());
        let takers = match slot {
            _ if received.way.destination.is_multicast() => &self.members[1..],
            1.. if slot < self.members.len() => &self.members[slot..=slot],
            _ => return false,
        };
        relay.pass_on(self.members[0].as_fd(), received, packet, takers);
        true
    }

    /// What the process in `slot` needs: its member, then the in-flight descriptors.
    pub fn share(&mut self, slot: Slot) -> Result<[BorrowedFd<'_>; 3], Refusal> {
        while self.members.len() <= slot.index() {
            self.grow(self.relay.is_some())?;
        }
        let [entrance, queue] = self.in_flight.fds();
        Ok([self.members[slot.index()].as_fd(), entrance, queue])
    }

    /// Keeps other processes' multicast from filling the member of a process that has gone.
    pub fn end_multicast(&self, slot: Slot) {
        if let Some(member) = self.members.get(slot.index()) {
            // It was set once before, when the member was made.
            let _ = os::multicast::overhear(member, false);
        }
    }

    /// Throws away what came for a slot's earlier holders.
    pub fn clear(&self, slot: Slot) {
        self.end_multicast(slot);
        let Some(member) = self.members.get(slot.index()) else { return };
        for _ in 0..MAX_STALE {
            if rustix::net::recv(member, &mut [0], RecvFlags::DONTWAIT).is_err() {
                break;
            }
        }
    }

    /// Adds as many members as one message can keep in flight. After a failure they close again, which
    /// renumbers nobody else because they are the last.
    fn grow(&mut self, relayed: bool) -> Result<(), Refusal> {
        // Once a user has more descriptors in flight than the limit, no more can be passed at all.
        if 2 * (self.members.len() + MAX_FDS) as u64 > descriptor_limit() {
            return Err(Refusal::Descriptors { limit: descriptor_limit() });
        }
        let join = |offset| match (relayed, self.members.len() + offset) {
            (true, 0) => os::udp::join_group(PORT),
            (true, _) => os::udp::open_relayed_member(),
            (false, _) => {
                let member = os::udp::join_group(PORT)?;
                os::udp::steer_by_qpn(&member, Qpn::PER_SLOT.ilog2()).map(|()| member)
            }
        };
        let batch: Vec<_> = (0..MAX_FDS).map(join).collect::<io::Result<_>>().map_err(refusal)?;
        self.in_flight.keep(&batch).map_err(refusal)?;
        self.members.extend(batch);
        Ok(())
    }
}

fn lock_port() -> Result<OwnedFd, Refusal> {
    let lock = os::unix::claim(LOCK).map_err(refusal)?.ok_or(Refusal::PortLocked)?;
    // A member would quietly join any other socket of this user that shares the port.
    os::udp::check_unused(PORT).map_err(refusal)?;
    Ok(lock)
}

fn descriptor_limit() -> u64 {
    rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

pub fn refusal(error: io::Error) -> Refusal {
    match Errno::from_io_error(&error) {
        Some(Errno::ADDRINUSE) => Refusal::PortTaken,
        Some(Errno::MFILE | Errno::TOOMANYREFS) => {
            Refusal::Descriptors { limit: descriptor_limit() }
        }
        _ => error.into(),
    }
}
