//! Joining and leaving multicast groups. On RoCE there is nobody to ask, so a join ends at once.

use wire::Gid;

use super::Manager;
use crate::{Error, EventKind, IdKey, IdState, Membership, QpType, Result};

impl<D> Manager<D> {
    pub fn join(&mut self, key: IdKey, group: Gid, send_only: bool, context: usize) -> Result<()> {
        let since = self.mark();
        let id = self.id_mut(key)?;
        id.require("join a group with", &[IdState::AddrBound, IdState::AddrResolved])?;
        let port =
            id.port.as_ref().filter(|_| id.qp_type == QpType::Ud).ok_or(Error::CannotJoin)?;
        if !group.is_multicast() || group.ip().is_ipv4() != port.gid.ip().is_ipv4() {
            return Err(Error::NotAGroup(group));
        }
        let membership = Membership { group, send_only, context, since };
        id.memberships.push(membership);
        self.report(key, EventKind::Joined(membership));
        Ok(())
    }

    /// Ends the newest membership of `group`, and drops its event if that is unread.
    pub fn leave(&mut self, key: IdKey, group: Gid) -> Result<Membership> {
        let id = self.id_mut(key)?;
        let position = id.memberships.iter().rposition(|membership| membership.group == group);
        let membership = id.memberships.remove(position.ok_or(Error::NotJoined(group))?);
        let (channel, event) = (id.channel, EventKind::Joined(membership));
        self.queues.withdraw(channel, key, |kind| kind == event, &mut self.outputs);
        Ok(membership)
    }
}
