//! Requests as packets, and back.

use queue::{Atomic, Command, Ending, Flush, Key, Remote};
use wire::packet::{Body, Header, Rider, Target};
use wire::{Mtu, Qpn};

use super::PacketLink;
use crate::requester::load;
use crate::{Ask, Outbound, Request, RequestLink, Unsent};

/// Within a long message, one packet in so many asks for an acknowledgement.
const ACK_INTERVAL: u32 = 16;

/// A link that takes requests until an allowance of load is used up.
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
        let end = |ending: Option<Ending>| ending.map(|it| it.rider);
        let (body, ending) = match request.ask {
            Ask::Send { first, ending } => {
                (Body::Send { reliable, first, end: end(ending) }, ending)
            }
            Ask::Write { target: place, ending } => {
                let target = place.map(|(remote, len)| target(remote, len));
                // Only a message that takes a receive can ask for an event.
                let solicited = ending.is_some_and(|it| it.solicited && it.rider.is_some());
                (
                    Body::Write { reliable, target, end: end(ending) },
                    ending.map(|it| Ending { solicited, ..it }),
                )
            }
            Ask::Read { remote, len: asked, .. } => {
                len = asked;
                (Body::Read(target(remote, asked)), Some(Ending::default()))
            }
            Ask::Atomic { remote: Remote { iova: address, key: Key(rkey) }, atomic } => {
                let body = match atomic {
                    Atomic::FetchAdd(add) => Body::FetchAdd { address, rkey, add },
                    Atomic::CompareSwap { expected, new } => {
                        Body::CompareSwap { address, rkey, compare: expected, swap: new }
                    }
                };
                (body, Some(Ending::default()))
            }
            Ask::Command { remote, command } => {
                let body = match command {
                    Command::AtomicWrite(bytes) => {
                        Body::AtomicWrite { address: remote.iova, rkey: remote.key.0, bytes }
                    }
                    Command::Flush(Flush { len, mode }) => {
                        Body::Flush { target: target(remote, len), mode }
                    }
                };
                (body, Some(Ending::default()))
            }
        };
        let spent = self.spent + load(len, self.mtu);
        // Whatever makes us pause must be acknowledged, or nothing would make us go on.
        let may_pause = ending.is_some() || spent >= self.allowance;
        let header = Header {
            solicited: ending.is_some_and(|it| it.solicited),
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
    let ending =
        |end: Option<Rider>| end.map(|rider| Ending { rider, solicited: header.solicited });
    let (ask, packets, reliable) = match header.body {
        Body::Send { reliable, first, end } => {
            (Ask::Send { first, ending: ending(end) }, 1, reliable)
        }
        Body::Write { reliable, target, end } => {
            let target = target.map(|it| (remote(it.address, it.rkey), it.len));
            (Ask::Write { target, ending: ending(end) }, 1, reliable)
        }
        Body::Read(Target { address, rkey, len }) => {
            (Ask::Read { remote: remote(address, rkey), len, extent: len }, mtu.packets(len), true)
        }
        Body::FetchAdd { address, rkey, add } => {
            (Ask::Atomic { remote: remote(address, rkey), atomic: Atomic::FetchAdd(add) }, 1, true)
        }
        Body::CompareSwap { address, rkey, compare, swap } => {
            let atomic = Atomic::CompareSwap { expected: compare, new: swap };
            (Ask::Atomic { remote: remote(address, rkey), atomic }, 1, true)
        }
        Body::AtomicWrite { address, rkey, bytes } => {
            let command = Command::AtomicWrite(bytes);
            (Ask::Command { remote: remote(address, rkey), command }, 1, true)
        }
        Body::Flush { target: Target { address, rkey, len }, mode } => {
            let command = Command::Flush(Flush { len, mode });
            (Ask::Command { remote: remote(address, rkey), command }, 1, true)
        }
        // No request takes no PSNs, so in its turn this one is refused as invalid.
        Body::Unsupported(_) => (Ask::Send { first: true, ending: None }, 0, true),
        Body::ReadResponse { .. }
        | Body::Ack(_)
        | Body::Cnp
        | Body::AtomicAck { .. }
        | Body::Datagram { .. } => return None,
    };
    Some((Request { psn: header.psn, packets, ask, srq: header.srq }, reliable))
}
