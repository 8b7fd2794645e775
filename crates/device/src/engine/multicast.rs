//! Multicast groups: which QPs of this process are in each, and handing them what arrives.
//!
//! A sender gives each member process of its host one copy through shared memory, and the network
//! one packet. The process then copies it to its QPs.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use control::{CmAction, LinkChoice, MulticastGroup, Reception};
use os::multicast::Subscription;
use os::udp::Addressing;
use queue::Path;
use rustix::io::Errno;
use shm::{Incoming, Link, Receiver};
use transport::roce::DropCause;
use wire::packet::{Header, PORT};
use wire::{Gid, Grh, Qpn};

use super::Engine;
use super::network::count_drop;
use crate::{Result, lock, say};

/// For a process. Each group takes a descriptor.
pub const MAX_GROUPS: usize = 256;
pub const MAX_QPS_PER_GROUP: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum MulticastError {
    #[error("{0} is not a multicast address")]
    NotAGroup(Gid),
    #[error("only a UD QP can use the multicast group {0}")]
    NotUd(Gid),
    #[error("the QP is not attached to {0}")]
    NotAttached(Gid),
    #[error("the QP is still attached to the multicast group {0}")]
    StillAttached(Gid),
    #[error("this process has reached the limit of {MAX_GROUPS} multicast groups")]
    TooManyGroups,
    #[error("this process has reached the limit of {MAX_QPS_PER_GROUP} QPs in the group {0}")]
    TooManyQps(Gid),
}

impl MulticastError {
    pub fn errno(&self) -> Errno {
        match self {
            Self::NotAGroup(_) | Self::NotUd(_) | Self::NotAttached(_) => Errno::INVAL,
            Self::StillAttached(_) => Errno::BUSY,
            Self::TooManyGroups | Self::TooManyQps(_) => Errno::NOMEM,
        }
    }
}

#[derive(Default)]
pub(crate) struct Groups {
    /// No other lock is taken under this one, but for the broker's connection.
    joined: Mutex<HashMap<MulticastGroup, Joined>>,
    /// Whether the user has been told that other hosts' datagrams cannot reach us.
    warned_of_port: AtomicBool,
}

struct Joined {
    /// Replaced as a whole, so that a delivery needs neither the lock nor a copy.
    qps: Arc<[Qpn]>,
    _subscription: Option<Subscription>,
}

/// A QP's place in a group. Dropping it detaches the QP.
pub(crate) struct Seat {
    engine: Arc<Engine>,
    pub group: MulticastGroup,
    qpn: Qpn,
}

impl Seat {
    /// Whatever is sent to the group after this returns, by any process, reaches the QP.
    pub fn take(engine: &Arc<Engine>, group: MulticastGroup, qpn: Qpn) -> Result<Self> {
        let hears_packets = engine.multicasts_on_wire(group) && engine.open_port_for_group();
        // What has arrived so far was sent before the QP was attached.
        engine.catch_up();
        let mut joined = lock(&engine.groups.joined);
        if let Some(Joined { qps, .. }) = joined.get_mut(&group) {
            if qps.len() == MAX_QPS_PER_GROUP {
                return Err(MulticastError::TooManyQps(group.gid).into());
            }
            *qps = qps.iter().copied().chain([qpn]).collect();
        } else if joined.len() == MAX_GROUPS {
            return Err(MulticastError::TooManyGroups.into());
        } else {
            let (mut _subscription, mut reception) = (None, Reception::SharedMemory);
            if hears_packets {
                _subscription = Some(Subscription::new(group.gid.ip(), PORT, group.interface)?);
                engine.network.overhear_multicast(true)?;
                reception = Reception::BothLinks;
            }
            joined.insert(group, Joined { qps: [qpn].into(), _subscription });
            engine.client.submit(&[CmAction::Member(group, Some(reception))]);
        }
        drop(joined);
        let seat = Self { engine: engine.clone(), group, qpn };
        engine.client.ask_for_members(group)?;
        Ok(seat)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let Self { engine, group, qpn } = self;
        // A NIC would have delivered what has arrived so far.
        engine.catch_up();
        let mut joined = lock(&engine.groups.joined);
        let Some(Joined { qps, .. }) = joined.get_mut(group) else { return };
        *qps = qps.iter().copied().filter(|other| other != qpn).collect();
        if qps.is_empty() {
            joined.remove(group);
            engine.client.submit(&[CmAction::Member(*group, None)]);
        }
        if joined.is_empty() {
            // If this fails, we only go on dropping packets that the kernel could have.
            let _ = engine.network.overhear_multicast(false);
        }
        drop(joined);
        // This waits for the deliveries that began with the QP still in the group.
        engine.catch_up();
    }
}

pub(crate) fn group_of(path: &Path) -> MulticastGroup {
    MulticastGroup { interface: path.source_interface, gid: path.vector.destination }
}

impl Engine {
    /// Loopback leads to no other host, and returns a packet whether or not its sender wants that.
    pub fn multicasts_on_wire(&self, group: MulticastGroup) -> bool {
        !self.settings.local
            && self.host().interface(group.interface).is_some_and(|it| !it.loopback)
    }

    /// Whether our multicast packets also serve the members on this host that take packets.
    pub fn echoes_multicast(&self) -> bool {
        self.settings.link == LinkChoice::Udp
    }

    /// Makes ready the way to each member of the group. May wait for the broker.
    pub fn prepare_multicast(&self, path: &Path) -> Result<()> {
        let group = group_of(path);
        if self.multicasts_on_wire(group) {
            self.open_outlet(path, Qpn::MULTICAST)?;
        }
        if !self.client.knows_members(group) {
            self.client.ask_for_members(group)?;
        }
        let members = self.client.members(group).unwrap_or_default();
        members.iter().try_for_each(|(slot, _)| self.reach(*slot).map(drop))
    }

    fn open_port_for_group(&self) -> bool {
        let Err(error) = self.open_port() else { return true };
        if !self.groups.warned_of_port.swap(true, Relaxed) {
            say(format_args!("multicast from other hosts cannot arrive: {error}"));
        }
        false
    }

    fn attached_to(&self, group: MulticastGroup) -> Arc<[Qpn]> {
        lock(&self.groups.joined).get(&group).map(|it| it.qps.clone()).unwrap_or_default()
    }

    /// For a request on the local link whose destination is no QP of ours.
    pub(super) fn on_local_multicast(&self, link: &Link, receiver: &mut Receiver, it: &Incoming) {
        if it.destination() != Qpn::MULTICAST || it.envelope().is_some() {
            return;
        }
        let postmark = it.datagram().0;
        let Some(grh) = Grh::decode(&postmark.grh) else { return };
        let group = MulticastGroup { interface: postmark.interface, gid: grh.destination };
        for qpn in &*self.attached_to(group) {
            self.qps.with(*qpn, |live| {
                live.on_request(self, link, receiver, it);
                live.settle(self);
            });
        }
    }

    pub(super) fn on_multicast_packet(&self, way: &Addressing, packet: (Header, &[u8])) {
        let group = MulticastGroup { interface: way.interface, gid: way.destination.into() };
        let qps = self.attached_to(group);
        if qps.is_empty() || packet.0.destination != Qpn::MULTICAST {
            return count_drop(DropCause::UnknownQp, way.source);
        }
        for qpn in &*qps {
            let packets = std::iter::once(packet);
            self.qps.with(*qpn, |live| live.on_packets(self, way, packets, false, &mut Vec::new()));
        }
    }
}
