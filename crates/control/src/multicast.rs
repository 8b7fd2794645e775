//! Multicast groups, and what a process knows of their members on this host.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wire::{Gid, Slot};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MulticastGroup {
    /// The index of the device's interface.
    pub interface: u32,
    pub gid: Gid,
}

/// How a process gets a group's datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reception {
    SharedMemory,
    /// Through shared memory, and as packets.
    BothLinks,
}

/// The processes that have a QP attached to a group, in the order of their slots.
pub type Members = Arc<[(Slot, Reception)]>;

/// The broker's last word on each group that was asked about.
#[derive(Default)]
pub(crate) struct KnownGroups(HashMap<MulticastGroup, KnownMembers>);

struct KnownMembers {
    members: Members,
    current: bool,
}

impl KnownGroups {
    pub fn learn(&mut self, group: MulticastGroup, members: Members) {
        self.0.insert(group, KnownMembers { members, current: true });
    }

    /// They are kept, for the sends that are under way and in case no broker can be asked.
    pub fn outdate(&mut self) {
        self.0.values_mut().for_each(|known| known.current = false);
    }

    pub fn is_current(&self, group: MulticastGroup) -> bool {
        self.0.get(&group).is_some_and(|known| known.current)
    }

    pub fn members(&self, group: MulticastGroup) -> Option<Members> {
        self.0.get(&group).map(|known| known.members.clone())
    }
}
