//! Devices: a name for one of the host's interfaces, with its port and GID table.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use control::records::Label;
use control::{GidKind, Interface, LinkChoice, Name};
use queue::{AddressVector, Path, limits};
use wire::{Gid, Grh};

use crate::diag::GidRef;
use crate::engine::{Attachment, Engine};
use crate::host::Port;
use crate::link::udp;
use crate::services::Services;
use crate::{Error, Result};

/// How often to try for a GID reference while the broker keeps changing the tables.
const TRIES: usize = 4;

/// Keeps the process attached to the broker, and its background thread running.
#[derive(Clone)]
pub struct Device {
    attachment: Arc<Attachment>,
    name: String,
    interface: u32,
    guid: u64,
}

/// Names a device without keeping the process attached.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    name: String,
    interface: u32,
    pub guid: u64,
}

static ONLY_LOOPBACK: AtomicBool = AtomicBool::new(false);

pub(crate) fn has_listed_only_loopback() -> bool {
    ONLY_LOOPBACK.load(Relaxed)
}

impl Device {
    pub fn list() -> Result<Vec<Self>> {
        let attachment = Attachment::acquire()?;
        // For an interface that has only just come. Without a broker, its last word stands.
        let _ = attachment.engine.services.client.host();
        Ok(Self::all_of(&attachment))
    }

    pub(crate) fn all_of(attachment: &Arc<Attachment>) -> Vec<Self> {
        let services = &attachment.engine.services;
        let host = services.host.get();
        let devices = services.devices();
        let is_loopback = |index| host.interface(index).is_some_and(|it| it.loopback);
        ONLY_LOOPBACK.store(devices.iter().all(|device| is_loopback(device.interface)), Relaxed);
        let devices = devices.iter().enumerate().map(|(position, device)| Self {
            attachment: attachment.clone(),
            guid: host
                .interface(device.interface)
                .map_or(0, |it| it.node_guid(&devices[..position])),
            name: device.name.clone(),
            interface: device.interface,
        });
        devices.collect()
    }

    /// The device for this process, which may be a forked child of the one that listed it.
    pub(crate) fn attach(identity: &Identity) -> Result<Self> {
        let Identity { name, interface, guid } = identity.clone();
        Ok(Self { attachment: Attachment::acquire()?, name, interface, guid })
    }

    pub fn identity(&self) -> Identity {
        Identity { name: self.name.clone(), interface: self.interface, guid: self.guid }
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.attachment.engine
    }

    pub(crate) fn services(&self) -> &Services {
        &self.engine().services
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The index of its interface.
    pub fn interface(&self) -> u32 {
        self.interface
    }

    pub fn guid(&self) -> u64 {
        self.guid
    }

    /// How messages name an object on this device.
    pub(crate) fn name_of(&self, label: Label) -> String {
        format!("{label} on {}", Name::from(&*self.name))
    }

    fn inspect<T>(&self, look: impl FnOnce(&Interface) -> T) -> Result<T> {
        let (view, host) = (&self.services().host, self.services().host.get());
        let interface = host.interface(self.interface).filter(|_| !view.is_unplugged());
        interface.map(look).ok_or_else(|| Error::DeviceGone(self.name.clone()))
    }

    /// Whether packets can come unasked: from another host, or from this one under `--link udp`.
    pub(crate) fn may_get_packets(&self) -> bool {
        let settings = &self.services().settings;
        let is_outward = self.inspect(|interface| !interface.loopback).unwrap_or(false);
        settings.link == LinkChoice::Udp || is_outward && !settings.local
    }

    pub fn check_port(number: u32) -> Result<()> {
        let port = limits::PORT.into();
        Ok(queue::Error::check_range("port_num", number, port, port)?)
    }

    pub fn port(&self) -> Result<Port> {
        self.inspect(Port::of)
    }

    /// The entry at an index of the GID table, or `None` if that is empty.
    pub fn gid(&self, index: u32) -> Result<Option<Gid>> {
        queue::Error::check_limit("the GID index", index, 0, self.port()?.gid_table_len - 1)?;
        self.inspect(|interface| interface.gid(index as usize))
    }

    pub fn gid_kind(&self, index: u32) -> Result<GidKind> {
        self.inspect(|interface| interface.gid_kind(index as usize))
    }

    pub(crate) fn gid_index(&self, gid: Gid) -> Result<Option<usize>> {
        self.inspect(|interface| interface.gid_index(gid))
    }

    /// The way back to the sender of a datagram that came with this header.
    pub fn reply_vector(&self, grh: &Grh) -> Result<AddressVector> {
        let index = self.gid_index(grh.destination)?.ok_or(Error::NotOurGid(grh.destination))?;
        Ok(AddressVector {
            port: limits::PORT,
            is_global: true,
            destination: grh.source,
            source_index: index as u8,
            flow_label: grh.flow_label,
            hop_limit: grh.hop_limit,
            traffic_class: grh.traffic_class,
            ..AddressVector::default()
        })
    }

    /// A reference to what an index of the GID table holds now. It waits for the broker only if
    /// that is just then giving indices to new addresses.
    fn hold_gid(&self, index: u8, holder: Label) -> Result<GidRef> {
        let services = self.services();
        self.gid(index.into())?;
        let hold = || {
            let entry = self.inspect(|interface| interface.entry(index))?;
            GidRef::new(
                &services.reporter,
                &self.name,
                entry.ok_or(Error::EmptyGid(index.into()))?,
                holder,
            )
        };
        for _ in 1..TRIES {
            let (stamp, held) = (services.host.get().stamp, hold());
            if services.reporter.record_file.announced() == stamp {
                return held;
            }
            services.client.host()?;
        }
        hold()
    }

    /// The path for an address vector, and the reference to its source that `holder` must keep.
    pub(crate) fn resolve(&self, vector: &AddressVector, holder: Label) -> Result<(Path, GidRef)> {
        Self::check_port(vector.port.into())?;
        if !vector.is_global {
            return self.resolve_lid(vector, holder);
        }
        // A receiver takes a hop limit of 0 to mean that there was no GRH.
        let hop_limit = vector.hop_limit.max((self.port()?.lid != 0).into());
        let vector = &AddressVector { hop_limit, ..*vector };
        let held = self.hold_gid(vector.source_index, holder)?;
        let (source, destination) = (held.entry.gid, vector.destination);
        if destination.ip().is_unspecified() || source.ip().is_ipv4() != destination.ip().is_ipv4()
        {
            let advice = udp::advise(self.services(), self.interface, destination);
            return Err(Error::GidMismatch { source_gid: source, destination, advice });
        }
        // Interfaces may share a link-local address, and then our own is meant.
        let interface = match self.gid_index(destination)? {
            Some(_) => Some(self.interface),
            None if destination.is_multicast() => Some(self.interface),
            None => self.services().host.get().owner(destination).map(|interface| interface.index),
        };
        Ok((Path { vector: *vector, source, source_interface: self.interface, interface }, held))
    }

    /// Within a subnet, the ports' default GIDs stand for their LIDs.
    fn resolve_lid(&self, vector: &AddressVector, holder: Label) -> Result<(Path, GidRef)> {
        if self.port()?.lid == 0 {
            return Err(Error::NoGid);
        }
        let (held, host) = (self.hold_gid(0, holder)?, self.services().host.get());
        // As in a fabric, what is sent to an unknown LID is lost.
        let port = host.interfaces.iter().find(|interface| interface.lid() == vector.lid);
        let (interface, destination) =
            port.and_then(|it| Some((it.index, it.gid(0)?))).unwrap_or_default();
        let vector =
            AddressVector { port: vector.port, lid: vector.lid, destination, ..Default::default() };
        let (source, interface) = (held.entry.gid, Some(interface));
        Ok((Path { vector, source, source_interface: self.interface, interface }, held))
    }
}
