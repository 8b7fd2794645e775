//! The sockets on the RoCEv2 port: one for each slot, so that the kernel hands each packet straight
//! to the process that has its QP.

use std::io;
use std::os::fd::OwnedFd;

use control::protocol::Refusal;
use wire::packet::PORT;
use wire::{Qpn, Slot};

/// A second group of the same user would bind without an error and receive nothing, so whoever has
/// the port holds this name, whatever its version or instance.
const LOCK: &str = "softverbs/udp-4791";

/// Closing a member would renumber the others, so the group only grows.
#[derive(Default)]
pub struct Group {
    lock: Option<OwnedFd>,
    members: Vec<OwnedFd>,
}

impl Group {
    pub fn member(&mut self, slot: Slot) -> Result<&OwnedFd, Refusal> {
        if self.lock.is_none() {
            self.lock = Some(os::unix::claim(LOCK)?.ok_or(Refusal::PortTaken)?);
        }
        while self.members.len() <= slot.index() {
            let member = os::udp::join_group(PORT).map_err(|error| match error.kind() {
                io::ErrorKind::AddrInUse => Refusal::PortTaken,
                _ => error.into(),
            })?;
            os::udp::steer_by_qpn(&member, Qpn::PER_SLOT.ilog2())?;
            self.members.push(member);
        }
        Ok(&self.members[slot.index()])
    }
}
