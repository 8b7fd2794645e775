//! Binding an id to an address and a port, and finding the way to a peer.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cm::{AddrFailure, IdOption, IdState, Port};
use control::{CmAction, Host, LinkChoice, PortClaim, PortHolder};
use os::route::Route;
use rustix::thread::CapabilitySet;
use wire::Gid;

use super::id::Local;
use super::{Id, Location, Refusal, Service};
use crate::cm_agent::locate;
use crate::engine::Engine;
use crate::{Error, Result, say};

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// A port that the broker has granted, or may yet grant. Dropping it frees the port.
pub(super) struct Lease {
    service: Service,
    holder: PortHolder,
    claim: PortClaim,
}

impl Lease {
    /// Asks for `claim` in place of the current one, which stands if that is refused.
    fn claim(&mut self, claim: PortClaim) -> Result<()> {
        self.claim = self.service.engine()?.services.client.claim_port(self.holder, claim)?;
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
            engine.services.client.submit(&[CmAction::Port(self.holder, claim)]);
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
        let (mut source, route) = find_way(&engine.services.host.get(), chosen, peer)?;
        source.set_port(wanted.port());
        let ends = find_ends(engine, source, peer, route);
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
            Error::Cm(Refusal::NoLink(_) | Refusal::PortDown(_) | Refusal::Partitioned(_)) => {
                AddrFailure::NoLink
            }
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
        let port = (!address.ip().is_unspecified())
            .then(|| locate(&engine.services, address))
            .transpose()?;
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
    let host = engine.services.host.get();
    engine
        .services
        .devices()
        .iter()
        .any(|it| host.interface(it.interface).is_some_and(|it| !it.loopback))
}

/// Opens the RoCEv2 port if packets may come for a listener. Local requests do not need it.
fn open_port_for_listener(engine: &Engine, address: IpAddr) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);

    let is_public = !engine.services.settings.local
        && !address.to_canonical().is_loopback()
        && has_device_beyond_loopback(engine);
    if (is_public || engine.services.settings.link == LinkChoice::Udp)
        && let Err(error) = engine.links.udp.open_port()
        && !HAS_WARNED.swap(true, Relaxed)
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

/// Our port and the peer's GID. An error here is for the id's event, and does not fail the call.
fn find_ends(
    engine: &Engine,
    source: SocketAddr,
    peer: SocketAddr,
    route: Option<Route>,
) -> Result<(Port<Location>, Gid)> {
    let (mut port, view) = (locate(&engine.services, source)?, engine.services.host.aim_view());
    if view.is_partitioned_at(source.ip().into(), peer.ip().into()) {
        return Err(Refusal::Partitioned(peer.ip()).into());
    }
    if view.is_down_at(source.ip().into()) {
        return Err(Refusal::PortDown(source.ip()).into());
    }
    if let Some(Route { mtu, hop_limit, .. }) = route {
        (port.interface_mtu, port.hop_limit) = (port.interface_mtu.min(mtu), hop_limit);
    }
    Ok((port, peer_gid(engine, peer)?))
}

fn peer_gid(engine: &Engine, peer: SocketAddr) -> Result<Gid> {
    if peer.ip().to_canonical().is_loopback() {
        return Ok(locate(&engine.services, peer)?.gid);
    }
    let gid = Gid::from(peer.ip());
    if engine.services.settings.local
        && !gid.is_multicast()
        && engine.services.host.get().owner(gid).is_none()
    {
        return Err(Refusal::NoLink(peer.ip()).into());
    }
    Ok(gid)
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
