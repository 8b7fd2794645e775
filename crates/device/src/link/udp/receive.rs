//! Checking the packets of one read, and handing them to their QPs.

use std::time::Duration;

use control::MulticastGroup;
use os::udp::{Addressing, Received};
use progress::Work;
use queue::QpType;
use transport::roce::DropCause;
use wire::Qpn;
use wire::packet::{self, Body, Carrier, Header};

use super::{Acks, Connection, datagrams, hosts};
use crate::diag::count_drop;
use crate::link::groups::Groups;
use crate::link::interface::{LockedQp, Qps, Then};
use crate::services::Services;

type Packet<'a> = (Header, &'a [u8]);

pub(super) struct Dispatch<'a, Q> {
    pub services: &'a Services,
    pub groups: &'a Groups,
    pub qps: &'a Q,
    /// The packets were in the socket when it overflowed. Their senders must slow down, and not
    /// only those who found it full.
    pub is_congested: bool,
    pub acks: Acks,
}

/// What one read of the socket has brought.
#[derive(Clone, Copy, Default)]
pub(super) struct Handled {
    pub work: Work,
    /// The receiver of a SEND must poll. The target of a WRITE may be watching its memory instead.
    pub has_send: bool,
    /// The QP of the last packet, if more of that message must follow.
    pub unfinished: Option<Qpn>,
}

/// The QPs that may have delayed an ACK.
pub(super) type Owing = Vec<Qpn>;

impl<Q: Qps<Connection>> Dispatch<'_, Q> {
    pub fn packets(&self, received: &Received, bytes: &[u8], owing: &mut Owing) -> Handled {
        let (way, count) = (&received.way, bytes.len().div_ceil(received.segment.max(1)));
        let work = Work::socket_call(count as u32, bytes.len() as u32);
        let mut handled = Handled { work, ..Handled::default() };
        // The address is for what was queued before the kernel began to empty such datagrams.
        let is_foreign =
            || bytes.is_empty() || self.services.host.get().owner(way.source.into()).is_none();
        if self.services.settings.local && is_foreign() {
            count_drop(DropCause::OtherHost, way.source);
            return handled;
        }
        if bytes.is_empty() {
            count_drop(DropCause::Truncated, way.source);
            return handled;
        }
        let (carrier, mut next_id) =
            (Carrier::new(way.source, received.source_port, way.destination), 0);
        let checked = |packet| {
            check(packet, &carrier, &mut next_id).map_err(|it| count_drop(it, way.source)).ok()
        };
        let mut packets = bytes.chunks(received.segment).filter_map(checked).peekable();
        if way.destination.is_multicast() {
            packets.for_each(|packet| self.multicast(way, packet, owing));
            return Handled { has_send: true, ..handled };
        }
        while let Some(mut first) = packets.next() {
            handled.has_send |= matches!(first.0.body, Body::Send { .. } | Body::Datagram { .. });
            // An ACK that waited for an answer is older than that answer.
            let is_ack = |(header, _): &Packet| matches!(header.body, Body::Ack(_));
            let qpn = first.0.destination;
            let mut second = packets.next_if(|(header, _)| header.destination == qpn);
            if let Some(second) =
                second.as_mut().filter(|it| is_ack(it) && !first.0.body.is_response())
            {
                std::mem::swap(&mut first, second);
            }
            let rest =
                std::iter::from_fn(|| packets.next_if(|(header, _)| header.destination == qpn));
            let run = std::iter::once(first).chain(second).chain(rest).inspect(|(header, _)| {
                let goes_on = matches!(
                    header.body,
                    Body::Send { end: None, .. } | Body::Write { end: None, .. }
                );
                handled.unfinished = goes_on.then_some(qpn);
            });
            let work = self.run_of_packets(qpn, way, run, owing);
            handled.work += work;
        }
        handled
    }

    #[inline]
    fn run_of_packets<'a>(
        &self,
        qpn: Qpn,
        way: &Addressing,
        mut packets: impl Iterator<Item = Packet<'a>>,
        owing: &mut Owing,
    ) -> Work {
        let (mut work, mut due_host, mut cause) = (Work::NONE, None, Some(DropCause::UnknownQp));
        self.qps.with(qpn, |LockedQp { qp, connection, port, .. }| {
            cause = None;
            match connection {
                _ if !port.is_up()
                    || self.services.host.is_partitioned(port.interface, way.source.into()) => {}
                Some(connection) if connection.expects(way) => {
                    let way = &if self.is_congested { way.with_congestion_mark() } else { *way };
                    (work, due_host) =
                        connection.on_packets(self.services, qp, way, &mut packets, self.acks);
                    if connection.list_delayed_ack() {
                        owing.push(qpn);
                    }
                }
                _ if qp.config().qp_type == QpType::Ud => {
                    let refused = packets.by_ref().filter_map(|it| {
                        datagrams::receive(self.services, (qp, port), way, it).err()
                    });
                    refused.for_each(|cause| count_drop(cause, way.source));
                }
                None if !qp.state().receives() => cause = Some(DropCause::NotReady),
                _ => cause = Some(DropCause::Address),
            }
            Then::DeliverCompletions
        });
        packets.filter_map(|_| cause).for_each(|cause| count_drop(cause, way.source));
        work + due_host.map_or(Work::NONE, |host| hosts::serve(self.services, self.qps, &host))
    }

    fn multicast(&self, way: &Addressing, packet: Packet, owing: &mut Owing) {
        let qps = self
            .groups
            .attached_to(MulticastGroup { interface: way.interface, gid: way.destination.into() });
        if qps.is_empty() || packet.0.destination != Qpn::MULTICAST {
            return count_drop(DropCause::UnknownQp, way.source);
        }
        for qpn in &*qps {
            self.run_of_packets(*qpn, way, std::iter::once(packet), owing);
        }
    }

    pub fn report_overflow(&self, qpn: Qpn) {
        self.qps.with(qpn, |LockedQp { qp, connection, .. }| {
            connection.into_iter().for_each(|it| it.on_overflow(self.services, qp));
            Then::DeliverCompletions
        });
    }

    /// Sends the ACKs that have been delayed for `age`.
    pub fn send_delayed_acks(&self, owing: &mut Owing, age: Duration) {
        owing.retain(|&qpn| {
            let mut is_sent = true;
            self.qps.with(qpn, |LockedQp { qp, connection, .. }| {
                is_sent = connection.is_none_or(|it| it.send_delayed_ack(self.services, qp, age));
                Then::DeliverCompletions
            });
            !is_sent
        });
    }
}

#[inline]
fn check<'a>(
    packet: &'a [u8],
    carrier: &Carrier,
    next_id: &mut u16,
) -> Result<Packet<'a>, DropCause> {
    let decoded = packet::decode(packet);
    if decoded != Err(packet::Malformed::Truncated) {
        *next_id = carrier.verify(packet, *next_id).ok_or(DropCause::Icrc)?.wrapping_add(1);
    }
    let (header, payload) = decoded?;
    header.is_in_default_partition().then_some((header, payload)).ok_or(DropCause::Pkey)
}
