//! UD sends: one packet each, finished once the link has it.

use queue::{Cause, Defect, Destination, Ending, Memory, Operation, QpState, QueuePair, SendFlags};
use wire::{Mtu, Qpn};

use crate::link::Fragment;
use crate::{Outbound, Unsent};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram {
    pub source: Qpn,
    pub destination: Destination,
    pub ending: Ending,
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
        && send.defect != Some(Defect::Held)
    {
        let (Operation::Send { rider }, None) = (send.operation, send.defect) else {
            return qp.fail_send(qp.explain(send.defect.unwrap_or(Defect::Opcode)));
        };
        if send.len > port_mtu.bytes() {
            return qp.fail_send(Cause::LongerThanMtu { len: send.len, mtu: port_mtu });
        }
        let ticket = qp.oldest_send();
        let ending = Ending { rider, solicited: send.flags.contains(SendFlags::SOLICITED) };
        let datagram = Datagram { source: qp.qpn(), destination: qp.destination(ticket), ending };
        let payload = Fragment { qp, ticket, offset: 0, len: send.len, memory };
        match link.send(&datagram, &payload) {
            Ok(()) | Err(Unsent::Unreachable) => qp.finish_send(),
            Err(Unsent::Fault) => qp.fail_send(qp.explain_fault(memory)),
            Err(Unsent::Full) => break,
        }
    }
}
