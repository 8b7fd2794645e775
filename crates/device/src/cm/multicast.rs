//! An id's multicast groups, with its QP kept in step.

use cm::{EventKind, Membership};
use queue::AddressVector;
use queue::limits::PORT;
use wire::Gid;

use super::{Delivery, Id, ManagedQp, Refusal, world};
use crate::Result;

impl Id {
    /// The QP is attached when the event is fetched. `context` comes back with that.
    pub fn join(&self, group: Gid, send_only: bool, context: usize) -> Result<()> {
        self.service.with(|state| Ok(state.manager.join(self.key, group, send_only, context)?))
    }

    /// Detaches the QP, and waits until the event of the join is acknowledged, if it was fetched.
    pub fn leave(&self, group: Gid, qp: Option<&dyn ManagedQp>) -> Result<()> {
        let (engine, local) = (self.service.engine()?, self.lock()?);
        let (membership, wait) = engine.cm.shared.leave(&world(engine), self.key, group)?;
        if let Some(qp) = qp.filter(|_| !membership.send_only) {
            // It is not attached if the event was never fetched.
            let _ = qp.detach(group);
        }
        drop(local);
        engine.cm.shared.wait(&world(engine), wait);
        Ok(())
    }

    /// The caller holds the id's lock, so that a leave comes wholly before this or wholly after.
    pub(super) fn deliver_join(&self, joined: Membership, qp: Option<&dyn ManagedQp>) -> Delivery {
        if !self.inspect(|id| Ok(id.memberships.contains(&joined))).unwrap_or(false) {
            return Delivery::Nothing;
        }
        match qp.filter(|_| !joined.send_only).map(|qp| qp.attach(joined.group)) {
            Some(Err(error)) => Delivery::JoinError(joined, error),
            _ => Delivery::Event(EventKind::Joined(joined)),
        }
    }

    /// The way to a group, for an address handle.
    pub fn group_vector(&self, group: Gid) -> Result<AddressVector> {
        self.inspect(|id| {
            Ok(AddressVector {
                lid: 0,
                port: PORT,
                is_global: true,
                destination: group,
                source_index: id.port.as_ref().ok_or(Refusal::Unbound)?.device.gid_index,
                hop_limit: os::route::USUAL_HOP_LIMIT,
                traffic_class: id.options.traffic_class,
                ..AddressVector::default()
            })
        })
    }
}
