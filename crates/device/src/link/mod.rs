//! The two links, and the choice between them.
//!
//! Each link is a folder behind `interface.rs`. Only this file, `route.rs` and `datagrams.rs` name both.

mod datagrams;
mod groups;
mod interface;
mod route;
pub(crate) mod shm;
mod stream;
pub(crate) mod udp;

use std::sync::Arc;

use control::{LinkChoice, MulticastGroup};
pub(crate) use datagrams::Datagrams;
pub(crate) use groups::{Groups, group_of};
pub use groups::{MAX_GROUPS, MAX_QPS_PER_GROUP};
pub(crate) use interface::{Connection, LockedQp, QpPort, Qps, Then};
use progress::Work;
use queue::{Destination, Path, QueuePair};
pub(crate) use route::{InRoute, Route};
pub(crate) use stream::Stream;
use wire::{Qpn, Slot};

use self::shm::ShmLink;
use self::udp::UdpLink;
use crate::Result;
use crate::error::MulticastError;
use crate::schedule::CaughtUp;
use crate::services::Services;

/// How both links reach the QPs.
pub(crate) trait AllQps: Qps<shm::Connection> + Qps<udp::Connection> {}

impl<T: Qps<shm::Connection> + Qps<udp::Connection>> AllQps for T {}

pub(crate) struct Links {
    pub services: Arc<Services>,
    pub groups: Arc<Groups>,
    pub shm: ShmLink,
    pub udp: UdpLink,
}

/// The link that was chosen for a peer, made ready.
pub(crate) enum Way {
    Shm(shm::Way),
    Udp(udp::Way),
}

impl Links {
    pub fn new(services: Arc<Services>, endpoint: Arc<::shm::Endpoint>, first_epoch: u32) -> Self {
        let groups = Arc::<Groups>::default();
        let shm = ShmLink::new(services.clone(), groups.clone(), endpoint, first_epoch);
        let udp = UdpLink::new(services.clone(), groups.clone());
        Self { services, groups, shm, udp }
    }

    /// Whether `path` takes the wire, whichever QP it leads to.
    #[inline]
    pub fn always_needs_packets(&self, path: &Path) -> bool {
        path.interface.is_none() || self.services.settings.link == LinkChoice::Udp
    }

    /// Whether `path` takes the wire to a QP in `slot`, as far as we know that process.
    #[inline]
    fn needs_packets(&self, path: &Path, slot: Slot) -> bool {
        self.always_needs_packets(path) || self.shm.peer_wants_packets(slot)
    }

    /// Chooses the link to `qpn`, and makes it ready. May wait for the broker.
    pub fn choose_way(&self, path: &Path, qpn: Qpn) -> Result<Way> {
        if path.vector.destination.is_multicast() {
            return Err(MulticastError::NotUd(path.vector.destination).into());
        }
        let local =
            (!self.always_needs_packets(path)).then(|| self.shm.reach(qpn.slot())).transpose()?;
        Ok(match local.filter(|_| !self.needs_packets(path, qpn.slot())) {
            Some(way) => Way::Shm(way),
            None => Way::Udp(self.udp.reach(path, qpn)?),
        })
    }

    /// For a QP that has just entered RTR.
    pub fn connect(&self, qp: &QueuePair, path: &Path, way: Way) -> Route {
        match way {
            Way::Shm(way) => Route::Shm(Box::new(self.shm.connect(qp, path, way))),
            Way::Udp(way) => Route::Udp(Box::new(self.udp.connect(qp, path, way))),
        }
    }

    /// Cuts a route or mends it, as its port is.
    pub fn follow_port(&self, route: &mut Route, qp: &QueuePair, is_up: bool) {
        match route {
            Route::Shm(connection) => self.shm.follow_port(connection, qp, is_up),
            Route::Udp(connection) => connection.port_is_up = is_up,
        }
    }

    /// Whether a UD send to `destination` needs nothing more from the broker.
    #[inline]
    pub fn is_prepared(&self, Destination { path, qpn, .. }: &Destination) -> bool {
        match self.needs_packets(path, qpn.slot()) {
            // The members may have changed.
            _ if path.vector.destination.is_multicast() => false,
            true => self.udp.is_prepared(path, *qpn),
            false => self.shm.is_prepared(*qpn),
        }
    }

    /// May wait for the broker.
    pub fn prepare(&self, Destination { path, qpn, .. }: &Destination) -> Result<()> {
        if path.vector.destination.is_multicast() {
            return self.prepare_multicast(path);
        }
        if let Way::Shm(None) = self.choose_way(path, *qpn)? {
            self.shm.note_absent(*qpn);
        }
        Ok(())
    }

    /// Makes ready the way to each member of the group.
    fn prepare_multicast(&self, path: &Path) -> Result<()> {
        let (group, client) = (group_of(path), &self.services.client);
        if self.multicasts_on_wire(group) {
            self.udp.reach(path, Qpn::MULTICAST)?;
        }
        if !client.knows_members(group) {
            client.ask_for_members(group)?;
        }
        let members = client.members(group).unwrap_or_default();
        members.iter().try_for_each(|(slot, _)| self.shm.reach(*slot).map(drop))
    }

    /// Loopback leads to no other host, and returns a packet whether or not its sender wants that.
    pub fn multicasts_on_wire(&self, group: MulticastGroup) -> bool {
        !self.services.settings.local
            && self.services.host.get().interface(group.interface).is_some_and(|it| !it.loopback)
    }

    /// One turn of each link, for a poll that wants up to `receives` more completions. `is_satisfied`
    /// says whether it has any by now.
    #[inline(always)]
    pub fn poll(
        &self,
        qps: &impl AllQps,
        receives: usize,
        is_satisfied: impl Fn() -> bool,
    ) -> Work {
        self.shm.poll(qps, receives) + self.udp.poll(qps, is_satisfied)
    }

    /// Handles and acknowledges all that peers have sent so far.
    pub fn catch_up(&self, qps: &impl AllQps) -> CaughtUp {
        self.shm.catch_up(qps);
        self.udp.catch_up(qps);
        CaughtUp::by_every_link()
    }
}
