//! UD sends: one packet each, finished once the link has it.

use queue::{Destination, Ending, Memory, Operation, QueuePair, SendFlags, Status};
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
    while let Some(&send) = qp.send(qp.oldest_send()) {
        let too_long = (send.len > port_mtu.bytes()).then_some(Status::LocalLength);
        let defect = send.defect.or(too_long);
        let (Operation::Send { immediate }, None) = (send.operation, defect) else {
            qp.fail_send(defect.unwrap_or(Status::LocalQpOperation));
            break;
        };
        let ticket = qp.oldest_send();
        let ending = Ending { immediate, solicited: send.flags.contains(SendFlags::SOLICITED) };
        let datagram = Datagram { source: qp.qpn(), destination: qp.destination(ticket), ending };
        let payload = Fragment { qp, ticket, offset: 0, len: send.len, memory };
        match link.send(&datagram, &payload) {
            Ok(()) | Err(Unsent::Unreachable) => qp.finish_send(),
            Err(Unsent::Fault) => qp.fail_send(Status::LocalProtection),
            Err(Unsent::Full) => break,
        }
    }
}
