//! Binding an id to an address and a port, and finding the way to a peer.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

use cm::{AddrFailure, IdOption, IdState, Port};
use control::{CmAction, DeviceName, Host, Interface, LinkChoice, PortClaim, PortHolder};
use os::route::Route;
use rustix::thread::CapabilitySet;
use wire::Gid;

use super::id::Local;
use super::{Id, Refusal, Service};
use crate::engine::Engine;
use crate::{Error, Result, say};

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
/// For peers on this host, and for answering a look-up.
const DEFAULT_HOP_LIMIT: u8 = 64;

/// The device and GID table entry that an id uses.
#[derive(Clone, Debug)]
pub struct Location {
    pub device: DeviceName,
    pub gid_index: u8,
}

/// A port that the broker has granted, or may yet grant. Dropping it frees the port.
pub(super) struct Lease {
    service: Service,
    holder: PortHolder,
    claim: PortClaim,
}

impl Lease {
    /// Asks for `claim` in place of the current one, which stands if that is refused.
    fn claim(&mut self, claim: PortClaim) -> Result<()> {
        self.claim = self.service.engine()?.client.claim_port(self.holder, claim)?;
        Ok(())
    }

    /// Makes a change that Linux does not check for conflicts either.
    fn amend(&mut self, claim: PortClaim) {
        if std::mem::replace(&mut self.claim, claim) != claim {
            self.tell_broker(Some(claim));
        }
    }

    fn tell_broker(&self, claim: Option<PortClaim>) {
        if let Ok(engine) = self.service.engine() {
            engine.client.submit(&[CmAction::Port(self.holder, claim)]);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.tell_broker(None);
    }
}

impl Id {
    pub fn set_option(&self, option: IdOption) -> Result<()> {
        let mut local = self.lock()?;
        self.service.with(|state| Ok(state.manager.set_option(self.key, option)?))?;
        if let Some(lease) = &mut local.lease {
            lease.amend(match option {
                IdOption::ReuseAddress(shared) => PortClaim { shared, ..lease.claim },
                IdOption::OnlyFamily(only_family) => PortClaim { only_family, ..lease.claim },
                IdOption::TrafficClass(_) | IdOption::AckTimeout(_) => lease.claim,
            });
        }
        Ok(())
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        self.bind_locked(&mut *self.lock()?, address)
    }

    /// A backlog of zero means the largest. An id that is not bound gets any IPv4 port.
    pub fn listen(&self, backlog: u32) -> Result<()> {
        let mut local = self.lock()?;
        if self.inspect(|id| Ok(id.state))? == IdState::Idle {
            self.bind_locked(&mut local, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        // The id listens first, since a request can arrive before we have seen the broker's reply.
        self.service.with(|state| Ok(state.manager.listen(self.key, backlog)?))?;
        let lease = local.lease.as_mut().ok_or(Refusal::Unbound)?;
        open_port_for_listener(self.service.engine()?, lease.claim.address);
        lease.claim(PortClaim { listening: true, ..lease.claim }).or_else(|error| {
            self.service.with(|state| {
                state.manager.cancel_listen(self.key);
                Err(error)
            })
        })
    }

    pub fn require_listening(&self) -> Result<()> {
        self.inspect(|id| Ok(id.require("wait for a request on", &[IdState::Listen])?))
    }

    /// `source` counts only if the id is not bound. An event brings the result.
    pub fn resolve_addr(&self, source: Option<SocketAddr>, mut peer: SocketAddr) -> Result<()> {
        let mut local = self.lock()?;
        let bound = self.inspect(|id| {
            id.require("resolve an address for", &[IdState::Idle, IdState::AddrBound])?;
            Ok(id.local)
        })?;
        let (wildcard, localhost): (IpAddr, IpAddr) = match peer {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()),
        };
        let wanted = bound.or(source).unwrap_or((wildcard, 0).into());
        if wanted.is_ipv4() != peer.is_ipv4() {
            return Err(Refusal::MixedFamilies(peer).into());
        }
        if peer.ip() == wildcard {
            peer.set_ip(localhost);
        }
        check_scope(peer)?;

        let engine = self.service.engine()?;
        let chosen = (wanted.ip() != wildcard).then_some(wanted);
        let (mut source, route) = find_way(&engine.host(), chosen, peer)?;
        source.set_port(wanted.port());
        let ends = locate(engine, source).and_then(|mut port| {
            if engine.is_cut_off(source.ip().into()) {
                return Err(Refusal::PortDown(source.ip()).into());
            }
            if let Some(Route { mtu, hop_limit, .. }) = route {
                (port.interface_mtu, port.hop_limit) = (port.interface_mtu.min(mtu), hop_limit);
            }
            Ok((port, peer_gid(engine, peer)?))
        });
        if bound.is_none() {
            self.bind_locked(&mut local, if ends.is_ok() { source } else { wanted })?;
        }
        let lease = local.lease.as_mut().ok_or(Refusal::Unbound)?;
        source.set_port(lease.claim.port);

        let error = match ends {
            Ok((port, peer_gid)) => {
                lease.amend(PortClaim { address: source.ip(), ..lease.claim });
                let (near, far) = ((source, port), (peer, peer_gid));
                return self
                    .service
                    .with(|state| Ok(state.manager.resolve_addr(self.key, near, far)?));
            }
            Err(error) => error,
        };
        say(format_args!("rdma_resolve_addr: {error}"));
        let failure = match error {
            Error::Cm(Refusal::NoLink(_) | Refusal::PortDown(_)) => AddrFailure::NoLink,
            _ => AddrFailure::NoDevice,
        };
        self.service.with(|state| Ok(state.manager.fail_addr(self.key, failure)?))
    }

    pub fn resolve_route(&self) -> Result<()> {
        self.service.with(|state| Ok(state.manager.resolve_route(self.key)?))
    }

    fn bind_locked(&self, local: &mut Local, mut address: SocketAddr) -> Result<()> {
        let (space, options) = self.inspect(|id| {
            id.require("bind", &[IdState::Idle])?;
            Ok((id.space, id.options))
        })?;
        check_scope(address)?;
        let engine = self.service.engine()?;
        let port = (!address.ip().is_unspecified()).then(|| locate(engine, address)).transpose()?;
        let port = port.filter(|_| !means_any_device(engine, address));
        check_privilege(address.port())?;

        let by_default = || address.is_ipv4() || os::route::ipv6_only_by_default();
        let claim = PortClaim {
            space,
            address: address.ip(),
            port: address.port(),
            shared: options.reuse_address,
            only_family: options.only_family.unwrap_or_else(by_default),
            listening: false,
        };
        let mut lease =
            Lease { service: self.service.clone(), holder: PortHolder(self.key.0), claim };
        lease.claim(claim)?;
        address.set_port(lease.claim.port);
        self.service.with(|state| Ok(state.manager.bind(self.key, address, port)?))?;
        local.lease = Some(lease);
        Ok(())
    }
}

/// Linux binds no loopback address to a device, and libfabric binds one with port 0 to ask for all
/// devices. We follow that where there are others to find.
fn means_any_device(engine: &Engine, address: SocketAddr) -> bool {
    address.port() == 0 && address.ip().is_loopback() && has_device_beyond_loopback(engine)
}

fn has_device_beyond_loopback(engine: &Engine) -> bool {
    let host = engine.host();
    engine.devices().iter().any(|it| host.interface(it.interface).is_some_and(|it| !it.loopback))
}

/// Opens the RoCEv2 port if packets may come for a listener. Local requests do not need it.
fn open_port_for_listener(engine: &Engine, address: IpAddr) {
    let is_public = !engine.settings.local
        && !address.to_canonical().is_loopback()
        && has_device_beyond_loopback(engine);
    if (is_public || engine.settings.link == LinkChoice::Udp)
        && let Err(error) = engine.open_port()
        && !engine.cm.warned_of_port.swap(true, Relaxed)
    {
        say(format_args!("rdma_listen: other hosts cannot connect: {error}"));
    }
}

/// The source address for `peer`, and the route if that is another host.
fn find_way(
    host: &Host,
    chosen: Option<SocketAddr>,
    peer: SocketAddr,
) -> Result<(SocketAddr, Option<Route>), Refusal> {
    let gid = peer.ip().into();
    let route = || {
        let no_route = |cause| Refusal::NoRoute { destination: peer.ip(), cause };
        os::route::find(chosen, peer).map_err(no_route)
    };
    Ok(match (chosen, host.owner(gid)) {
        (Some(source), Some(_)) => (source, None),
        // The kernel reaches each of its own addresses from that address.
        (None, Some(owner)) if owner.gid_index(gid).is_some() => (peer, None),
        (None, Some(_)) => (route()?.source, None),
        (_, None) => route().map(|route| (route.source, Some(route)))?,
    })
}

fn peer_gid(engine: &Engine, peer: SocketAddr) -> Result<Gid> {
    if peer.ip().to_canonical().is_loopback() {
        return Ok(locate(engine, peer)?.gid);
    }
    let gid = Gid::from(peer.ip());
    if engine.settings.local && !gid.is_multicast() && engine.host().owner(gid).is_none() {
        return Err(Refusal::NoLink(peer.ip()).into());
    }
    Ok(gid)
}

/// The device and GID for an address of this host.
pub(super) fn locate(engine: &Engine, address: SocketAddr) -> Result<Port<Location>> {
    let host = engine.host();
    Ok(locate_among(&host, &engine.devices(), address)?)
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
            hop_limit: DEFAULT_HOP_LIMIT,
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

fn check_scope(address: SocketAddr) -> Result<(), Refusal> {
    match address {
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0 => {
            Err(Refusal::NoScope(address.ip()))
        }
        _ => Ok(()),
    }
}

/// Nothing here needs the privilege, but a program that passes without it would fail on Linux.
fn check_privilege(port: u16) -> Result<(), Refusal> {
    let privileged = || {
        let held = rustix::thread::capabilities(None);
        held.is_ok_and(|held| held.effective.contains(CapabilitySet::NET_BIND_SERVICE))
    };
    if (1..FIRST_UNPRIVILEGED_PORT).contains(&port) && !privileged() {
        return Err(Refusal::PrivilegedPort(port));
    }
    Ok(())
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
