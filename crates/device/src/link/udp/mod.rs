//! The wire link: RoCEv2 packets on UDP sockets. The `transport` crate has its protocol.

mod connection;
mod datagrams;
mod exit;
mod hosts;
mod reachability;
mod receive;
mod rx_socket;
mod tx_backlog;
mod tx_pool;
mod tx_socket;

use std::sync::Arc;

pub(crate) use connection::Connection;
use control::LinkChoice;
pub(crate) use datagrams::DatagramSender;
use os::udp::{Addressing, Received};
use progress::Work;
use queue::{Path, QueuePair};
pub(crate) use reachability::advise;
use rustix::io::Errno;
pub(crate) use rx_socket::{Acks, TOKEN};
use wire::Qpn;

use self::hosts::Hosts;
use self::receive::Dispatch;
use self::rx_socket::RxSocket;
use self::tx_pool::{TxLease, TxPool};
use super::groups::Groups;
use super::interface::Qps;
use crate::Result;
use crate::services::Services;

pub(crate) type Way = Arc<TxLease>;

pub(crate) struct UdpLink {
    services: Arc<Services>,
    groups: Arc<Groups>,
    pub rx: RxSocket,
    tx: TxPool,
    hosts: Hosts,
}

fn addressing(path: &Path) -> Addressing {
    Addressing {
        source: path.source.ip(),
        destination: path.vector.destination.ip(),
        interface: path.source_interface,
        traffic_class: path.vector.traffic_class,
        // Programs pass 1 without meaning it, since Linux takes the route's limit instead.
        hop_limit: if path.vector.hop_limit > 1 { path.vector.hop_limit } else { 0 },
        flow_label: path.vector.flow_label,
    }
}

impl UdpLink {
    pub fn new(services: Arc<Services>, groups: Arc<Groups>) -> Self {
        let (rx, tx, hosts) = Default::default();
        Self { services, groups, rx, tx, hosts }
    }

    /// From now on, packets for our QPs reach us. May wait for the broker.
    pub fn open_port(&self) -> Result<()> {
        if !self.rx.is_open() {
            self.services.client.open_wire()?;
        }
        self.rx.is_open().then_some(()).ok_or(Errno::MFILE.into())
    }

    /// Refuses a path that no packet could take, and opens the port. May wait for the broker.
    pub fn check(&self, path: &Path) -> Result<()> {
        // A group needs no route, and has members on this host too.
        if path.vector.destination.is_multicast() {
            return Ok(());
        }
        reachability::check(&self.services, path)?;
        self.open_port()
    }

    /// Makes ready to send packets along `path` to `qpn`. May wait for the broker.
    pub fn reach(&self, path: &Path, qpn: Qpn) -> Result<Way> {
        self.check(path)?;
        Ok(self.socket_for(path, qpn)?)
    }

    fn socket_for(&self, path: &Path, qpn: Qpn) -> std::io::Result<Way> {
        self.tx.lease(&self.services, self.echoes_multicast(), path, qpn)
    }

    pub fn is_prepared(&self, path: &Path, qpn: Qpn) -> bool {
        self.rx.is_open() && self.tx.has_socket_for(path, qpn)
    }

    /// Whether our multicast packets also serve the members on this host that take packets.
    pub fn echoes_multicast(&self) -> bool {
        self.services.settings.link == LinkChoice::Udp
    }

    pub fn connect(&self, qp: &QueuePair, path: &Path, socket: Way) -> Connection {
        Connection::new(
            &self.services,
            qp,
            addressing(path),
            socket,
            self.hosts.get(path.vector.destination),
        )
    }

    #[inline(always)]
    fn dispatch<'a, Q: Qps<Connection>>(&'a self, qps: &'a Q) -> Dispatch<'a, Q> {
        Dispatch {
            services: &self.services,
            groups: &self.groups,
            qps,
            is_congested: false,
            acks: Acks::Now,
        }
    }

    /// Reads until the poll is satisfied, for at most one turn.
    #[inline(always)]
    pub fn poll(&self, qps: &impl Qps<Connection>, is_satisfied: impl Fn() -> bool) -> Work {
        if self.rx.is_active() {
            self.rx.poll(&self.dispatch(qps), is_satisfied)
        } else {
            Work::NONE
        }
    }

    /// One turn, on the background thread.
    pub fn drain(&self, qps: &impl Qps<Connection>, acks: Acks) -> Work {
        self.rx.drain(&self.dispatch(qps), acks).0
    }

    /// Reads all that has arrived so far, and calls `between` after each turn.
    pub fn drain_all(&self, qps: &impl Qps<Connection>, acks: Acks, between: impl FnMut()) {
        self.rx.drain_all(&self.dispatch(qps), acks, between);
    }

    pub fn catch_up(&self, qps: &impl Qps<Connection>) {
        self.drain_all(qps, Acks::Now, || {});
    }

    pub fn expect_no_polls(&self, qps: &impl Qps<Connection>) {
        self.rx.hand_over(&self.dispatch(qps));
    }

    /// For the background thread, before it sleeps. Returns whether it must look again soon.
    pub fn rest(&self, qps: &impl Qps<Connection>, is_watched: bool) -> bool {
        self.rx.rest(&self.dispatch(qps), is_watched)
    }

    /// For a packet that a fault has delayed.
    pub fn receive_delayed(&self, qps: &impl Qps<Connection>, received: &Received, packet: &[u8]) {
        self.rx.receive_delayed(&self.dispatch(qps), received, packet);
    }

    /// Lets the QPs send that have waited for any remote host.
    pub fn serve_hosts(&self, qps: &impl Qps<Connection>) -> Work {
        self.hosts.serve_all(&self.services, qps)
    }

    /// Tries again to send the packets that a full socket has refused.
    pub fn flush_sockets(&self) {
        self.tx.flush(&self.services.timers);
    }
}
