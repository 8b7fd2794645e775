//! A UD QP's sends, each of which may take another link.

use std::sync::Arc;
use std::time::Instant;

use queue::{Destination, QueuePair};
use shm::Link;
use transport::roce::{self, Pace, PacketLink};
use transport::{Datagram, DatagramLink, Outbound, Unsent};
use wire::{Mtu, Psn, Slot};

use crate::engine::Engine;
use crate::engine::network::addressing;

#[derive(Default)]
pub(super) struct Datagrams {
    sent: u32,
    pace: Pace,
    /// When to go on, after the pace or a full ring has stopped us.
    pub resumption: Option<Instant>,
}

impl Datagrams {
    pub fn transmit(
        &mut self,
        engine: &Engine,
        qp: &mut QueuePair,
        port_mtu: Mtu,
        waiting: &mut Option<Slot>,
    ) {
        self.resumption = None;
        let first_psn = qp.attributes().sq_psn;
        let mut links = Links { engine, state: self, waiting, first_psn, port_mtu };
        transport::send_datagrams(qp, port_mtu, &mut links, engine);
    }
}

/// Whether a send to `destination` needs nothing more from the broker or the kernel.
#[inline]
pub(super) fn is_prepared(engine: &Engine, destination: &Destination) -> bool {
    let Destination { path, qpn, .. } = destination;
    match engine.needs_packets(path, qpn.slot()) {
        true => engine.network.outlet(path, *qpn).is_some(),
        false => engine.peers.with_link(qpn.slot(), |_| ()).is_some(),
    }
}

struct Links<'a> {
    engine: &'a Engine,
    state: &'a mut Datagrams,
    waiting: &'a mut Option<Slot>,
    first_psn: Psn,
    port_mtu: Mtu,
}

impl DatagramLink for Links<'_> {
    fn send(&mut self, datagram: &Datagram, payload: &impl Outbound) -> Result<(), Unsent> {
        let Destination { path, qpn, .. } = &datagram.destination;
        let sent = if self.engine.needs_packets(path, qpn.slot()) {
            self.send_packet(datagram, payload)
        } else {
            let send = |link: &Arc<Link>| link.send_datagram(datagram, payload, self.waiting);
            let sent = self.engine.peers.with_link(qpn.slot(), send);
            if sent == Some(Err(Unsent::Full)) {
                self.state.resumption = Some(Instant::now() + Link::PATIENCE);
            }
            sent
        };
        // With nobody there, only a bad lkey can still fail the send.
        sent.unwrap_or_else(|| Ok(payload.pieces(|_| Ok(()))?))
    }
}

impl Links<'_> {
    fn send_packet(
        &mut self,
        datagram: &Datagram,
        payload: &impl Outbound,
    ) -> Option<Result<(), Unsent>> {
        let Destination { path, qpn, .. } = &datagram.destination;
        let (outlet, state, now) =
            (self.engine.network.outlet(path, *qpn)?, &mut *self.state, Instant::now());
        if state.pace.allowance(now) == 0 {
            state.resumption = Some(state.pace.resumption(now));
            return Some(Err(Unsent::Full));
        }
        state.pace.spend(roce::load(payload.size(), self.port_mtu), now);
        let header = roce::datagram_header(datagram, self.first_psn + state.sent);
        state.sent = state.sent.wrapping_add(1);
        let way = addressing(path);
        Some(outlet.batch(&way, &outlet.carrier(&way)).send(&header, payload).map_err(Unsent::from))
    }
}
