//! Faults that the user asks for.
//!
//! A [`FaultSpec`] comes from the environment, or from the broker to each process in its [`Scope`],
//! and the process lays it over the host's real state. The broker keeps a run's in [`ActiveFaults`],
//! for the processes that start later.

mod aim;
mod calls;
mod limit;
mod spec;

use std::net::IpAddr;
use std::time::Duration;

pub use aim::{Aim, Peer};
pub use calls::FallibleCall;
pub use limit::Limit;
use nix::errno::Errno;
use queue::Status;
use serde::{Deserialize, Serialize};
pub use spec::{FAULT_FORMS, FaultSpec, When};

use crate::{GID_TABLE_LEN, Host, MemberKey, Node, RunId, Settings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Every open context fails. One that is opened later works, as after a reset.
    Fatal,
    /// The devices go, as if unplugged.
    Remove,
    PortDown,
    PortUp,
    GidRemove(GidChoice),
    GidAdd(IpAddr),
    /// It hits so many in a million of the packets that arrive.
    Packets(PacketFault, u32),
    Delay(Duration),
    Partition,
    Request(Status),
    Call(FallibleCall, Errno),
    Limit(Limit, u64),
    /// With the longest that a request waits.
    Late(Duration),
    Clear,
    /// The node loses its power, or gets it back. The run does these itself.
    Crash,
    Start,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidChoice {
    Index(u8),
    Address(IpAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketFault {
    Loss,
    Reorder,
    Duplicate,
    Corrupt,
}

impl PacketFault {
    const ALL: [Self; 4] = [Self::Loss, Self::Reorder, Self::Duplicate, Self::Corrupt];

    fn name(self) -> &'static str {
        ["loss", "reorder", "duplicate", "corrupt"][self as usize]
    }
}

impl Fault {
    /// Those that take no value.
    const PLAIN: [Self; 8] = [
        Self::Fatal,
        Self::Remove,
        Self::PortDown,
        Self::PortUp,
        Self::Partition,
        Self::Clear,
        Self::Crash,
        Self::Start,
    ];

    fn name(self) -> &'static str {
        let names =
            ["fatal", "remove", "port-down", "port-up", "partition", "clear", "crash", "start"];
        Self::PLAIN.iter().position(|plain| *plain == self).map_or("", |index| names[index])
    }

    /// Whether it makes random choices, which only packets are subject to.
    pub fn is_random(self) -> bool {
        matches!(self, Self::Packets(..))
    }

    /// Whether it is for a node's power, and not for any process.
    pub fn is_of_power(self) -> bool {
        matches!(self, Self::Crash | Self::Start)
    }

    fn can_aim_at_peer(self) -> bool {
        matches!(self, Self::Packets(..) | Self::Delay(_) | Self::Partition | Self::Clear)
    }

    fn can_aim_at_device(self) -> bool {
        let is_of_process =
            matches!(self, Self::Request(_) | Self::Call(..) | Self::Limit(..) | Self::Late(_));
        !is_of_process && !self.is_of_power()
    }

    fn replaces(self, earlier: Self) -> bool {
        match (self, earlier) {
            (Self::Clear, _)
            | (Self::PortDown | Self::PortUp, Self::PortDown | Self::PortUp)
            | (Self::Delay(_), Self::Delay(_))
            | (Self::Late(_), Self::Late(_)) => true,
            (Self::Packets(new, _), Self::Packets(old, _)) => new == old,
            (Self::Limit(new, _), Self::Limit(old, _)) => new == old,
            (Self::GidAdd(new), Self::GidRemove(GidChoice::Address(old)))
            | (Self::GidRemove(GidChoice::Address(new)), Self::GidAdd(old)) => new == old,
            _ => self == earlier,
        }
    }
}

impl Host {
    /// What a process sees of this host under its profile and `faults`. A GID is added to the first
    /// device that its fault is for.
    pub fn under(&self, faults: &[FaultSpec], settings: &Settings) -> Self {
        let devices = self.remaining_devices(settings);
        let first = |spec: &FaultSpec| {
            devices.iter().find(|it| spec.aim.includes_device(&it.name)).map(|it| it.interface)
        };
        let hits = |spec: &FaultSpec, index| spec.aim.includes_interface(&devices, index);
        let (mut host, per_slot) = (self.clone(), settings.profile.indices_per_slot());
        host.interfaces.retain(|interface| {
            let removes = |it: &FaultSpec| it.fault == Fault::Remove && it.aim.device.is_some();
            !faults.iter().any(|it| removes(it) && hits(it, interface.index))
        });
        for interface in &mut host.interfaces {
            let (own, is_really_up) = (interface.index, interface.up);
            for spec in faults.iter().filter(|spec| hits(spec, own)) {
                let index = match spec.fault {
                    Fault::PortDown | Fault::PortUp => {
                        interface.up = is_really_up && spec.fault == Fault::PortUp;
                        None
                    }
                    Fault::GidRemove(GidChoice::Index(index)) => {
                        Some(usize::from(index) / per_slot)
                    }
                    Fault::GidRemove(GidChoice::Address(it)) => interface.gid_index(it.into()),
                    Fault::GidAdd(address)
                        if first(spec) == Some(own) && self.owner(address.into()).is_none() =>
                    {
                        // Behind every slot that a deleted entry may still be keeping.
                        let pending = interface.deleted.iter().map(|it| usize::from(it.index) + 1);
                        interface.gids.resize(pending.fold(interface.gids.len(), usize::max), None);
                        interface.gids.push(Some(address.into()));
                        interface.gids.truncate(GID_TABLE_LEN);
                        None
                    }
                    _ => None,
                };
                index.and_then(|index| interface.gids.get_mut(index)?.take());
            }
            interface.profile = settings.profile;
        }
        host
    }
}

/// Whom a fault or a question is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    Process(MemberKey),
    /// Those that it starts later too.
    Run(RunId),
    /// Every run and every process that there is now.
    All,
}

impl Scope {
    pub fn includes(self, key: MemberKey, runs: impl IntoIterator<Item = RunId>) -> bool {
        match self {
            Self::Process(meant) => key == meant,
            Self::Run(meant) => runs.into_iter().any(|run| run == meant),
            Self::All => true,
        }
    }
}

/// When a fault was asked for, in nanoseconds. It orders faults, whichever broker took them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Moment(pub u64);

impl Moment {
    pub fn now() -> Self {
        Self(os::clock::timestamp())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Injection {
    pub spec: FaultSpec,
    pub seed: u64,
    pub at: Moment,
    /// Whether it is for the process's whole run.
    pub run_wide: bool,
}

impl Injection {
    fn replaces(&self, other: &Self) -> bool {
        let (new, old) = (self.spec, other.spec);
        let is_due = |spec: FaultSpec| spec.when == When::Now;
        self.at >= other.at
            && (new == old
                || is_due(new)
                    && (is_due(old) || new.fault == Fault::Clear)
                    && new.aim.covers(&old.aim)
                    && old.fault != Fault::Clear
                    && new.fault.replaces(old.fault))
    }
}

/// The faults that no later one has replaced, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ActiveFaults(Vec<Injection>);

impl ActiveFaults {
    /// They must all fit in one message.
    pub const MOST: usize = 200;

    /// Those that a run starts with, which come before any other.
    pub fn from_start(settings: &Settings) -> Self {
        let injections = settings.faults.iter().zip(0..).map(|(&spec, place)| {
            let seed = settings.seed.unwrap_or_default().wrapping_add(place);
            Injection { spec, seed, at: Moment(place), run_wide: true }
        });
        Self(injections.collect())
    }

    pub fn add(&mut self, new: Injection) {
        if !self.0.iter().any(|old| old.replaces(&new)) {
            self.0.retain(|old| !new.replaces(old));
            self.0.insert(self.0.partition_point(|old| old.at < new.at), new);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|injection| self.add(*injection));
    }

    pub fn injections(&self) -> &[Injection] {
        &self.0
    }

    /// Those that every process of `node` has, since they wait for nothing.
    pub fn in_force(&self, node: Option<Node>) -> Vec<FaultSpec> {
        let specs = self.0.iter().map(|injection| injection.spec);
        let is_for_all = |it: &FaultSpec| it.aim.process.is_none() && it.aim.includes_node(node);
        specs.filter(|it| it.when == When::Now && is_for_all(it)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_word_stands_in_whatever_order_it_is_heard() {
        let specs = ["late@9s", "clear", "port-up", "remove", "port-up@1s", "port-down"];
        for order in [[0, 1, 2, 3, 4, 5], [5, 4, 3, 2, 1, 0], [3, 5, 1, 0, 4, 2]] {
            let mut standing = ActiveFaults::default();
            for at in order {
                let spec = specs[at].parse().unwrap();
                standing.add(Injection { spec, seed: 0, at: Moment(at as u64), run_wide: true });
            }
            let left: Vec<_> = standing.0.iter().map(|it| it.spec.to_string()).collect();
            assert_eq!(left, ["clear", "remove", "port-up@1s", "port-down"]);
        }
    }
}
