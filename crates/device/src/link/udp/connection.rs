//! An RC, UC or XRC QP on the wire.

use std::sync::Arc;
use std::time::{Duration, Instant};

use control::records::OwedAck;
use os::clock;
use os::udp::Addressing;
use progress::Work;
use progress::tuning::MOST_UNACKNOWLEDGED;
use queue::{AckTimeout, Memory, QueuePair};
use rustix::io::Errno;
use transport::roce::{self, Surroundings};
use transport::{Requester, Responder};
use wire::packet::{Body, Carrier, Header};

use super::Acks;
use super::hosts::{self, SharedHost};
use super::tx_pool::TxLease;
use super::tx_socket::Batch;
use crate::diag::count_drop;
use crate::link::interface::{self, QpPort};
use crate::link::stream::Stream;
use crate::memory::AppMemory;
use crate::schedule::{SystemClock, Task};
use crate::services::Services;

type World<'a, 'b> = Surroundings<'a, Batch<'b>, AppMemory, SystemClock>;

pub(crate) struct Connection {
    protocol: roce::Connection,
    socket: Arc<TxLease>,
    host: SharedHost,
    way: Addressing,
    carrier: Carrier,
    /// Since when an ACK has waited for an answer to travel with, and for how many packets.
    delayed_ack: Option<(Instant, u32)>,
    /// Lets the broker send an ACK for us, if we die. Without it, none is delayed.
    owed_ack: Option<OwedAck>,
    /// Whether the receiving socket knows that we may have one.
    is_listed: bool,
    /// Whether QPs were waiting for the host's window after our last step.
    takes_turns: bool,
    pub port_is_up: bool,
}

/// What came of a step of the protocol.
#[must_use]
struct Step {
    work: Work,
    /// Other QPs may send to the host now. Our QP's lock keeps us from serving them here.
    others_are_due: bool,
}

impl Connection {
    pub(super) fn new(
        services: &Services,
        qp: &QueuePair,
        way: Addressing,
        socket: Arc<TxLease>,
        host: SharedHost,
    ) -> Self {
        let (protocol, carrier) = (roce::Connection::new(qp), socket.carrier(&way));
        let (peer, is_xrc) = (qp.attributes().destination, qp.config().qp_type.is_xrc());
        let owed_ack = OwedAck::new(&services.reporter.record_file, &way, peer, is_xrc).ok();
        Self {
            protocol,
            socket,
            host,
            way,
            carrier,
            delayed_ack: None,
            owed_ack,
            is_listed: false,
            takes_turns: false,
            port_is_up: true,
        }
    }

    pub(super) fn goes_to(&self, host: &SharedHost) -> bool {
        Arc::ptr_eq(&self.host, host)
    }

    pub(super) fn expects(&self, way: &Addressing) -> bool {
        (way.source, way.destination) == (self.way.destination, self.way.source)
    }

    #[inline]
    pub fn may_gather(&self, qp: &QueuePair) -> bool {
        self.protocol.may_gather(qp)
    }

    /// Does `work`, and sends its packets.
    #[inline]
    fn step(
        &mut self,
        services: &Services,
        work: impl FnOnce(&mut roce::Connection, Option<&OwedAck>, &mut World),
    ) -> Step {
        let host = &mut *self.host.lock();
        let mut link = self.socket.batch(&self.way, &self.carrier);
        link.port_is_up = self.port_is_up;
        work(
            &mut self.protocol,
            self.owed_ack.as_ref(),
            &mut Surroundings {
                link: &mut link,
                host,
                memory: &services.memory,
                clock: &SystemClock,
            },
        );
        let work = link.finish(&services.timers);
        if !self.protocol.responder.owes_acknowledgement() {
            self.delayed_ack = None;
        }
        note_owed_ack(&self.protocol, self.owed_ack.as_ref());
        self.takes_turns = host.is_contended();
        Step { work, others_are_due: hosts::set_alarm(services, host) }
    }

    /// Does `work` and acknowledges, and leaves the other QPs' turns to the run queue.
    #[inline]
    fn act(
        &mut self,
        services: &Services,
        qp: &mut QueuePair,
        work: impl FnOnce(&mut roce::Connection, &mut QueuePair, &mut World),
    ) -> Work {
        let step = self.step(services, |protocol, _, world| {
            work(protocol, qp, world);
            protocol.acknowledge(qp, world);
        });
        if step.others_are_due {
            services.tasks.push(Task::ServeHosts, &services.timers);
        }
        step.work
    }

    /// The caller goes on serving the host afterwards.
    pub(super) fn take_turn(&mut self, services: &Services, qp: &mut QueuePair) -> Work {
        self.step(services, |protocol, _, world| protocol.take_turn(qp, world)).work
    }

    /// Returns the work, and the host if other QPs are due for it.
    #[inline]
    pub(super) fn on_packets<'a>(
        &mut self,
        services: &Services,
        qp: &mut QueuePair,
        way: &Addressing,
        packets: impl Iterator<Item = (Header, &'a [u8])>,
        acks: Acks,
    ) -> (Work, Option<SharedHost>) {
        let (source, mut count) =
            (self.way.destination, self.delayed_ack.map_or(0, |(_, count)| count));
        let step = self.step(services, |protocol, owed_ack, world| {
            let before = protocol.responder.expected_psn();
            let (mut has_responses, mut has_data) = (false, false);
            for (header, payload) in packets {
                has_responses |= header.body.is_response();
                has_data |= !payload.is_empty();
                // The target of a WRITE may exit as soon as it sees the last byte.
                let ends_write =
                    matches!(header.body, Body::Write { reliable: true, end: Some(_), .. })
                        && header.psn == protocol.responder.expected_psn();
                if let Some(owed_ack) = owed_ack.filter(|_| ends_write) {
                    owed_ack.set(Some((header.psn, protocol.msn().wrapping_add(1))));
                }
                if let Err(cause) = protocol.on_packet(qp, &header, payload, world) {
                    count_drop(cause, source);
                }
                if ends_write && header.psn == protocol.responder.expected_psn() {
                    note_owed_ack(protocol, owed_ack);
                }
            }
            services.memory.finish_writes();
            if has_data && way.has_met_congestion() {
                protocol.on_congestion_mark(qp, world);
            }
            if has_responses || !qp.state().receives() {
                protocol.transmit(qp, world);
            }
            // Only the end of a new message gives the application something to answer.
            let new = protocol.responder.expected_psn() - before;
            count += new;
            let answerable =
                new > 0 && qp.arriving_write().is_none() && count < MOST_UNACKNOWLEDGED;
            let may_delay_ack =
                acks == Acks::MayWait || acks == Acks::MayWaitInPingPong && has_responses;
            if !(may_delay_ack && answerable && owed_ack.is_some()) || world.link.has_packets() {
                protocol.acknowledge(qp, world);
            }
        });
        if self.protocol.responder.owes_acknowledgement() {
            self.delayed_ack =
                Some((self.delayed_ack.map_or_else(clock::now, |(since, _)| since), count));
        }
        (step.work, step.others_are_due.then(|| self.host.clone()))
    }

    pub(super) fn on_overflow(&mut self, services: &Services, qp: &mut QueuePair) {
        self.act(services, qp, |protocol, qp, _| protocol.on_overflow(qp));
    }

    /// Whether an ACK is delayed that the receiving socket has not been told of. The caller tells it.
    #[inline]
    pub(super) fn list_delayed_ack(&mut self) -> bool {
        self.delayed_ack.is_some() && !std::mem::replace(&mut self.is_listed, true)
    }

    /// Sends an ACK that has been delayed for `age`. Returns whether none is left.
    pub(super) fn send_delayed_ack(
        &mut self,
        services: &Services,
        qp: &mut QueuePair,
        age: Duration,
    ) -> bool {
        match self.delayed_ack {
            Some((since, _)) if clock::now() - since < age => return false,
            Some(_) => drop(self.act(services, qp, |_, _, _| {})),
            None => {}
        }
        self.is_listed = false;
        true
    }
}

#[inline]
fn note_owed_ack(protocol: &roce::Connection, cell: Option<&OwedAck>) {
    let responder = &protocol.responder;
    let ack = responder
        .owes_acknowledgement()
        .then(|| (responder.expected_psn().previous(), protocol.msn()));
    cell.inspect(|cell| cell.set(ack));
}

impl interface::Connection for Connection {
    fn transport(&mut self) -> (&mut Requester, &Responder) {
        (&mut self.protocol.requester, &self.protocol.responder)
    }

    #[inline]
    fn transmit(&mut self, services: &Services, qp: &mut QueuePair, _: &Stream) -> Work {
        self.act(services, qp, |protocol, qp, world| protocol.transmit(qp, world))
    }

    #[inline(always)]
    fn deadline(&self) -> Option<Instant> {
        self.protocol.deadline()
    }

    #[inline(always)]
    fn takes_turns(&self) -> bool {
        self.takes_turns
    }

    fn on_timer(&mut self, services: &Services, qp: &mut QueuePair, _: Instant) {
        self.act(services, qp, |protocol, qp, world| protocol.on_timer(qp, world));
    }

    /// Every packet passes through the QP, so a peer has nothing to give back.
    fn revoke(&mut self) {}

    fn close(&mut self, services: &Services, qp: &mut QueuePair) {
        self.act(services, qp, |protocol, _, world| protocol.leave(world.host));
    }

    fn explain_timeout(
        &self,
        services: &Services,
        port: &QpPort,
        ack_timeout: &AckTimeout,
    ) -> Option<String> {
        let host = self.way.destination;
        if ack_timeout.psns.is_some() {
            return None;
        }
        // Hosts limit their ICMP errors, so only the first tries may have had one. Timers can be late too.
        let period = 2 * ack_timeout.timeout * ack_timeout.tries.into();
        let Some(errno) = self.socket.icmp_error(host, period) else {
            let view = services.host.get();
            return view
                .interface(port.interface)
                .filter(|_| !ack_timeout.answered_before)?
                .explain_nic();
        };
        Some(match errno {
            Errno::CONNREFUSED => format!(
                "UDP port 4791 is unreachable at {host}; nothing runs there, its process has ended, \
                 or a firewall rejects the packets"
            ),
            other => format!("packets to {host} have bounced: {}", std::io::Error::from(other)),
        })
    }
}
