//! UD sends: one packet each, finished once the link has it.

use queue::{
    Cause, Destination, LastPacket, Memory, Operation, QpState, QueuePair, SendFlags, WqeError,
};
use wire::{Mtu, Qpn};

use crate::link::Fragment;
use crate::{Outbound, Unsent};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram {
    pub source: Qpn,
    pub destination: Destination,
    pub last_packet: LastPacket,
}

/// The way to every destination.
pub trait DatagramLink {
    fn send(&mut self, datagram: &Datagram, payload: &impl Outbound) -> Result<(), Unsent>;
}

pub fn send_datagrams(
    qp: &mut QueuePair,
    port_mtu: Mtu,
    link: &mut impl DatagramLink,
    memory: &impl Memory,
) {
    while qp.state() == QpState::Rts
        && let Some(&send) = qp.send(qp.oldest_send())
        && send.wqe_error != Some(WqeError::Held)
    {
        if send.wqe_error == Some(WqeError::Lost) {
            qp.finish_send();
            continue;
        }
        let (Operation::Send { imm_or_inv }, None) = (send.operation, send.wqe_error) else {
            return qp.fail_send(qp.explain(send.wqe_error.unwrap_or(WqeError::Opcode)));
        };
        if send.len > port_mtu.bytes() {
            return qp.fail_send(Cause::LongerThanMtu { len: send.len, mtu: port_mtu });
        }
        let index = qp.oldest_send();
        let last_packet =
            LastPacket { imm_or_inv, solicited: send.flags.contains(SendFlags::SOLICITED) };
        let datagram =
            Datagram { source: qp.qpn(), destination: qp.destination(index), last_packet };
        let payload = Fragment { qp, index, offset: 0, len: send.len, memory };
        match link.send(&datagram, &payload) {
            Ok(()) | Err(Unsent::Unreachable) => qp.finish_send(),
            Err(Unsent::Fault) => qp.fail_send(qp.explain_fault(memory)),
            Err(Unsent::Full) => break,
        }
    }
}
