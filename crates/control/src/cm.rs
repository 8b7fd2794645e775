//! What a process keeps with the broker: its CM ports, its on-exit messages and its multicast groups.

use std::collections::HashMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use wire::cm::{Datagram, EndKey, PortSpace};

use crate::protocol::ToBroker;
use crate::{MulticastGroup, Reception};

/// The most actions in one message to the broker.
const BATCH: usize = 128;
/// The most datagrams kept for the next broker. The CM's retries must make up for any more.
const MAX_UNSENT: usize = 4096;

/// The holder of a port, by a number that its process chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PortHolder(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortClaim {
    pub space: PortSpace,
    /// The unspecified address of either family is a wildcard.
    pub address: IpAddr,
    /// Zero asks the broker to choose.
    pub port: u16,
    /// Whether others who also say so may hold the port, as long as none listens.
    pub shared: bool,
    /// Whether the claim leaves the other address family alone.
    pub only_family: bool,
    pub listening: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CmAction {
    Send(Datagram),
    /// Sets what the broker sends for an end if its process dies.
    OnExitMessage(EndKey, Option<Datagram>),
    /// Changes or releases a claim, with no check for conflicts.
    Port(PortHolder, Option<PortClaim>),
    /// Joins or leaves a group.
    Member(MulticastGroup, Option<Reception>),
}

/// A process's copy of what the broker keeps for it.
#[derive(Default)]
pub(crate) struct Holdings {
    ports: HashMap<PortHolder, PortClaim>,
    on_exit_messages: HashMap<EndKey, Datagram>,
    groups: HashMap<MulticastGroup, Reception>,
    unsent: Vec<Datagram>,
}

impl Holdings {
    /// Notes an action, which the broker gets too if it is `reachable`.
    pub fn record(&mut self, action: &CmAction, reachable: bool) {
        match action {
            CmAction::Send(_) if reachable || self.unsent.len() == MAX_UNSENT => {}
            CmAction::Send(datagram) => self.unsent.push(datagram.clone()),
            CmAction::OnExitMessage(key, Some(on_exit_message)) => {
                self.on_exit_messages.insert(*key, on_exit_message.clone());
            }
            CmAction::OnExitMessage(key, None) => drop(self.on_exit_messages.remove(key)),
            CmAction::Port(holder, Some(claim)) => drop(self.ports.insert(*holder, *claim)),
            CmAction::Port(holder, None) => drop(self.ports.remove(holder)),
            CmAction::Member(group, Some(how)) => drop(self.groups.insert(*group, *how)),
            CmAction::Member(group, None) => drop(self.groups.remove(group)),
        }
    }

    /// The actions that bring a new broker up to date.
    pub fn restoration(&self) -> Vec<CmAction> {
        let ports = self.ports.iter().map(|(holder, claim)| CmAction::Port(*holder, Some(*claim)));
        let on_exit_messages = self
            .on_exit_messages
            .iter()
            .map(|(key, it)| CmAction::OnExitMessage(*key, Some(it.clone())));
        let groups = self.groups.iter().map(|(group, how)| CmAction::Member(*group, Some(*how)));
        ports.chain(on_exit_messages).chain(groups).collect()
    }

    pub fn take_unsent(&mut self) -> Vec<CmAction> {
        self.unsent.drain(..).map(CmAction::Send).collect()
    }
}

pub(crate) fn batches(actions: &[CmAction]) -> impl Iterator<Item = ToBroker> {
    actions.chunks(BATCH).map(|batch| ToBroker::Cm(batch.to_vec()))
}
