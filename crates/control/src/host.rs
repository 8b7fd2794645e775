//! The host's interfaces with their GID tables, and the devices that a process makes of them.

use std::net::IpAddr;

use os::netlink::Link;
use rustix::fs::{self, Dir, Mode, OFlags};
use serde::{Deserialize, Serialize};
use wire::Gid;

use crate::{DeviceProfile, Error, GidKind, Result, Settings};

/// The slots in each GID table. Addresses beyond it wait for a slot to come free.
pub const GID_TABLE_LEN: usize = 64;

/// Every interface of the network namespace: the default route's first, loopback last.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub interfaces: Vec<Interface>,
    pub stamp: Stamp,
}

/// Changes whenever the broker looks for the holders of deleted entries, to reuse their slots.
/// A reference that is taken under an older stamp may have come too late for that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp(pub u64);

/// An address in a slot of an interface's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GidEntry {
    pub interface: u32,
    pub index: u8,
    pub gid: Gid,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    /// Made up from the index if the interface has none.
    pub mac: [u8; 6],
    pub mtu: u32,
    pub up: bool,
    pub loopback: bool,
    /// Whether it has ever had an address beyond link-local, which makes it a device by default.
    pub addressed: bool,
    pub has_been_up: bool,
    /// The GID table up to its last entry. Slot 0 is the default GID, and entries never move.
    pub gids: Vec<Option<Gid>>,
    /// What the empty slots last held. Such a slot is pending, and is not reused, for as long as
    /// any process has a reference to that entry.
    pub deleted: Vec<GidEntry>,
    /// Each process sets this in its own view. The methods' indices are those that it shows.
    pub profile: DeviceProfile,
}

/// A device as one process sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceName {
    pub name: String,
    /// The index of its interface.
    pub interface: u32,
}

impl Host {
    pub fn interface(&self, index: u32) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.index == index)
    }

    /// The interface that has this address. All of 127/8 belongs to loopback.
    pub fn owner(&self, gid: Gid) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| {
            interface.gid_index(gid).is_some()
                || (interface.loopback && gid.ip().is_ipv4() && gid.ip().is_loopback())
        })
    }

    /// The devices of a process with these settings, in the order in which it lists them.
    pub fn devices(&self, settings: &Settings) -> Result<Vec<DeviceName>> {
        for (at, spec) in settings.devices.iter().enumerate() {
            if settings.devices[..at].iter().any(|earlier| earlier.name == spec.name) {
                let reason = format!("there is already a device named {}", spec.name);
                return Err(Error::Setting {
                    variable: "--device",
                    value: spec.to_string(),
                    reason,
                });
            }
            self.named(&spec.interface).ok_or_else(|| Error::NoSuchInterface {
                device: spec.name.clone(),
                interface: spec.interface.clone(),
                known: self.interfaces.iter().map(|it| &*it.name).collect::<Vec<_>>().join(", "),
            })?;
        }
        Ok(self.remaining_devices(settings))
    }

    /// Like [`Self::devices`], but leaves out those whose interface is gone.
    pub fn remaining_devices(&self, settings: &Settings) -> Vec<DeviceName> {
        let device = |name, interface: &Interface| DeviceName { name, interface: interface.index };
        if settings.devices.is_empty() {
            let offered = self.interfaces.iter().filter(|it| it.addressed);
            let offered = offered.filter(|it| !it.loopback || self.offers_loopback());
            let name = |position, interface: &Interface| match settings.profile {
                DeviceProfile::Mlx5 => format!("mlx5_{position}"),
                _ => format!("sv_{}", interface.name),
            };
            return offered.enumerate().map(|(at, it)| device(name(at, it), it)).collect();
        }
        let specs = settings.devices.iter();
        specs.filter_map(|it| Some(device(it.name.clone(), self.named(&it.interface)?))).collect()
    }

    /// Whether the default devices include one that other hosts could reach.
    pub fn has_outside_address(&self) -> bool {
        self.interfaces.iter().any(|it| it.addressed && !it.loopback)
    }

    /// Whether loopback is a default device. Beside a working one, middleware would take it for a
    /// second NIC and give 127.0.0.1 to other hosts. An interface that has never been up, such as
    /// Docker's idle bridge on a laptop that is offline, cannot take its place.
    fn offers_loopback(&self) -> bool {
        !self.interfaces.iter().any(|it| it.addressed && it.has_been_up && !it.loopback)
    }

    fn named(&self, name: &str) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.name == name)
    }

    /// What this host becomes now that the kernel reports `links`, if nobody holds a GID.
    pub fn following(&self, links: Vec<Link>) -> Self {
        self.following_around(links, &|_| false)
    }

    /// Like [`Self::following`]. `is_held` is asked only about slots that an address could use.
    pub fn following_around(
        &self,
        mut links: Vec<Link>,
        is_held: &dyn Fn(&GidEntry) -> bool,
    ) -> Self {
        links.sort_by_key(|link| (link.loopback, !link.default_route, link.index));
        let follow = |link: Link| {
            self.interface(link.index).cloned().unwrap_or_default().following(link, is_held)
        };
        Self { interfaces: links.into_iter().map(follow).collect(), stamp: self.stamp }
    }
}

impl Interface {
    /// Says so if the interface is an RDMA NIC, whose hardware takes RoCE packets before any socket.
    pub fn explain_nic(&self) -> Option<String> {
        let name = &self.name;
        // Not through libc, where the preloaded object would show our own device.
        let path = format!("/sys/class/net/{name}/device/infiniband");
        let folder = fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let mut entries = Dir::new(folder).ok()?.map_while(Result::ok);
        let device = entries.find(|it| !it.file_name().to_bytes().starts_with(b"."))?;
        Some(format!(
            "{name} is the RDMA NIC {}, which keeps UDP port 4791 for itself while RoCE is enabled on it; \
             use another interface, or turn that off",
            device.file_name().to_string_lossy()
        ))
    }

    /// The modified EUI-64 of the MAC address, read as a big-endian number. It is never zero.
    pub fn guid(&self) -> u64 {
        let [a, b, c, d, e, f] = self.mac;
        u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])
    }

    /// The GUID of a device on this interface. Any further one differs in the two bytes that EUI-64
    /// adds to the MAC address.
    pub fn node_guid(&self, listed_before: &[DeviceName]) -> u64 {
        let siblings = listed_before.iter().filter(|other| other.interface == self.index);
        self.guid() ^ (siblings.count() as u64) << 24
    }

    /// The entry in a slot, or `None` if the slot is empty or beyond the table.
    pub fn gid(&self, index: usize) -> Option<Gid> {
        self.gids.get(index / self.profile.indices_per_slot()).copied().flatten()
    }

    pub fn table_len(&self) -> usize {
        GID_TABLE_LEN * self.profile.indices_per_slot()
    }

    /// The entries that are not empty.
    pub fn entries(&self) -> impl Iterator<Item = (usize, Gid)> {
        (0..self.table_len()).filter_map(|index| Some((index, self.gid(index)?)))
    }

    pub fn gid_kind(&self, index: usize) -> GidKind {
        match self.profile {
            DeviceProfile::Infiniband => GidKind::Infiniband,
            DeviceProfile::Mlx5 if index.is_multiple_of(2) => GidKind::RoceV1,
            _ => GidKind::RoceV2,
        }
    }

    /// Its address in an InfiniBand subnet, or 0.
    pub fn lid(&self) -> u16 {
        const UNICAST_LIDS: u32 = 0xbfff;
        match self.profile {
            DeviceProfile::Infiniband => ((self.index - 1) % UNICAST_LIDS + 1) as u16,
            _ => 0,
        }
    }

    /// Of two indices for one address, that of RoCE v2.
    pub fn gid_index(&self, gid: Gid) -> Option<usize> {
        let slot = self.gids.iter().position(|entry| *entry == Some(gid))?;
        Some((slot + 1) * self.profile.indices_per_slot() - 1)
    }

    /// Like [`Self::gid`], with the slot.
    pub fn entry(&self, index: u8) -> Option<GidEntry> {
        let (gid, index) = (self.gid(index.into())?, index / self.profile.indices_per_slot() as u8);
        Some(GidEntry { interface: self.index, index, gid })
    }

    fn following(self, link: Link, is_held: &dyn Fn(&GidEntry) -> bool) -> Self {
        let [a, b, c, d] = link.index.to_be_bytes();
        let mut interface = Self {
            index: link.index,
            name: link.name,
            mac: link.mac.unwrap_or([2, 0, a, b, c, d]),
            mtu: link.mtu,
            up: link.up,
            loopback: link.loopback,
            addressed: self.addressed || !link.addresses.iter().all(is_link_local),
            has_been_up: self.has_been_up || link.up,
            gids: self.gids,
            deleted: self.deleted,
            profile: self.profile,
        };
        interface.set_addresses(link.addresses.into_iter().map(Gid::from).collect(), is_held);
        interface
    }

    fn set_addresses(&mut self, addresses: Vec<Gid>, is_held: &dyn Fn(&GidEntry) -> bool) {
        let default = Gid((0xfe80 << 112 | u128::from(self.guid())).to_be_bytes());
        self.gids.resize(GID_TABLE_LEN, None);
        self.gids[0] = Some(default);
        for (index, slot) in (0..).zip(&mut self.gids).skip(1) {
            let gone = slot.take_if(|gid| *gid == default || !addresses.contains(gid));
            self.deleted.extend(gone.map(|gid| GidEntry { interface: self.index, index, gid }));
        }
        for gid in addresses {
            let is_free = |index: &u8| {
                self.gid((*index).into()).is_none()
                    && !self.deleted.iter().any(|entry| entry.index == *index && is_held(entry))
            };
            if self.gid_index(gid).is_none()
                && let Some(index) = (1..GID_TABLE_LEN as u8).find(is_free)
            {
                self.deleted.retain(|entry| entry.index != index);
                self.gids[usize::from(index)] = Some(gid);
            }
        }
        while self.gids.pop_if(|entry| entry.is_none()).is_some() {}
    }
}

fn is_link_local(address: &IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(index: u32, name: &str, addresses: &[&str]) -> Link {
        Link {
            index,
            name: name.into(),
            mac: Some(if name == "lo" { [0; 6] } else { [2, 0xfc, 0, 0, 0, index as u8] }),
            up: true,
            loopback: name == "lo",
            default_route: name == "wan",
            addresses: addresses.iter().map(|address| address.parse().unwrap()).collect(),
            ..Link::default()
        }
    }

    fn table(host: &Host) -> Vec<String> {
        let text = |entry: &Option<Gid>| entry.map(|gid| gid.ip().to_string()).unwrap_or_default();
        host.interfaces[0].gids.iter().map(text).collect()
    }

    fn names(host: &Host, specs: &[&str]) -> Result<Vec<String>> {
        let devices = specs.iter().map(|spec| spec.parse().unwrap()).collect();
        let devices = host.devices(&Settings { devices, ..Settings::default() })?;
        Ok(devices.into_iter().map(|it| format!("{}@{}", it.name, it.interface)).collect())
    }

    #[test]
    fn entries_never_move_and_holes_are_refilled() {
        let follow = |host: &Host, addresses| host.following(vec![link(2, "eth0", addresses)]);
        let host = follow(&Host::default(), &["10.0.0.1", "fd00::1", "fe80::fc:ff:fe00:2"]);
        assert_eq!(table(&host), ["fe80::fc:ff:fe00:2", "10.0.0.1", "fd00::1"]);
        let host = follow(&host, &["fd00::1"]);
        assert_eq!(table(&host), ["fe80::fc:ff:fe00:2", "", "fd00::1"]);
        let host = follow(&host, &["10.0.0.2", "10.0.0.3", "fd00::1"]);
        assert_eq!(table(&host), ["fe80::fc:ff:fe00:2", "10.0.0.2", "fd00::1", "10.0.0.3"]);
    }

    #[test]
    fn a_slot_is_reused_exactly_when_it_is_deleted_and_not_held() {
        let follow = |host: &Host, addresses, held: bool| {
            host.following_around(vec![link(2, "eth0", addresses)], &|entry| {
                held && entry.index == 1
            })
        };
        let host = follow(&Host::default(), &["10.0.0.1", "10.0.0.2"], true);
        let host = follow(&follow(&host, &[], true), &["10.0.0.1"], true);
        assert_eq!(table(&host)[1..], ["", "10.0.0.1"]);
        let host = follow(&host, &["10.0.0.1", "10.0.0.3"], false);
        assert_eq!(table(&host)[1..], ["10.0.0.3", "10.0.0.1"]);
        assert_eq!(host.interfaces[0].deleted, []);
    }

    #[test]
    fn loopback_alone_and_without_ipv6_is_a_device() {
        let host = Host::default().following(vec![link(1, "lo", &["127.0.0.1"])]);
        assert_eq!(table(&host), ["fe80::200:ff:fe00:0", "127.0.0.1"]);
        assert_eq!(names(&host, &[]).unwrap(), ["sv_lo@1"]);
        let owner = |address: &str| host.owner(address.parse::<IpAddr>().unwrap().into()).is_some();
        assert_eq!(["127.0.0.1", "127.9.9.9", "::1"].map(owner), [true, true, false]);
    }

    #[test]
    fn loopback_gives_way_only_to_an_interface_that_has_been_up() {
        let links = |up| {
            vec![link(1, "lo", &["127.0.0.1"]), Link { up, ..link(2, "docker0", &["10.0.0.1"]) }]
        };
        let host = Host::default().following(links(false));
        assert_eq!(names(&host, &[]).unwrap(), ["sv_docker0@2", "sv_lo@1"]);
        let host = host.following(links(true)).following(links(false));
        assert_eq!(names(&host, &[]).unwrap(), ["sv_docker0@2"]);
    }

    #[test]
    fn devices_are_ordered_and_outlast_their_addresses() {
        let links = |lan| {
            vec![
                link(1, "lo", &["127.0.0.1"]),
                link(2, "lan", lan),
                link(3, "veth", &["fe80::1"]),
                link(4, "wan", &["10.1.0.1"]),
            ]
        };
        let host = Host::default().following(links(&["10.0.0.1"])).following(links(&[]));
        assert_eq!(names(&host, &[]).unwrap(), ["sv_wan@4", "sv_lan@2"]);
        assert_eq!(names(&host, &["a=wan", "b=lo"]).unwrap(), ["a@4", "b@1"]);
        assert_eq!(names(&host, &["b=veth", "a=veth"]).unwrap(), ["b@3", "a@3"]);
        assert!(matches!(names(&host, &["a=eth9"]), Err(Error::NoSuchInterface { .. })));
        assert!(matches!(names(&host, &["a=lo", "a=lan"]), Err(Error::Setting { .. })));
    }
}
