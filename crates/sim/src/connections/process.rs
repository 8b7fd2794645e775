//! A process with a connection manager, and an application that does all that one may.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Instant;

use cm::{
    Arrival, ChannelKey, ConnectionState, Event, EventKind, IdKey, Manager, Port, Proposal, QpType,
};
use fastrand::Rng;
use wire::cm::{Datagram, Message, Offer, PortSpace, RejectReason};
use wire::{Qpn, Slot};

const SERVICE_PORT: u16 = 7;

/// What the application may do next with an id.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    Accept,
    Reject,
    Establish,
    Notify,
    Disconnect,
    Destroy,
}

/// What the application knows of one of its ids.
#[derive(Debug, Default)]
pub struct End {
    /// The id at the other end, which the private data names.
    pub peer: Option<IdKey>,
    /// Whether it has connected or accepted, and is yet to hear how that ended.
    pub awaits_outcome: bool,
    heard: Vec<EventKind>,
}

pub struct Process {
    pub cm: Manager<Rc<()>>,
    pub ends: BTreeMap<IdKey, End>,
    /// Each id that is bound to the device holds a reference.
    device: Rc<()>,
    address: IpAddr,
    channel: ChannelKey,
    listeners: [IdKey; 2],
}

fn space_of(qp_type: QpType) -> PortSpace {
    match qp_type {
        QpType::Rc => PortSpace::Tcp,
        QpType::Ud => PortSpace::Udp,
    }
}

fn port(device: &Rc<()>, address: IpAddr) -> Port<Rc<()>> {
    let gid = wire::Gid::from(address);
    Port { device: device.clone(), guid: gid.0[15].into(), gid, interface_mtu: 1500, hop_limit: 64 }
}

/// Now and then it offers a QP that may be connected already.
fn propose<'a>(rng: &mut Rng, id: IdKey, private_data: &'a [u8]) -> Proposal<'a> {
    let qpn = Qpn::new(if rng.f32() < 0.1 { 1 } else { id.0 as u32 });
    Proposal { offer: Offer { qpn, ..Offer::default() }, retry_count: 7, private_data }
}

impl Process {
    pub fn new(rng: &mut Rng, address: IpAddr) -> Self {
        let mut cm = Manager::new(Slot::new(1).unwrap(), rng.u64(..));
        let channel = cm.create_channel();
        let listeners = [QpType::Rc, QpType::Ud].map(|qp_type| {
            let id = cm.create_id(channel, space_of(qp_type), qp_type).unwrap();
            cm.bind(id, (address, SERVICE_PORT).into(), None).unwrap();
            cm.listen(id, rng.u32(..3)).unwrap();
            id
        });
        Self { cm, ends: BTreeMap::new(), device: Rc::default(), address, channel, listeners }
    }

    pub fn connect(&mut self, rng: &mut Rng, peer: IpAddr, now: Instant) -> IdKey {
        let qp_type = if rng.f32() < 0.2 { QpType::Ud } else { QpType::Rc };
        let id = self.cm.create_id(self.channel, space_of(qp_type), qp_type).unwrap();
        let local = SocketAddr::new(self.address, 40000 + id.0 as u16);
        let near = (local, port(&self.device, self.address));
        self.cm.bind(id, local, None).unwrap();
        self.cm.resolve_addr(id, near, ((peer, SERVICE_PORT).into(), peer.into())).unwrap();
        self.cm.resolve_route(id).unwrap();
        self.cm.connect(id, propose(rng, id, &id.0.to_le_bytes()), now).unwrap();
        self.ends.insert(id, End { awaits_outcome: true, ..End::default() });
        id
    }

    pub fn receive(&mut self, datagram: Datagram, now: Instant) {
        let is_lookup = matches!(datagram.mad.message, Message::SidrReq(_));
        let listener = Some(self.listeners[usize::from(is_lookup)]);
        let locate = |address: SocketAddr| Some(port(&self.device, address.ip()));
        self.cm.receive(Arrival { datagram, listener, local: false }, locate, now);
    }

    /// Takes the next event, and checks that it may follow the earlier ones of its id.
    pub fn fetch(&mut self) -> Option<Event> {
        let (event, receipt) = self.cm.fetch(self.channel)?;
        self.cm.acknowledge(receipt);
        if event.listener.is_some() {
            self.ends.insert(event.id, End::default());
        }
        let end = self.ends.get_mut(&event.id).expect("a destroyed id has no events");
        let last = end.heard.last().copied();
        assert!(may_follow(last, event.kind), "{:?} after {:?}", event.kind, end.heard);
        end.heard.push(event.kind);
        match event.kind {
            EventKind::ConnectRequest(_) | EventKind::ConnectResponse(_) => {
                let name = event.private_data.first_chunk().unwrap();
                end.peer = Some(IdKey(u64::from_le_bytes(*name)));
            }
            EventKind::Found { .. }
            | EventKind::Unreachable(_)
            | EventKind::Rejected(_)
            | EventKind::Disconnected { .. } => end.awaits_outcome = false,
            _ => {}
        }
        Some(event)
    }

    /// The connection may have moved on since the application made up its mind.
    pub fn call(&mut self, rng: &mut Rng, id: IdKey, call: Call, now: Instant) {
        let before = self.cm.connection(id);
        let Some(end) = self.ends.get_mut(&id) else { return };
        let result = match call {
            Call::Accept => self.cm.accept(id, propose(rng, id, &id.0.to_le_bytes()), now),
            Call::Reject => self.cm.reject(id, RejectReason::CONSUMER, &[], now),
            Call::Establish => self.cm.establish(id),
            Call::Notify => self.cm.notify(id, now),
            Call::Disconnect => self.cm.disconnect(id, now),
            Call::Destroy => {
                self.cm.destroy_id(id, now);
                return drop(self.ends.remove(&id));
            }
        };
        match (result, call) {
            (Err(_), _) => assert_eq!(self.cm.connection(id), before, "a refused {call:?}"),
            (Ok(()), Call::Accept) => {
                end.awaits_outcome = self.cm.id(id).unwrap().qp_type == QpType::Rc
            }
            (Ok(()), Call::Reject) => end.awaits_outcome = false,
            _ => {}
        }
    }

    pub fn state(&self, id: IdKey) -> Option<ConnectionState> {
        self.cm.connection(id).map(|(state, _)| state)
    }

    pub fn close(&mut self, now: Instant) {
        self.cm.destroy_channel(self.channel, now);
        self.ends.clear();
    }

    pub fn holds_nothing(&self) -> bool {
        self.cm.is_empty() && Rc::strong_count(&self.device) == 1
    }
}

/// The orders in which an id's events can come.
fn may_follow(last: Option<EventKind>, next: EventKind) -> bool {
    use EventKind::*;

    matches!(
        (last, next),
        (None, AddrResolved | ConnectRequest(_))
            | (Some(AddrResolved), RouteResolved)
            | (Some(RouteResolved), ConnectResponse(_) | Found { .. })
            | (Some(RouteResolved | ConnectRequest(_)), Unreachable(_) | Rejected(_))
            | (Some(ConnectRequest(_)), Established | Disconnected { .. })
            | (Some(ConnectResponse(_) | Established), Rejected(_) | Disconnected { .. })
            | (Some(Disconnected { .. }), TimewaitExit)
    )
}
