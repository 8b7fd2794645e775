//! Attaching a UD QP to multicast groups.

use std::sync::Mutex;

use control::MulticastGroup;
use queue::QpType;
use wire::Gid;

use super::Qp;
use crate::engine::multicast::{MulticastError, Seat};
use crate::{Result, lock};

/// Only the application's calls on the QP take this lock, so it may be held while they wait.
pub(super) type Seats = Mutex<Vec<Seat>>;

impl Qp {
    /// Attaching it again changes nothing.
    pub fn attach(&self, gid: Gid) -> Result<()> {
        if !gid.is_multicast() {
            return Err(MulticastError::NotAGroup(gid).into());
        }
        if self.config.qp_type != QpType::Ud {
            return Err(MulticastError::NotUd(gid).into());
        }
        let group = MulticastGroup { interface: self.context.device().interface(), gid };
        let mut seats = lock(&self.seats);
        if seats.iter().all(|seat| seat.group != group) {
            seats.push(Seat::take(&self.number.engine, group, self.qpn)?);
        }
        Ok(())
    }

    pub fn detach(&self, gid: Gid) -> Result<()> {
        let mut seats = lock(&self.seats);
        let position = seats.iter().position(|seat| seat.group.gid == gid);
        seats.swap_remove(position.ok_or(MulticastError::NotAttached(gid))?);
        Ok(())
    }

    /// Refuses to let the QP go while it is in a group, unless its device has failed: an id
    /// whose device is gone can no longer leave.
    pub fn check_detached(&self) -> Result<()> {
        match lock(&self.seats).first().filter(|_| self.context.check_working().is_ok()) {
            Some(seat) => Err(MulticastError::StillAttached(seat.group.gid).into()),
            None => Ok(()),
        }
    }
}
