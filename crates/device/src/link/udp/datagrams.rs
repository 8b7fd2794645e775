//! UD on the wire.

use std::time::Instant;

use os::clock;
use os::udp::Addressing;
use progress::tuning::FULL_SOCKET_PAUSE;
use queue::{Destination, LastPacket, Origin, QueuePair};
use transport::roce::{self, DropCause, Pace, PacketLink};
use transport::{Datagram, Outbound, Unsent};
use wire::packet::{Body, Header};
use wire::{Grh, Mtu, Psn};

use super::{UdpLink, addressing};
use crate::diag::say;
use crate::link::interface::QpPort;
use crate::services::Services;

/// One UD QP's packets.
#[derive(Default)]
pub(crate) struct DatagramSender {
    sent: u32,
    pace: Pace,
}

impl DatagramSender {
    /// After `Full`, try again at `resumption`.
    pub fn send(
        &mut self,
        link: &UdpLink,
        (datagram, first_psn): (&Datagram, Psn),
        payload: &impl Outbound,
        mtu: Mtu,
        resumption: &mut Option<Instant>,
    ) -> Result<(), Unsent> {
        let (Destination { path, qpn, .. }, now) = (&datagram.destination, clock::now());
        if self.pace.allowance(now) == 0 {
            *resumption = Some(self.pace.resumption(now));
            return Err(Unsent::Full);
        }
        let socket = link.socket_for(path, *qpn).map_err(|error| {
            say(format_args!(
                "a datagram for {} is lost: no socket: {error}",
                path.vector.destination
            ));
            Unsent::Unreachable
        })?;
        let (way, header) =
            (addressing(path), roce::datagram_header(datagram, first_psn + self.sent));
        let carrier = socket.carrier(&way);
        let mut batch = socket.batch(&way, &carrier);
        let sent = batch.send(&header, payload);
        batch.finish(&link.services.timers);
        if sent == Err(Unsent::Full) {
            *resumption = Some(now + FULL_SOCKET_PAUSE);
        } else {
            self.pace.spend(roce::wire_bytes(payload.size(), mtu), now);
            self.sent = self.sent.wrapping_add(1);
        }
        sent
    }
}

pub(super) fn receive(
    services: &Services,
    (qp, port): (&mut QueuePair, &QpPort),
    way: &Addressing,
    (header, payload): (Header, &[u8]),
) -> Result<(), DropCause> {
    // UD is paced anyway.
    if header.body == Body::Cnp {
        return Ok(());
    }
    let Body::Datagram { qkey, source, end } = header.body else { return Err(DropCause::Opcode) };
    let (host, destination) = (services.host.get(), way.destination.into());
    let is_ours =
        host.interface(port.interface).is_some_and(|it| it.gid_index(destination).is_some());
    match () {
        () if !qp.state().receives() => return Err(DropCause::NotReady),
        () if !is_ours && !destination.is_multicast() => return Err(DropCause::Address),
        () if payload.len() > port.mtu.bytes() as usize => return Err(DropCause::Length),
        () => {}
    }
    let grh = Grh {
        source: way.source.into(),
        destination,
        traffic_class: way.traffic_class,
        flow_label: way.flow_label,
        hop_limit: way.hop_limit,
        payload_len: Grh::datagram_len(payload.len() as u32, end.is_some()),
    };
    let origin = Origin::over_ip(source, way.source.is_ipv4());
    let last_packet = LastPacket { imm_or_inv: end, solicited: header.solicited };
    match qp.receive_datagram(&grh.encode(), payload, qkey, origin, last_packet, &services.memory) {
        true => Ok(()),
        false if qkey != qp.attributes().qkey => Err(DropCause::Qkey),
        false => Err(DropCause::NoReceive),
    }
}
