//! The transport on a network that may lose, repeat and reorder packets.
//!
//! A [`Connection`] speaks RoCEv2 for one QP. Beyond what the specification asks, it keeps to the
//! congestion window of its [`RemoteHost`], and resends its oldest packet after a round trip or two of silence
//! instead of after the QP's timeout. That timeout alone decides when the QP gives up.

mod connection;
mod pace;
mod remote_host;
mod replies;
mod requests;
mod round_trip;
mod window;

pub use connection::{Connection, Surroundings};
pub use pace::Pace;
use queue::LastPacket;
pub use remote_host::RemoteHost;
use wire::Psn;
use wire::packet::{Body, Header, Malformed};

pub use crate::requester::wire_bytes;
use crate::{Datagram, Outbound, Unsent};

/// The way to one peer. A packet that it takes may still be lost.
pub trait PacketLink {
    fn send(&mut self, header: &Header, payload: &impl Outbound) -> Result<(), Unsent>;
}

/// Why an arriving packet was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropCause {
    Truncated,
    Length,
    Opcode,
    Icrc,
    Pkey,
    Qkey,
    /// It is not from the QP's peer, or not for the QP's address.
    Address,
    /// It is from another host, and the process takes only local packets.
    OtherHost,
    UnknownQp,
    /// The QP is not in a state to receive.
    NotReady,
    /// A datagram found no receive that holds it.
    NoReceive,
    /// The peer has more requests unanswered than any QP allows.
    Overrun,
}

impl DropCause {
    pub const ALL: [Self; 12] = [
        Self::Truncated,
        Self::Length,
        Self::Opcode,
        Self::Icrc,
        Self::Pkey,
        Self::Qkey,
        Self::Address,
        Self::OtherHost,
        Self::UnknownQp,
        Self::NotReady,
        Self::NoReceive,
        Self::Overrun,
    ];
}

impl From<Malformed> for DropCause {
    fn from(malformed: Malformed) -> Self {
        match malformed {
            Malformed::Truncated => Self::Truncated,
            Malformed::Length => Self::Length,
            Malformed::Opcode => Self::Opcode,
        }
    }
}

pub fn datagram_header(datagram: &Datagram, psn: Psn) -> Header {
    let (to, LastPacket { imm_or_inv, solicited }) = (&datagram.destination, datagram.last_packet);
    let body = Body::Datagram { qkey: to.qkey, source: datagram.source, end: imm_or_inv };
    Header { solicited, ..Header::new(to.qpn, psn, body) }
}
