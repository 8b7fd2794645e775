//! Which processes are in which multicast groups. The datagrams do not pass through here.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};

use control::connection::Delivery;
use control::protocol::FromBroker;
use control::{MulticastGroup, Reception};
use os::multicast::Subscription;
use rustix::process::geteuid;
use wire::Slot;
use wire::packet::PORT;

use crate::clients::{ClientId, Clients};

#[derive(Default)]
pub struct Memberships {
    groups: HashMap<MulticastGroup, BTreeMap<Slot, Reception>>,
    /// Those who have asked since the last change. Nobody else is woken for the next.
    informed: HashSet<ClientId>,
    /// Only root can subscribe beside root's sockets, so its broker does for the run's other users.
    subscriptions: HashMap<MulticastGroup, Subscription>,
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
        let takes_packets = members.values().any(|it| *it == Reception::BothLinks);
        if !takes_packets {
            self.subscriptions.remove(&group);
        } else if geteuid().is_root()
            && group.gid.ip().is_ipv4()
            && let Entry::Vacant(entry) = self.subscriptions.entry(group)
            && let Ok(subscription) = Subscription::new(group.gid.ip(), PORT, group.interface)
        {
            entry.insert(subscription);
        }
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
