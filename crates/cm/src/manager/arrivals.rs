//! Messages from peers: finding their connection, or making one for a new request.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::time::Instant;

use wire::cm::{
    Addressee, CommId, Datagram, Denial, EndKey, Ids, Message, Path, Rej, RejectReason, Req,
    Subject,
};
use wire::{Gid, Psn};

use super::{Manager, Output};
use crate::connection::{Connection, PeerQp};
use crate::{
    ConnectionState, Event, EventKind, Id, IdKey, IdState, PeerOffer, Port, QpType, Route,
};

#[derive(Clone, Debug)]
pub struct Arrival {
    pub datagram: Datagram,
    /// For a request, the id that holds the port and address that it asks for.
    pub listener: Option<IdKey>,
    /// Whether it comes from this host.
    pub local: bool,
}

impl<D> Manager<D> {
    /// Takes in a message. `locate` finds the port of a new request's destination address.
    pub fn receive(
        &mut self,
        arrival: Arrival,
        locate: impl FnOnce(SocketAddr) -> Option<Port<D>>,
        now: Instant,
    ) {
        let datagram = &arrival.datagram;
        let known = self.connections.find(datagram);
        let state = known.and_then(|id| self.connections.get(id)).map(Connection::state);
        let is_news = matches!(
            (&datagram.mad.message, state),
            (Message::Req(_), None) | (Message::Rep(_), Some(ConnectionState::ReqSent))
        );
        let answer = if is_news && let Some(rejection) = self.expose_stale(datagram, known, now) {
            Some(rejection)
        } else if let Some(id) = known {
            self.drive(id, |connection| connection.receive(datagram, now));
            None
        } else if let Addressee::Passive(key) = datagram.addressee() {
            self.take_request(key, &arrival, locate)
                .err()
                .flatten()
                .and_then(|denial| datagram.deny(denial))
        } else {
            datagram.deny(Denial::NoService)
        };
        self.outputs.extend(answer.map(Output::Send));

        // Whoever routes a request stands ready to reject it for us, until told otherwise.
        if let (Addressee::Passive(key), Some(_)) = (datagram.addressee(), datagram.request()) {
            let end = self.connections.find(datagram).and_then(|id| self.connections.get(id));
            if end.and_then(Connection::farewell).is_none() {
                self.outputs.push(Output::OnExitMessage(key, None));
            }
        }
    }

    /// Ends the connections to peers that died unannounced, given by their address and id.
    pub fn lose_peers(&mut self, is_dead: impl Fn(Gid, CommId) -> bool, now: Instant) {
        for id in self.connections.with_peer(is_dead) {
            self.drive(id, |connection| connection.lose_peer(now));
        }
    }

    /// A QP has one connection. If the peer offers one that we believe connected, one of us has
    /// missed a disconnect: this ends the old connection, and returns the rejection of the new.
    fn expose_stale(
        &mut self,
        datagram: &Datagram,
        known: Option<CommId>,
        now: Instant,
    ) -> Option<Datagram> {
        let (guid, qpn, ids, subject) = match &datagram.mad.message {
            Message::Req(req) => (
                req.guid,
                req.offer.qpn,
                Ids { sender: CommId::UNKNOWN, receiver: req.sender },
                Subject::Req,
            ),
            Message::Rep(rep) => (rep.guid, rep.offer.qpn, rep.ids.reversed(), Subject::Rep),
            _ => return None,
        };
        // A reply stays rejected when the old connection has gone, since its sender has given up.
        let end = known.and_then(|id| self.connections.get(id));
        if !end.is_some_and(|end| end.has_spurned(ids.receiver)) {
            let old =
                self.connections.connected_to(PeerQp { address: datagram.source, guid, qpn })?;
            if self.connections.get(old)?.state() == ConnectionState::Established {
                self.drive(old, |connection| connection.disconnect(now));
            }
            if let Some(id) = known {
                self.connections.update(id, &mut self.outputs, |end| end.spurn(ids.receiver));
            }
        }
        Some(datagram.answer(Rej {
            ids,
            subject,
            reason: RejectReason::STALE_CONNECTION,
            ..Rej::default()
        }))
    }

    /// Makes the id and the event for a request. An error without a denial drops the message.
    fn take_request(
        &mut self,
        key: EndKey,
        arrival: &Arrival,
        locate: impl FnOnce(SocketAddr) -> Option<Port<D>>,
    ) -> Result<(), Option<Denial>> {
        let datagram = &arrival.datagram;
        let (service, header) = datagram.request().ok_or(None)?;
        let listener_key = arrival.listener.ok_or(Denial::NoService)?;
        let listener = self.ids.get_mut(&listener_key).filter(|id| id.state == IdState::Listen);
        let listener = listener.ok_or(Denial::NoService)?;
        let (header, (_, port_number)) = header.zip(service.port()).ok_or(Denial::Declined)?;

        let (req, private_data) = match (&datagram.mad.message, listener.qp_type) {
            (Message::Req(req @ Req { transport: Req::RC, .. }), QpType::Rc) => {
                (Some(req), &req.private_data.0[..])
            }
            (Message::SidrReq(req), QpType::Ud) => (None, &req.private_data.0[..]),
            _ => return Err(Some(Denial::Declined)),
        };
        // The backlog protects us from other hosts. A dropped REQ is sent again in a few seconds,
        // a wait that a process of our own user is spared.
        if listener.backlog_room == 0 && !arrival.local {
            return Err(req.is_none().then_some(Denial::Declined));
        }

        let scoped = |ip, port| match ip {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                SocketAddrV6::new(ip, port, 0, datagram.scope).into()
            }
            _ => SocketAddr::new(ip, port),
        };
        let local = scoped(header.destination, port_number);
        let port = locate(local).ok_or(Denial::Declined)?;
        let (guid, source) = (port.guid, port.gid);
        // Processes with different devices may give a loopback address different GIDs.
        if !arrival.local && req.is_some_and(|req| req.path.destination != source) {
            return Err(Some(Denial::WrongGid));
        }
        let mut child = Id {
            state: IdState::Connect,
            options: listener.options,
            local: Some(local),
            peer: Some(scoped(header.source.ip(), header.source.port())),
            port: Some(port),
            peer_gid: Some(req.map_or(datagram.source, |req| req.path.source)),
            muted: true,
            ..Id::new(listener.channel, listener.space, listener.qp_type)
        };
        child.route = Some(match req {
            Some(req) => Route {
                path: Path { source, destination: req.path.source, ..req.path },
                mtu: req.mtu,
            },
            None => child.plan_route().map_err(|_| Denial::Declined)?,
        });

        let comm_id = self.connections.unused_id();
        child.connection = Some(comm_id);
        let id = self.add(child);
        let mut connection =
            Connection::passive(comm_id, key, guid, datagram, Psn::new(self.random.u32(..)));
        connection.owner = Some(id);
        self.connections.insert(connection, &mut self.outputs);

        let offer = req.map(|req| PeerOffer { offer: req.offer, retry_count: req.retry_count });
        let kind = EventKind::ConnectRequest(offer);
        let event =
            Event { id, listener: Some(listener_key), kind, private_data: private_data.to_vec() };
        let listener = self.ids.get_mut(&listener_key).expect("it was found above");
        if listener.backlog_room == 0 {
            listener.overflow.push_back(event);
        } else {
            listener.backlog_room -= 1;
            self.enqueue(event);
        }
        Ok(())
    }
}
