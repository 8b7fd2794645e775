//! Finding the device and the GID for an address of this host.

use std::net::{IpAddr, SocketAddr};

use cm::Port;
use control::{DeviceName, Host, Interface};
use wire::Gid;

use crate::Result;
use crate::error::Refusal;
use crate::services::Services;

/// The device and GID table entry that an id uses.
#[derive(Clone, Debug)]
pub struct Location {
    pub device: DeviceName,
    pub gid_index: u8,
}

pub(crate) fn locate(services: &Services, address: SocketAddr) -> Result<Port<Location>> {
    let host = services.host.get();
    Ok(locate_among(&host, &services.devices(), address)?)
}

fn locate_among(
    host: &Host,
    devices: &[DeviceName],
    address: SocketAddr,
) -> Result<Port<Location>, Refusal> {
    let (ip, gid) = (address.ip().to_canonical(), Gid::from(address.ip()));
    let owner = match address {
        SocketAddr::V6(address)
            if address.ip().is_unicast_link_local() && address.scope_id() != 0 =>
        {
            host.interface(address.scope_id()).filter(|scope| scope.gid_index(gid).is_some())
        }
        _ => host.owner(gid),
    };
    let owner = owner.ok_or(Refusal::NotLocal(address.ip()))?;
    // Loopback addresses always work, on the first device that is up if loopback is not one.
    let is_up = |it: &&DeviceName| host.interface(it.interface).is_some_and(|it| it.up);
    let spare = devices.iter().find(is_up).or(devices.first());
    let device = devices.iter().find(|device| device.interface == owner.index);
    let device = device.or(spare.filter(|_| ip.is_loopback()));
    let found = device.and_then(|device| {
        let interface = host.interface(device.interface)?;
        let index = interface.gid_index(gid).unwrap_or_else(|| stand_in(interface, ip));
        Some(Port {
            device: Location { device: device.clone(), gid_index: index.try_into().ok()? },
            guid: interface.guid(),
            gid: interface.gid(index)?,
            interface_mtu: interface.mtu,
            hop_limit: os::route::USUAL_HOP_LIMIT,
        })
    });
    found.ok_or_else(|| Refusal::NoDevice { address: ip, interface: owner.name.as_str().into() })
}

/// The entry that serves a loopback address which the table lacks: the first of its family, or
/// else of the other. The default GID comes last, because it may be unable to send packets.
fn stand_in(interface: &Interface, address: IpAddr) -> usize {
    let same_family = |gid: Gid| gid.ip().is_ipv4() == address.is_ipv4();
    let addresses = interface.gids.iter().skip(1).flatten().copied();
    let gid = addresses.min_by_key(|gid| !same_family(*gid)).or(interface.gid(0));
    gid.and_then(|gid| interface.gid_index(gid)).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use os::netlink::Link;
    use rustix::io::Errno;

    use super::*;

    fn located(interfaces: &[u32], address: &str) -> Result<(u32, u8), Errno> {
        let link = |index, addresses: [&str; 2]| Link {
            index,
            loopback: index == 1,
            addresses: addresses.map(|address| address.parse().unwrap()).into(),
            ..Link::default()
        };
        let host = Host::default()
            .following(vec![link(1, ["127.0.0.1", "::1"]), link(2, ["10.0.0.1", "fe80::7"])]);
        let device = |&interface| DeviceName { name: String::new(), interface };
        let devices: Vec<_> = interfaces.iter().map(device).collect();
        let port = locate_among(&host, &devices, address.parse().unwrap())
            .map_err(|error| error.errno())?;
        Ok((port.device.device.interface, port.device.gid_index))
    }

    #[test]
    fn an_address_is_on_the_device_of_its_interface() {
        assert_eq!(located(&[2, 1], "10.0.0.1:0"), Ok((2, 1)));
        assert_eq!(located(&[2, 1], "[::1]:0"), Ok((1, 2)));
        assert_eq!(located(&[2, 1], "[fe80::7%2]:0"), Ok((2, 2)));
        assert_eq!(located(&[2, 1], "[fe80::7%1]:0"), Err(Errno::ADDRNOTAVAIL));
        assert_eq!(located(&[1], "10.0.0.1:0"), Err(Errno::NODEV));
    }

    #[test]
    fn loopback_addresses_always_have_a_device() {
        assert_eq!(located(&[2, 1], "127.0.0.9:0"), Ok((1, 1)));
        assert_eq!(located(&[2], "127.0.0.1:0"), Ok((2, 1)));
        assert_eq!(located(&[2], "[::1]:0"), Ok((2, 2)));
    }
}
