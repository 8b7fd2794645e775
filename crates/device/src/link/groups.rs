//! Which QPs of this process are in each multicast group.
//!
//! A sender gives each member process of its host one copy through shared memory, and the network
//! one packet. The process then copies it to its QPs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use control::MulticastGroup;
use os::multicast::Subscription;
use queue::Path;
use wire::Qpn;

use crate::error::MulticastError;
use crate::{Result, lock};

/// For a process. Each group takes a descriptor.
pub const MAX_GROUPS: usize = 256;
pub const MAX_QPS_PER_GROUP: usize = 256;

/// No other lock is taken under this one, but for the broker's connection.
#[derive(Default)]
pub(crate) struct Groups(Mutex<HashMap<MulticastGroup, Joined>>);

struct Joined {
    /// Replaced as a whole, so that a delivery needs neither the lock nor a copy.
    qps: Arc<[Qpn]>,
    _subscription: Option<Subscription>,
}

pub(crate) fn group_of(path: &Path) -> MulticastGroup {
    MulticastGroup { interface: path.source_interface, gid: path.vector.destination }
}

impl Groups {
    pub fn attached_to(&self, group: MulticastGroup) -> Arc<[Qpn]> {
        lock(&self.0).get(&group).map(|it| it.qps.clone()).unwrap_or_default()
    }

    /// Calls `join` if this is the process's first QP in the group.
    pub fn attach(
        &self,
        group: MulticastGroup,
        qpn: Qpn,
        join: impl FnOnce() -> Result<Option<Subscription>>,
    ) -> Result<()> {
        let mut joined = lock(&self.0);
        if let Some(Joined { qps, .. }) = joined.get_mut(&group) {
            if qps.len() == MAX_QPS_PER_GROUP {
                return Err(MulticastError::TooManyQps { group: group.gid, most: qps.len() }.into());
            }
            *qps = qps.iter().copied().chain([qpn]).collect();
        } else if joined.len() == MAX_GROUPS {
            return Err(MulticastError::TooManyGroups { most: MAX_GROUPS }.into());
        } else {
            joined.insert(group, Joined { qps: [qpn].into(), _subscription: join()? });
        }
        Ok(())
    }

    /// Calls `leave` if this was the process's last QP in the group, with how many groups are left.
    pub fn detach(&self, group: MulticastGroup, qpn: Qpn, leave: impl FnOnce(usize)) {
        let mut joined = lock(&self.0);
        let Some(Joined { qps, .. }) = joined.get_mut(&group) else { return };
        *qps = qps.iter().copied().filter(|other| *other != qpn).collect();
        if qps.is_empty() {
            joined.remove(&group);
            leave(joined.len());
        }
    }
}
