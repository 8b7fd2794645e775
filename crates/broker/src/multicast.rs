//! Which processes are in which multicast groups. The datagrams do not pass through here.

use std::collections::{BTreeMap, HashMap, HashSet};

use control::connection::Delivery;
use control::protocol::FromBroker;
use control::{MulticastGroup, Reception};
use wire::Slot;

use crate::clients::{ClientId, Clients};

#[derive(Default)]
pub struct Memberships {
    groups: HashMap<MulticastGroup, BTreeMap<Slot, Reception>>,
    /// Those who have asked since the last change. Nobody else is woken for the next.
    informed: HashSet<ClientId>,
}

impl Memberships {
    pub fn tell(&mut self, asker: ClientId, group: MulticastGroup) -> Vec<(Slot, Reception)> {
        self.informed.insert(asker);
        self.groups.get(&group).into_iter().flatten().map(|(slot, how)| (*slot, *how)).collect()
    }

    pub fn set(
        &mut self,
        clients: &mut Clients,
        slot: Slot,
        group: MulticastGroup,
        reception: Option<Reception>,
    ) {
        let members = self.groups.entry(group).or_default();
        match reception {
            Some(reception) => members.insert(slot, reception),
            None => members.remove(&slot),
        };
        if members.is_empty() {
            self.groups.remove(&group);
        }
        for asker in self.informed.drain() {
            clients.send(asker, &FromBroker::GroupsChanged, &[], Delivery::Reliable);
        }
    }

    /// For a process that has gone.
    pub fn remove_all(&mut self, clients: &mut Clients, slot: Slot) {
        self.informed.retain(|asker| clients.get(*asker).is_some());
        let joined = self.groups.iter().filter(|(_, members)| members.contains_key(&slot));
        for group in joined.map(|(group, _)| *group).collect::<Vec<_>>() {
            self.set(clients, slot, group, None);
        }
    }
}
