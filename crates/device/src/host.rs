//! The host's interfaces and GID tables, as the broker last told them and the faults leave them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use control::{DeviceName, Fault, Host, Interface, Settings};
use wire::{Gid, Mtu};

use crate::lock;

#[derive(Default)]
pub(crate) struct HostView {
    view: Mutex<Arc<Host>>,
    unplugged: AtomicBool,
    ports_down: AtomicBool,
    partitioned: AtomicBool,
}

impl HostView {
    pub fn get(&self) -> Arc<Host> {
        lock(&self.view).clone()
    }

    pub fn set(&self, host: Arc<Host>, faults: &[Fault]) {
        *lock(&self.view) = host;
        self.unplugged.store(faults.contains(&Fault::Remove), Relaxed);
        self.ports_down.store(faults.contains(&Fault::PortDown), Relaxed);
        self.partitioned.store(faults.contains(&Fault::Partition), Relaxed);
    }

    pub fn devices(&self, settings: &Settings) -> Vec<DeviceName> {
        if self.is_unplugged() { Vec::new() } else { self.get().remaining_devices(settings) }
    }

    /// Whether a fault has removed every device.
    pub fn is_unplugged(&self) -> bool {
        self.unplugged.load(Relaxed)
    }

    /// Whether a fault loses all traffic, while the ports stay up.
    pub fn is_partitioned(&self) -> bool {
        self.partitioned.load(Relaxed)
    }

    /// Whether nothing can leave from or arrive at this address of the host. A loopback address
    /// may be on any device, so its own interface does not count.
    pub fn is_cut_off(&self, address: Gid) -> bool {
        self.ports_down.load(Relaxed)
            || self.is_partitioned()
            || self.get().owner(address).is_some_and(|it| !it.up && !it.loopback)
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
