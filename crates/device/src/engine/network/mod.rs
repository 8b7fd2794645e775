//! The wire link: this process's sockets, and what its QPs to each host share.

mod inbound;
mod outlet;
mod tally;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};

pub(super) use inbound::{Acks, TOKEN};
use os::fork::Private;
use os::lock::Lock;
use os::udp::Addressing;
pub(crate) use outlet::{Batch, Outlet};
use queue::Path;
use rustix::io::Errno;
pub(crate) use tally::count_drop;
use transport::roce::Window;
use wire::{Gid, Qpn, Slot};

use self::inbound::Inbox;
use super::Engine;
use crate::{Error, Result, lock};

pub(crate) type SharedWindow = Arc<Lock<Window>>;

pub(crate) struct Network {
    /// The member of the port's group that gets the packets for our slot, once we have asked.
    socket: OnceLock<Private<OwnedFd>>,
    /// Whether packets have come lately, so that polls should look for more.
    active: AtomicBool,
    inbox: Lock<Inbox>,
    /// By IP version and the destination's slot. Packets for different processes must come from
    /// different ports, or the receiving kernel would coalesce them and deliver all to one.
    outlets: Box<[OnceLock<Arc<Outlet>>]>,
    opening: Mutex<()>,
    windows: Mutex<HashMap<Gid, Weak<Lock<Window>>>>,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            socket: OnceLock::new(),
            active: AtomicBool::new(false),
            inbox: Lock::default(),
            outlets: (0..2 * Slot::COUNT).map(|_| OnceLock::new()).collect(),
            opening: Mutex::default(),
            windows: Mutex::default(),
        }
    }
}

pub(crate) fn addressing(path: &Path) -> Addressing {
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

impl Network {
    #[inline]
    pub fn is_active(&self) -> bool {
        self.active.load(Relaxed)
    }

    fn place(&self, path: &Path, qpn: Qpn) -> &OnceLock<Arc<Outlet>> {
        &self.outlets[2 * qpn.slot().index() + usize::from(path.source.ip().is_ipv6())]
    }

    /// The socket for packets to `qpn`, if it has been opened.
    pub fn outlet(&self, path: &Path, qpn: Qpn) -> Option<&Arc<Outlet>> {
        self.place(path, qpn).get()
    }

    /// Chooses whether our socket gets the host's multicast packets, if we have one.
    pub fn overhear_multicast(&self, on: bool) -> std::io::Result<()> {
        self.socket.get().map_or(Ok(()), |socket| os::multicast::overhear(socket, on))
    }

    pub fn window(&self, host: Gid) -> SharedWindow {
        let mut windows = lock(&self.windows);
        windows.get(&host).and_then(Weak::upgrade).unwrap_or_else(|| {
            let window = SharedWindow::default();
            windows.retain(|_, window| window.strong_count() > 0);
            windows.insert(host, Arc::downgrade(&window));
            window
        })
    }
}

impl Engine {
    /// From now on, packets for our QPs reach us. May wait for the broker.
    pub fn open_port(&self) -> Result<()> {
        if self.network.socket.get().is_none() {
            self.client.open_wire()?;
        }
        self.network.socket.get().map(drop).ok_or(Errno::MFILE.into())
    }

    /// Makes ready to send packets along `path` to `qpn`. May wait for the broker.
    pub fn open_wire(&self, path: &Path, qpn: Qpn) -> Result<Arc<Outlet>> {
        self.check_wire(path)?;
        self.open_outlet(path, qpn)
    }

    pub(super) fn open_outlet(&self, path: &Path, qpn: Qpn) -> Result<Arc<Outlet>> {
        let (_alone, place) = (lock(&self.network.opening), self.network.place(path, qpn));
        if let Some(outlet) = place.get() {
            return Ok(outlet.clone());
        }
        let outlet = Arc::new(Outlet::open(
            path.source.ip(),
            self.echoes_multicast(),
            self.capture.clone(),
        )?);
        Ok(place.get_or_init(|| outlet).clone())
    }

    /// Refuses a path that no packet could take, naming a source GID that would work.
    pub fn check_wire(&self, path: &Path) -> Result<()> {
        let destination = path.vector.destination;
        // A group needs no route, and has members on this host too.
        if destination.is_multicast() {
            return Ok(());
        }
        if self.settings.local && path.interface.is_none() {
            return Err(Error::NotLocal(destination));
        }
        if let Err(cause) = addressing(path).check() {
            let (index, source_gid) = (path.vector.source_index, path.source);
            let advice = self.advise(path.source_interface, destination);
            return Err(Error::NoRoute { index, source_gid, destination, cause, advice });
        }
        self.open_port()
    }

    /// Which GID to use instead, for an error message.
    pub fn advise(&self, interface: u32, destination: Gid) -> String {
        let host = self.host();
        let devices = self.devices();
        let mut candidates: Vec<_> = devices
            .iter()
            .filter_map(|device| Some((device, host.interface(device.interface)?)))
            .flat_map(|(device, it)| {
                let addresses = it.gids.iter().flatten();
                addresses.filter_map(move |gid| Some((device, it.gid_index(*gid)?, *gid)))
            })
            .collect();
        candidates.sort_by_key(|(device, _, gid)| {
            (gid.ip().is_loopback(), device.interface != interface)
        });
        let reaches = |interface, source: Gid, destination: Gid| {
            let (source, destination) = (source.ip(), destination.ip());
            let way = Addressing {
                source,
                destination,
                interface,
                traffic_class: 0,
                hop_limit: 0,
                flow_label: 0,
            };
            source.is_ipv4() == destination.is_ipv4() && way.check().is_ok()
        };
        let find = |to: &dyn Fn(Gid) -> Gid| {
            candidates.iter().find(|(device, _, gid)| reaches(device.interface, *gid, to(*gid)))
        };
        match (find(&|_| destination), find(&|own| own)) {
            (Some((device, index, gid)), _) => {
                format!("use GID index {index} ({gid}) of {}", device.name)
            }
            (_, Some((device, index, gid))) => {
                format!(
                    "use GID index {index} ({gid}) of {}, and one like it on the peer",
                    device.name
                )
            }
            _ => "no GID of this host can send packets".to_owned(),
        }
    }

    /// Lets the QPs that wait for a window send, while it has room.
    pub(super) fn give_turns(&self, window: &SharedWindow) {
        let next_turn = || window.lock().next_turn();
        while let Some(qpn) = next_turn() {
            self.qps.with(qpn, |live| live.take_turn(self, window));
        }
    }

    pub(super) fn give_all_turns(&self) {
        let windows: Vec<_> =
            lock(&self.network.windows).values().filter_map(Weak::upgrade).collect();
        windows.iter().for_each(|window| self.give_turns(window));
    }
}
