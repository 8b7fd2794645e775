//! A UD QP's sends, each of which may take another link.

use std::sync::Arc;
use std::time::Instant;

use control::Reception;
use queue::{Destination, QueuePair};
use shm::Link;
use transport::roce::{self, Pace, PacketLink};
use transport::{Datagram, DatagramLink, Outbound, Unsent};
use wire::{Mtu, Psn, Qpn, Slot};

use crate::engine::Engine;
use crate::engine::multicast::group_of;
use crate::engine::network::addressing;

#[derive(Default)]
pub(super) struct Datagrams {
    sent: u32,
    pace: Pace,
    /// When to go on, after the pace or a full ring has stopped us.
    pub resumption: Option<Instant>,
    /// How far a multicast send had got when it was stopped.
    fan_out: FanOut,
}

/// The packet goes first, then a copy to each local member in the order of their slots.
#[derive(Default)]
struct FanOut {
    packet_sent: bool,
    last_served: Option<Slot>,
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
        // The members may have changed.
        _ if path.vector.destination.is_multicast() => false,
        true => engine.network.outlet(path, *qpn).is_some(),
        false => engine.peers.with_link(qpn.slot(), |link| !link.peer_has_ended()) == Some(true),
    }
}

/// May wait for the broker.
pub(super) fn prepare(engine: &Engine, destination: &Destination) -> crate::Result<()> {
    let Destination { path, qpn, .. } = destination;
    match path.vector.destination.is_multicast() {
        true => engine.prepare_multicast(path),
        false => engine.choose_way(path, *qpn).map(drop),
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
        let sent = if path.vector.destination.is_multicast() {
            let stopped = self.send_to_group(datagram, payload).err();
            if stopped != Some(Unsent::Full) {
                self.state.fan_out = FanOut::default();
            }
            stopped.map(Err)
        } else if self.engine.needs_packets(path, qpn.slot()) {
            self.send_packet(datagram, payload)
        } else {
            self.send_locally(qpn.slot(), datagram, payload)
        };
        // With nobody there, only a bad lkey can still fail the send.
        sent.unwrap_or_else(|| Ok(payload.pieces(|_| Ok(()))?))
    }
}

impl Links<'_> {
    #[inline]
    fn send_locally(
        &mut self,
        slot: Slot,
        datagram: &Datagram,
        payload: &impl Outbound,
    ) -> Option<Result<(), Unsent>> {
        let send = |link: &Arc<Link>| link.send_datagram(datagram, payload, self.waiting);
        let sent = self.engine.peers.with_link(slot, send);
        if sent == Some(Err(Unsent::Full)) {
            self.state.resumption = Some(Instant::now() + Link::PATIENCE);
        }
        sent
    }

    #[inline(never)]
    fn send_to_group(
        &mut self,
        datagram: &Datagram,
        payload: &impl Outbound,
    ) -> Result<(), Unsent> {
        // No member takes a datagram that is for some other QP number.
        if datagram.destination.qpn != Qpn::MULTICAST {
            return Ok(());
        }
        let group = group_of(&datagram.destination.path);
        let on_wire = self.engine.multicasts_on_wire(group);
        if on_wire && !self.state.fan_out.packet_sent {
            self.send_packet(datagram, payload).transpose()?;
            self.state.fan_out.packet_sent = true;
        }
        let echoed = on_wire && self.engine.echoes_multicast();
        for &(slot, reception) in &*self.engine.client.members(group).unwrap_or_default() {
            let has_packet = echoed && reception == Reception::BothLinks;
            if has_packet || Some(slot) <= self.state.fan_out.last_served {
                continue;
            }
            match self.send_locally(slot, datagram, payload) {
                None | Some(Ok(()) | Err(Unsent::Unreachable)) => {}
                Some(Err(unsent)) => return Err(unsent),
            }
            self.state.fan_out.last_served = Some(slot);
        }
        Ok(())
    }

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
