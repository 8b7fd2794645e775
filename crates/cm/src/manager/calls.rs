//! What the application does with an id, from binding it to disconnecting it.
//!
//! Ports and routes are the host's, so the caller obtains them and records them here.

use std::net::SocketAddr;
use std::time::Instant;

use wire::cm::{
    CommId, Datagram, Ece, IpHeader, Mad, Offer, Path, RejectReason, Req, ServiceId, SidrReq,
    TimeCode,
};
use wire::{Gid, Mtu, Psn};

use super::{Manager, Output};
use crate::connection::{ACK_DELAY, Connection, MAX_RETRIES, RESPONSE_TIME, ack_timeout, padded};
use crate::{
    AddrFailure, ConnectionState, Error, EventKind, Id, IdKey, IdOption, IdState, Port, QpType,
    Result, Route, Terms,
};

const MAX_BACKLOG: u32 = 1024;
/// The most that a three-bit retry count holds.
const MAX_RETRY_COUNT: u8 = 7;
/// Twice the packet lifetime that Linux assumes on RoCE.
const ROUND_TRIP: TimeCode = TimeCode::new(17);

/// What one side brings to a connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Proposal<'a> {
    pub offer: Offer,
    /// For both QPs. Only the active side's counts.
    pub retry_count: u8,
    pub private_data: &'a [u8],
}

impl Proposal<'_> {
    fn offer_with(&self, ece: Ece) -> Offer {
        Offer {
            rnr_retry_count: self.offer.rnr_retry_count.min(MAX_RETRY_COUNT),
            ece,
            ..self.offer
        }
    }
}

impl<D> Manager<D> {
    pub fn set_option(&mut self, key: IdKey, option: IdOption) -> Result<()> {
        self.id_mut(key)?.set_option(option)
    }

    /// For the id's next request or reply.
    pub fn set_ece(&mut self, key: IdKey, ece: Ece) -> Result<()> {
        self.id_mut(key).map(|id| id.ece = ece)
    }

    pub fn write_event(&mut self, key: IdKey, status: i32, argument: u64) -> Result<()> {
        if self.id(key)?.muted {
            return Err(Error::NotAccepted);
        }
        self.report(key, EventKind::User { status, argument });
        Ok(())
    }

    /// Notes that the caller is about to look a name up for the id. One runs at a time.
    pub fn begin_lookup(&mut self, key: IdKey) -> Result<()> {
        match self.id_mut(key)? {
            Id { muted: true, .. } => Err(Error::NotAccepted),
            Id { looking_up: true, .. } => Err(Error::LookingUp),
            id => {
                id.looking_up = true;
                Ok(())
            }
        }
    }

    /// There is no outcome if the look-up could not start. The id may have gone meanwhile.
    pub fn end_lookup(&mut self, key: IdKey, outcome: Option<Result<(), i32>>) {
        if self.id_mut(key).is_ok_and(|id| std::mem::take(&mut id.looking_up)) {
            outcome.into_iter().for_each(|outcome| self.report(key, EventKind::Addrinfo(outcome)));
        }
    }

    /// Records the address and port number that the id holds. A wildcard has no `port`.
    pub fn bind(&mut self, key: IdKey, local: SocketAddr, port: Option<Port<D>>) -> Result<()> {
        let id = self.id_mut(key)?;
        id.require("bind", &[IdState::Idle])?;
        (id.state, id.local, id.port) = (IdState::AddrBound, Some(local), port);
        Ok(())
    }

    /// Starts to take requests. A backlog of zero means the largest.
    pub fn listen(&mut self, key: IdKey, backlog: u32) -> Result<()> {
        let id = self.id_mut(key)?;
        id.require("listen on", &[IdState::AddrBound])?;
        id.state = IdState::Listen;
        id.backlog_room = if backlog == 0 { MAX_BACKLOG } else { backlog.min(MAX_BACKLOG) };
        Ok(())
    }

    /// Takes back [`Self::listen`], when the host has refused to send requests to the id.
    pub fn cancel_listen(&mut self, key: IdKey) {
        if let Some(id) = self.ids.get_mut(&key).filter(|id| id.state == IdState::Listen) {
            id.state = IdState::AddrBound;
        }
    }

    /// Records that `peer`, whose port has `peer_gid`, is reached from `local` on `port`.
    pub fn resolve_addr(
        &mut self,
        key: IdKey,
        (local, port): (SocketAddr, Port<D>),
        (peer, peer_gid): (SocketAddr, Gid),
    ) -> Result<()> {
        let id = self.id_mut(key)?;
        id.require("resolve an address for", &[IdState::AddrBound])?;
        (id.state, id.local, id.port) = (IdState::AddrResolved, Some(local), Some(port));
        (id.peer, id.peer_gid) = (Some(peer), Some(peer_gid));
        self.report(key, EventKind::AddrResolved);
        Ok(())
    }

    /// The id stays bound, so it can try again.
    pub fn fail_addr(&mut self, key: IdKey, failure: AddrFailure) -> Result<()> {
        self.id(key)?.require("resolve an address for", &[IdState::AddrBound])?;
        self.report(key, EventKind::AddrError(failure));
        Ok(())
    }

    pub fn resolve_route(&mut self, key: IdKey) -> Result<()> {
        let id = self.id_mut(key)?;
        id.require("resolve a route for", &[IdState::AddrResolved])?;
        id.route = Some(id.plan_route()?);
        id.state = IdState::RouteResolved;
        self.report(key, EventKind::RouteResolved);
        Ok(())
    }

    pub fn connect(&mut self, key: IdKey, proposal: Proposal<'_>, now: Instant) -> Result<()> {
        let id = self.ids.get_mut(&key).ok_or(Error::NoSuchId)?;
        let (IdState::RouteResolved, Some(local), Some(peer), Some(port), Some(route)) =
            (id.state, id.local, id.peer, &id.port, id.route)
        else {
            return Err(id.refuse("connect"));
        };
        let sender = self.connections.unused_id();
        let service = ServiceId::new(id.space, peer.port());
        let ip_header = IpHeader { source: local, destination: peer.ip() }.encode();
        let message = match id.qp_type {
            QpType::Ud => {
                SidrReq { sender, service, ip_header, private_data: padded(proposal.private_data)? }
                    .into()
            }
            QpType::Rc => Req {
                sender,
                service,
                guid: port.guid,
                offer: proposal.offer_with(id.ece),
                psn: Psn::new(self.random.u32(..)),
                transport: Req::RC,
                retry_count: proposal.retry_count.min(MAX_RETRY_COUNT),
                receiver_response_time: RESPONSE_TIME,
                sender_response_time: RESPONSE_TIME,
                max_cm_retries: MAX_RETRIES,
                mtu: route.mtu,
                path: Path {
                    ack_timeout: ack_timeout(route.path.ack_timeout, ACK_DELAY),
                    ..route.path
                },
                ip_header,
                private_data: padded(proposal.private_data)?,
            }
            .into(),
        };
        id.qpn = Some(proposal.offer.qpn);
        let mad = Mad { transaction: sender.0.into(), message };
        let scope = scope_of(peer).or(scope_of(local)).unwrap_or_default();
        let request =
            Datagram { source: local.ip().into(), destination: peer.ip().into(), scope, mad };
        let (mut connection, step) = Connection::active(sender, port.guid, &request, now);
        connection.owner = Some(key);
        (id.state, id.connection) = (IdState::Connect, Some(sender));
        self.connections.insert(connection, &mut self.outputs);
        self.outputs.extend(step.send.map(Output::Send));
        Ok(())
    }

    /// Answers a request. If the answer cannot be made, the request is rejected, as on Linux.
    pub fn accept(&mut self, key: IdKey, proposal: Proposal<'_>, now: Instant) -> Result<()> {
        let connection = self.connection_of(key, "accept")?;
        let (offer, data) = (proposal.offer_with(self.id(key)?.ece), proposal.private_data);
        match self.try_drive(connection, |connection| connection.accept(offer, data, now)) {
            Ok(()) => self.id_mut(key).map(|id| (id.muted, id.qpn) = (false, Some(offer.qpn))),
            Err(error @ Error::PrivateData { .. }) => {
                self.reject(key, RejectReason::CONSUMER, &[], now).and(Err(error))
            }
            Err(error) => Err(error),
        }
    }

    pub fn reject(
        &mut self,
        key: IdKey,
        reason: RejectReason,
        private_data: &[u8],
        now: Instant,
    ) -> Result<()> {
        let connection = self.connection_of(key, "reject")?;
        self.try_drive(connection, |connection| connection.reject(reason, private_data, now))
    }

    /// Tells the peer that the active side's QP is ready. No event follows on this side.
    pub fn establish(&mut self, key: IdKey) -> Result<()> {
        self.try_drive(self.connection_of(key, "establish")?, Connection::establish)
    }

    /// The passive side's QP has had a packet, so the RTU need not be waited for.
    pub fn notify(&mut self, key: IdKey, now: Instant) -> Result<()> {
        self.try_drive(self.connection_of(key, "notify")?, |connection| connection.notify(now))
    }

    pub fn disconnect(&mut self, key: IdKey, now: Instant) -> Result<()> {
        self.try_drive(self.connection_of(key, "disconnect")?, |connection| {
            Ok(connection.disconnect(now))
        })
    }

    /// The state of the id's connection, if it has begun one, and the terms for its QP so far.
    pub fn connection(&self, key: IdKey) -> Option<(ConnectionState, Terms)> {
        let id = self.ids.get(&key)?;
        let connection = self.connections.get(id.connection?)?;
        let ack_timeout = id.options.ack_timeout.unwrap_or(connection.terms.ack_timeout);
        Some((connection.state(), Terms { ack_timeout, ..connection.terms }))
    }

    /// The terms so far. Refuses `action` unless the id's connection is in one of `states`.
    pub fn terms_in(
        &self,
        key: IdKey,
        action: &'static str,
        states: &[ConnectionState],
    ) -> Result<Terms> {
        let (state, terms) = self.connection(key).ok_or(self.id(key)?.refuse(action))?;
        if states.contains(&state) {
            Ok(terms)
        } else {
            Err(Error::ConnectionState { action, state })
        }
    }

    fn connection_of(&self, key: IdKey, action: &'static str) -> Result<CommId> {
        let id = self.id(key)?;
        id.connection.ok_or(id.refuse(action))
    }
}

fn scope_of(address: SocketAddr) -> Option<u32> {
    match address {
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() => Some(v6.scope_id()),
        _ => None,
    }
}

impl<D> Id<D> {
    /// On RoCE a route follows from the two addresses, with nobody to ask.
    pub(super) fn plan_route(&self) -> Result<Route> {
        let (Some(local), Some(peer), Some(port), Some(destination)) =
            (self.local, self.peer, &self.port, self.peer_gid)
        else {
            return Err(self.refuse("resolve a route for"));
        };
        let flow_label = (u32::from(local.port()) * 31 + u32::from(peer.port())) & 0xf_ffff;
        let path = Path {
            source: port.gid,
            destination,
            flow_label,
            traffic_class: self.options.traffic_class,
            hop_limit: port.hop_limit,
            ack_timeout: self.options.ack_timeout.unwrap_or(ROUND_TRIP),
        };
        Ok(Route {
            path,
            mtu: Mtu::for_interface(port.interface_mtu).ok_or(Error::Mtu(port.interface_mtu))?,
        })
    }
}
