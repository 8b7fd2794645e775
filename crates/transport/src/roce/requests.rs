//! Requests as packets, and back.

use queue::{Atomic, Command, Flush, Key, LastPacket, Remote};
use wire::packet::{Body, Header, ImmOrInv, Target};
use wire::{Mtu, Qpn};

use super::PacketLink;
use crate::requester::wire_bytes;
use crate::{Outbound, Request, RequestLink, RequestOp, Unsent};

/// Within a long message, one packet in so many asks for an acknowledgement.
const ACK_INTERVAL: u32 = 16;

/// A link that takes requests until an allowance of wire bytes is used up.
pub(super) struct Requests<'a, L> {
    pub link: &'a mut L,
    pub destination: Qpn,
    pub mtu: Mtu,
    pub reliable: bool,
    pub read_limit: u64,
    pub allowance: u64,
    pub spent: u64,
    pub refused: bool,
    pub socket_is_full: bool,
}

impl<L: PacketLink> RequestLink for Requests<'_, L> {
    fn fragment_limit(&self) -> u32 {
        self.mtu.bytes()
    }

    fn read_limit(&self) -> u32 {
        (self.read_limit as u32).next_multiple_of(self.mtu.bytes())
    }

    #[inline]
    fn send(&mut self, request: &Request, payload: &impl Outbound) -> Result<(), Unsent> {
        if self.spent >= self.allowance {
            self.refused = true;
            return Err(Unsent::Full);
        }
        let (reliable, mut len) = (self.reliable, payload.size());
        let target = |remote: Remote, len| Target { address: remote.iova, rkey: remote.key.0, len };
        let end = |last_packet: Option<LastPacket>| last_packet.map(|it| it.imm_or_inv);
        let (body, last_packet) = match request.op {
            RequestOp::Send { first, last_packet } => {
                (Body::Send { reliable, first, end: end(last_packet) }, last_packet)
            }
            RequestOp::Write { target: place, last_packet } => {
                let target = place.map(|(remote, len)| target(remote, len));
                // Only a message that takes a receive can ask for an event.
                let solicited =
                    last_packet.is_some_and(|it| it.solicited && it.imm_or_inv.is_some());
                (
                    Body::Write { reliable, target, end: end(last_packet) },
                    last_packet.map(|it| LastPacket { solicited, ..it }),
                )
            }
            RequestOp::Read { remote, len: asked, .. } => {
                len = asked;
                (Body::Read(target(remote, asked)), Some(LastPacket::default()))
            }
            RequestOp::Atomic { remote: Remote { iova: address, key: Key(rkey) }, atomic } => {
                let body = match atomic {
                    Atomic::FetchAdd(add) => Body::FetchAdd { address, rkey, add },
                    Atomic::CompareSwap { expected, new } => {
                        Body::CompareSwap { address, rkey, compare: expected, swap: new }
                    }
                };
                (body, Some(LastPacket::default()))
            }
            RequestOp::Command { remote, command } => {
                let body = match command {
                    Command::AtomicWrite(bytes) => {
                        Body::AtomicWrite { address: remote.iova, rkey: remote.key.0, bytes }
                    }
                    Command::Flush(Flush { len, mode }) => {
                        Body::Flush { target: target(remote, len), mode }
                    }
                };
                (body, Some(LastPacket::default()))
            }
        };
        let spent = self.spent + wire_bytes(len, self.mtu);
        // Whatever makes us pause must be acknowledged, or nothing would make us go on.
        let may_pause = last_packet.is_some() || spent >= self.allowance;
        let header = Header {
            solicited: last_packet.is_some_and(|it| it.solicited),
            ack_request: reliable && (may_pause || request.psn.get().is_multiple_of(ACK_INTERVAL)),
            srq: request.srq,
            ..Header::new(self.destination, request.psn, body)
        };
        let sent = self.link.send(&header, payload);
        if sent == Err(Unsent::Full) {
            (self.refused, self.socket_is_full) = (true, true);
        }
        sent?;
        self.spent = spent;
        Ok(())
    }
}

/// The request in a packet, and whether that is an RC packet.
#[inline]
pub(super) fn parse(header: &Header, mtu: Mtu) -> Option<(Request, bool)> {
    let remote = |iova, rkey| Remote { iova, key: Key(rkey) };
    let last_packet = |end: Option<ImmOrInv>| {
        end.map(|imm_or_inv| LastPacket { imm_or_inv, solicited: header.solicited })
    };
    let (op, packets, reliable) = match header.body {
        Body::Send { reliable, first, end } => {
            (RequestOp::Send { first, last_packet: last_packet(end) }, 1, reliable)
        }
        Body::Write { reliable, target, end } => {
            let target = target.map(|it| (remote(it.address, it.rkey), it.len));
            (RequestOp::Write { target, last_packet: last_packet(end) }, 1, reliable)
        }
        Body::Read(Target { address, rkey, len }) => (
            RequestOp::Read { remote: remote(address, rkey), len, extent: len },
            mtu.packets(len),
            true,
        ),
        Body::FetchAdd { address, rkey, add } => (
            RequestOp::Atomic { remote: remote(address, rkey), atomic: Atomic::FetchAdd(add) },
            1,
            true,
        ),
        Body::CompareSwap { address, rkey, compare, swap } => {
            let atomic = Atomic::CompareSwap { expected: compare, new: swap };
            (RequestOp::Atomic { remote: remote(address, rkey), atomic }, 1, true)
        }
        Body::AtomicWrite { address, rkey, bytes } => {
            let command = Command::AtomicWrite(bytes);
            (RequestOp::Command { remote: remote(address, rkey), command }, 1, true)
        }
        Body::Flush { target: Target { address, rkey, len }, mode } => {
            let command = Command::Flush(Flush { len, mode });
            (RequestOp::Command { remote: remote(address, rkey), command }, 1, true)
        }
        // A valid request takes at least one PSN, so in its turn this one is refused as invalid.
        Body::Unsupported(_) => (RequestOp::Send { first: true, last_packet: None }, 0, true),
        Body::ReadResponse { .. }
        | Body::Ack(_)
        | Body::Cnp
        | Body::AtomicAck { .. }
        | Body::Datagram { .. } => return None,
    };
    Some((
        Request { psn: header.psn, packets, op, srq: header.srq, in_flight: 0, copied: 0 },
        reliable,
    ))
}
