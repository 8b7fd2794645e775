//! The host's interfaces and GID tables, as the broker last told them and the faults leave them.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use control::{Aim, DeviceName, Fault, FaultSpec, Host, Interface, Settings};
use wire::{Gid, Mtu, Qpn};

use crate::lock;

#[derive(Default)]
pub(crate) struct HostView {
    view: Mutex<Arc<View>>,
    unplugged: AtomicBool,
    /// Lets the data path skip the lock.
    has_partitions: AtomicBool,
    /// The address that the CM has connected a QP to, if that is on loopback. The QP has only the
    /// device's GID, which all such addresses share.
    loopback_peers: Mutex<BTreeMap<Qpn, Gid>>,
}

/// The host, and what a fault's aim is matched against. It is replaced as a whole.
#[derive(Default)]
pub(crate) struct View {
    host: Arc<Host>,
    /// Also those that a fault has removed.
    devices: Vec<DeviceName>,
    partitions: Vec<Aim>,
    are_all_ports_down: bool,
}

impl View {
    /// Whether a fault with this aim is for the traffic between an interface and a peer.
    fn is_hit(&self, aim: &Aim, interface: u32, peer: Gid) -> bool {
        aim.includes_interface(&self.devices, interface) && aim.includes_peer(peer.ip())
    }

    /// The same for an address of ours. One that no interface has, such as a group's, has index 0.
    pub fn is_hit_at(&self, aim: &Aim, own: Gid, peer: Gid) -> bool {
        self.is_hit(aim, self.host.owner(own).map_or(0, |it| it.index), peer)
    }

    pub fn is_partitioned_at(&self, own: Gid, peer: Gid) -> bool {
        self.partitions.iter().any(|aim| self.is_hit_at(aim, own, peer))
    }

    /// A loopback address may be on any device, so its own interface does not count.
    pub fn is_down_at(&self, own: Gid) -> bool {
        self.are_all_ports_down || self.host.owner(own).is_some_and(|it| !it.up && !it.loopback)
    }
}

impl HostView {
    pub fn get(&self) -> Arc<Host> {
        lock(&self.view).host.clone()
    }

    pub fn aim_view(&self) -> Arc<View> {
        lock(&self.view).clone()
    }

    /// Returns whether the partitions have changed.
    pub fn set(&self, real: &Host, faults: &[FaultSpec], settings: &Settings) -> bool {
        let aims_of = |fault| faults.iter().filter(move |it| it.fault == fault).map(|it| it.aim);
        let is_for_all = |fault| aims_of(fault).any(|aim| aim.device.is_none());
        let (host, devices) = (real.under(faults, settings), real.remaining_devices(settings));
        let are_all_ports_down =
            is_for_all(Fault::PortDown) && host.interfaces.iter().all(|it| !it.up);
        let partitions = aims_of(Fault::Partition).collect();
        let new = Arc::new(View { host: host.into(), devices, partitions, are_all_ports_down });
        let old = std::mem::replace(&mut *lock(&self.view), new.clone());
        self.unplugged.store(is_for_all(Fault::Remove), Relaxed);
        self.has_partitions.store(!new.partitions.is_empty(), Relaxed);
        old.partitions != new.partitions
    }

    pub fn set_loopback_peer(&self, qpn: Qpn, peer: Option<Gid>) {
        let mut peers = lock(&self.loopback_peers);
        match peer {
            Some(peer) => peers.insert(qpn, peer),
            None => peers.remove(&qpn),
        };
    }

    /// The address by which a fault names the peer of a QP whose path leads to `gid`.
    pub fn peer_of(&self, qpn: Qpn, gid: Gid) -> Gid {
        lock(&self.loopback_peers).get(&qpn).copied().unwrap_or(gid)
    }

    pub fn devices(&self, settings: &Settings) -> Vec<DeviceName> {
        if self.is_unplugged() { Vec::new() } else { self.get().remaining_devices(settings) }
    }

    /// Whether a fault has removed every device.
    pub fn is_unplugged(&self) -> bool {
        self.unplugged.load(Relaxed)
    }

    #[inline]
    pub fn has_partitions(&self) -> bool {
        self.has_partitions.load(Relaxed)
    }

    /// Whether a fault loses all traffic between an interface and a peer, while the port stays up.
    #[inline]
    pub fn is_partitioned(&self, interface: u32, peer: Gid) -> bool {
        self.has_partitions() && {
            let view = self.aim_view();
            view.partitions.iter().any(|aim| view.is_hit(aim, interface, peer))
        }
    }

    /// Whether nothing can pass between an address of the host and a peer.
    pub fn is_cut_off(&self, own: Gid, peer: Gid) -> bool {
        let view = self.aim_view();
        view.is_down_at(own) || view.is_partitioned_at(own, peer)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    pub active: bool,
    pub mtu: Mtu,
    /// The longest IP packet that the link carries.
    pub(crate) link_mtu: u32,
    /// 0 unless the link layer is InfiniBand.
    pub lid: u16,
    pub gid_table_len: u32,
}

impl Port {
    pub(crate) fn of(interface: &Interface) -> Self {
        let (lid, gid_table_len) = (interface.lid(), interface.table_len() as u32);
        let link_mtu = if lid == 0 { interface.mtu } else { u32::MAX };
        let mtu = Mtu::for_interface(link_mtu);
        Self { active: interface.up, mtu: mtu.unwrap_or_default(), link_mtu, lid, gid_table_len }
    }
}
