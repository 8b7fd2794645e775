//! A UD QP's sends, each of which may take another link.

use std::time::Instant;

use control::Reception;
use progress::Work;
use queue::{Destination, QueuePair};
use transport::{Datagram, DatagramLink, Outbound, Unsent};
use wire::{Psn, Qpn, Slot};

use super::{Links, QpPort, group_of, udp};

#[derive(Default)]
pub(crate) struct Datagrams {
    packets: udp::DatagramSender,
    /// When to go on, after a link has had no room.
    resumption: Option<Instant>,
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
    pub fn transmit(&mut self, links: &Links, qp: &mut QueuePair, port: &QpPort) -> Work {
        self.resumption = None;
        let first_psn = qp.attributes().sq_psn;
        let mut turn = Turn { links, state: self, port, first_psn, work: Work::NONE };
        transport::send_datagrams(qp, port.mtu, &mut turn, &links.services.memory);
        turn.work
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.resumption
    }
}

struct Turn<'a> {
    links: &'a Links,
    state: &'a mut Datagrams,
    port: &'a QpPort,
    first_psn: Psn,
    work: Work,
}

impl DatagramLink for Turn<'_> {
    fn send(&mut self, datagram: &Datagram, payload: &impl Outbound) -> Result<(), Unsent> {
        let Destination { path, qpn, .. } = &datagram.destination;
        let host = &self.links.services.host;
        let sent = if !self.port.is_up()
            || host.is_partitioned(self.port.interface, path.vector.destination)
        {
            Err(Unsent::Unreachable)
        } else if path.vector.destination.is_multicast() {
            let stopped = self.send_to_group(datagram, payload).err();
            if stopped != Some(Unsent::Full) {
                self.state.fan_out = FanOut::default();
            }
            Err(stopped.unwrap_or(Unsent::Unreachable))
        } else if self.links.needs_packets(path, qpn.slot()) {
            self.send_packet(datagram, payload)
        } else {
            self.send_locally(qpn.slot(), datagram, payload)
        };
        match sent {
            Err(Unsent::Unreachable) => Ok(payload.check_keys()?),
            sent => sent,
        }
    }
}

impl Turn<'_> {
    #[inline]
    fn send_locally(
        &mut self,
        slot: Slot,
        datagram: &Datagram,
        payload: &impl Outbound,
    ) -> Result<(), Unsent> {
        self.work += Work::REQUEST + Work::copy(payload.size());
        self.links.shm.send_datagram(slot, datagram, payload, &mut self.state.resumption)
    }

    fn send_packet(&mut self, datagram: &Datagram, payload: &impl Outbound) -> Result<(), Unsent> {
        self.work += Work::socket_call(1, payload.size());
        let Datagrams { packets, resumption, .. } = self.state;
        packets.send(
            &self.links.udp,
            (datagram, self.first_psn),
            payload,
            self.port.mtu,
            resumption,
        )
    }

    #[inline(never)]
    fn send_to_group(
        &mut self,
        datagram: &Datagram,
        payload: &impl Outbound,
    ) -> Result<(), Unsent> {
        let unless_absent = |sent| if sent == Err(Unsent::Unreachable) { Ok(()) } else { sent };
        // No member takes a datagram that is for some other QP number.
        if datagram.destination.qpn != Qpn::MULTICAST {
            return Ok(());
        }
        let group = group_of(&datagram.destination.path);
        let on_wire = self.links.multicasts_on_wire(group);
        if on_wire && !self.state.fan_out.packet_sent {
            unless_absent(self.send_packet(datagram, payload))?;
            self.state.fan_out.packet_sent = true;
        }
        let echoed = on_wire && self.links.udp.echoes_multicast();
        for &(slot, reception) in &*self.links.services.client.members(group).unwrap_or_default() {
            let has_packet = echoed && reception == Reception::BothLinks;
            if !has_packet && Some(slot) > self.state.fan_out.last_served {
                unless_absent(self.send_locally(slot, datagram, payload))?;
                self.state.fan_out.last_served = Some(slot);
            }
        }
        Ok(())
    }
}
