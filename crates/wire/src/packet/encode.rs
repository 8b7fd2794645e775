//! Writing packets.

use super::{
    Ack, Body, Carrier, Header, ICRC_LEN, ImmOrInv, MAX_OVERHEAD, Syndrome, Target, opcode,
};

/// Backward explicit congestion notification.
const BECN: u8 = 0x40;

struct Writer<'a> {
    /// Its fixed length lets the compiler leave out the checks of bounds.
    buffer: &'a mut [u8; MAX_OVERHEAD],
    at: usize,
}

impl Writer<'_> {
    #[inline]
    fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        self.buffer[self.at..][..N].copy_from_slice(&bytes);
        self.at += N;
    }

    /// A byte, then 24 bits.
    #[inline]
    fn tagged(&mut self, tag: u8, value: u32) {
        self.put((u32::from(tag) << 24 | value & 0xff_ffff).to_be_bytes());
    }

    #[inline(always)]
    fn place(&mut self, address: u64, rkey: u32) {
        self.put(address.to_be_bytes());
        self.put(rkey.to_be_bytes());
    }

    #[inline(always)]
    fn target(&mut self, target: Target) {
        self.place(target.address, target.rkey);
        self.put(target.len.to_be_bytes());
    }

    #[inline(always)]
    fn end(&mut self, end: Option<ImmOrInv>) {
        match end.unwrap_or_default() {
            ImmOrInv::None => {}
            ImmOrInv::Immediate(immediate) => self.put(immediate.to_ne_bytes()),
            ImmOrInv::Invalidate(rkey) => self.put(rkey.to_be_bytes()),
        }
    }

    #[inline(always)]
    fn ack(&mut self, ack: Ack) {
        let syndrome = match ack.syndrome {
            Syndrome::Ack { credits } => credits & 0x1f,
            Syndrome::RnrNak { timer } => 0x20 | timer & 0x1f,
            Syndrome::Nak(nak) => 0x60 | nak as u8,
        };
        self.tagged(syndrome, ack.msn);
    }
}

impl Body {
    #[inline(always)]
    fn opcode(&self) -> u8 {
        let service = |reliable| if reliable { opcode::RC } else { opcode::UC };
        let part = |reliable: bool, first: bool, end: Option<ImmOrInv>| {
            let immediate = u8::from(end.is_some_and(ImmOrInv::is_some));
            service(reliable) + immediate + position(first, end.is_some(), opcode::ONLY)
        };
        match *self {
            Self::Send { reliable, first, end: Some(ImmOrInv::Invalidate(_)) } => {
                service(reliable) + opcode::SEND_LAST_INVALIDATE + u8::from(first)
            }
            Self::Send { reliable, first, end } => opcode::SEND + part(reliable, first, end),
            Self::Write { reliable, target, end } => {
                opcode::WRITE + part(reliable, target.is_some(), end)
            }
            Self::Read(_) => opcode::READ,
            Self::CompareSwap { .. } => opcode::COMPARE_SWAP,
            Self::FetchAdd { .. } => opcode::FETCH_ADD,
            Self::AtomicWrite { .. } => opcode::ATOMIC_WRITE,
            Self::Flush { .. } => opcode::FLUSH,
            Self::Unsupported(opcode) => opcode,
            Self::ReadResponse { first, last, .. } => {
                opcode::READ_RESPONSE + position(first, last, 3)
            }
            Self::Ack(_) => opcode::ACK,
            Self::Cnp => opcode::CNP,
            Self::AtomicAck { .. } => opcode::ATOMIC_ACK,
            Self::Datagram { end, .. } => opcode::UD + opcode::ONLY + u8::from(end.is_some()),
        }
    }
}

fn position(first: bool, last: bool, only: u8) -> u8 {
    match (first, last) {
        (true, false) => 0,
        (false, false) => 1,
        (false, true) => 2,
        (true, true) => only,
    }
}

impl Header {
    /// Writes the headers for a payload of `len` bytes, and returns where that goes and how long
    /// the packet is. `buffer` must have room for `len` and [`MAX_OVERHEAD`].
    #[inline]
    pub fn encode(&self, len: usize, buffer: &mut [u8]) -> (usize, usize) {
        let pad = len.wrapping_neg() % 4;
        let headers = buffer.first_chunk_mut().expect("the buffer has room for any headers");
        let mut out = Writer { buffer: headers, at: 0 };
        let code = self.body.opcode() | self.srq.map_or(0, |_| opcode::XRC);
        out.put([code, u8::from(self.solicited) << 7 | (pad as u8) << 4]);
        out.put(self.pkey.to_be_bytes());
        out.tagged(if matches!(self.body, Body::Cnp) { BECN } else { 0 }, self.destination.get());
        out.tagged(u8::from(self.ack_request) << 7, self.psn.get());
        if let Some(srq) = self.srq.filter(|_| !self.body.is_response()) {
            out.tagged(0, srq);
        }
        match self.body {
            Body::Send { end, .. } => out.end(end),
            Body::Write { target, end, .. } => {
                target.into_iter().for_each(|target| out.target(target));
                out.end(end);
            }
            Body::Cnp => out.put([0; 16]),
            Body::Read(target) => out.target(target),
            Body::CompareSwap { address, rkey, compare, swap } => {
                out.place(address, rkey);
                out.put(swap.to_be_bytes());
                out.put(compare.to_be_bytes());
            }
            Body::FetchAdd { address, rkey, add } => {
                out.place(address, rkey);
                out.put(add.to_be_bytes());
                out.put([0; 8]);
            }
            Body::AtomicWrite { address, rkey, bytes } => {
                out.target(Target { address, rkey, len: 8 });
                out.put(bytes);
            }
            Body::Flush { target, mode } => {
                out.put([0, 0, 0, mode]);
                out.target(target);
            }
            Body::Unsupported(_) | Body::ReadResponse { first: false, last: false, .. } => {}
            Body::ReadResponse { ack, .. } | Body::Ack(ack) => out.ack(ack),
            Body::AtomicAck { ack, previous } => {
                out.ack(ack);
                out.put(previous.to_be_bytes());
            }
            Body::Datagram { qkey, source, end } => {
                out.put(qkey.to_be_bytes());
                out.tagged(0, source.get());
                out.end(Some(end));
            }
        }
        let start = out.at;
        if pad != 0 {
            buffer[start + len..][..pad].fill(0);
        }
        (start, start + len + pad + ICRC_LEN)
    }

    /// The whole packet, to be sent by itself.
    pub fn to_packet(&self, payload: &[u8], carrier: &Carrier) -> Vec<u8> {
        let mut packet = vec![0; payload.len() + MAX_OVERHEAD];
        let (start, len) = self.encode(payload.len(), &mut packet);
        packet[start..][..payload.len()].copy_from_slice(payload);
        packet.truncate(len);
        carrier.seal(&mut packet, 0);
        packet
    }
}
