//! Reading packets.

use super::{Ack, Body, Header, ICRC_LEN, ImmOrInv, Nak, Syndrome, Target, opcode};
use crate::{Psn, Qpn};

/// Why some bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    /// Too short for its headers.
    Truncated,
    /// The padding does not fit, or there is a payload where none belongs.
    Length,
    /// An unknown service, operation, header version or acknowledgement.
    Opcode,
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline]
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(Malformed::Truncated)?;
        self.0 = rest;
        Ok(*bytes)
    }

    #[inline]
    fn u32(&mut self) -> Result<u32, Malformed> {
        self.take().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Result<u64, Malformed> {
        self.take().map(u64::from_be_bytes)
    }

    fn target(&mut self) -> Result<Target, Malformed> {
        Ok(Target { address: self.u64()?, rkey: self.u32()?, len: self.u32()? })
    }

    /// `part` counts from the opcode of a first packet.
    #[inline]
    fn end(&mut self, part: u8) -> Result<Option<ImmOrInv>, Malformed> {
        Ok(match part {
            0 | 1 => None,
            2 | opcode::ONLY => Some(ImmOrInv::None),
            _ => Some(ImmOrInv::Immediate(u32::from_ne_bytes(self.take()?))),
        })
    }

    fn ack(&mut self) -> Result<Ack, Malformed> {
        let word = self.u32()?;
        let value = (word >> 24) as u8 & 0x1f;
        let syndrome = match word >> 29 & 3 {
            0 => Syndrome::Ack { credits: value },
            1 => Syndrome::RnrNak { timer: value },
            3 => Syndrome::Nak(Nak::from_code(value).ok_or(Malformed::Opcode)?),
            _ => return Err(Malformed::Opcode),
        };
        Ok(Ack { syndrome, msn: word & 0xff_ffff })
    }

    #[inline(always)]
    fn body(&mut self, code: u8) -> Result<Body, Malformed> {
        let (service, operation) = (code & opcode::SERVICE, code & !opcode::SERVICE);
        let reliable = service == opcode::RC;
        let is_first = |part| part == 0 || part >= opcode::ONLY;
        Ok(match (service, operation) {
            (opcode::RC | opcode::UC, opcode::SEND..opcode::WRITE) => {
                Body::Send { reliable, first: is_first(operation), end: self.end(operation)? }
            }
            (opcode::RC | opcode::UC, opcode::WRITE..opcode::READ) => {
                let part = operation - opcode::WRITE;
                let target = is_first(part).then(|| self.target()).transpose()?;
                Body::Write { reliable, target, end: self.end(part)? }
            }
            (opcode::RC, opcode::READ) => Body::Read(self.target()?),
            (opcode::RC, opcode::READ_RESPONSE..opcode::ACK) => {
                let part = operation - opcode::READ_RESPONSE;
                let ack = if part == 1 { Ack::default() } else { self.ack()? };
                Body::ReadResponse { first: part == 0 || part == 3, last: part >= 2, ack }
            }
            (opcode::RC, opcode::ACK) => Body::Ack(self.ack()?),
            (opcode::RC, opcode::ATOMIC_ACK) => {
                Body::AtomicAck { ack: self.ack()?, previous: self.u64()? }
            }
            (opcode::RC, opcode::COMPARE_SWAP | opcode::FETCH_ADD) => {
                let (address, rkey, operand, compare) =
                    (self.u64()?, self.u32()?, self.u64()?, self.u64()?);
                match operation {
                    opcode::FETCH_ADD => Body::FetchAdd { address, rkey, add: operand },
                    _ => Body::CompareSwap { address, rkey, compare, swap: operand },
                }
            }
            (
                opcode::RC | opcode::UC,
                opcode::SEND_LAST_INVALIDATE | opcode::SEND_ONLY_INVALIDATE,
            ) => {
                let first = operation == opcode::SEND_ONLY_INVALIDATE;
                Body::Send { reliable, first, end: Some(ImmOrInv::Invalidate(self.u32()?)) }
            }
            (opcode::RC, opcode::FLUSH) => {
                Body::Flush { mode: self.u32()? as u8 & 0x3f, target: self.target()? }
            }
            (opcode::RC, opcode::ATOMIC_WRITE) => match self.target()? {
                Target { address, rkey, len: 8 } => {
                    Body::AtomicWrite { address, rkey, bytes: self.take()? }
                }
                _ => return Err(Malformed::Length),
            },
            (opcode::RC, _) => Body::Unsupported(code),
            (opcode::UD, opcode::ONLY | opcode::ONLY_WITH_IMMEDIATE) => {
                let (qkey, source) = (self.u32()?, Qpn::new(self.u32()?));
                Body::Datagram { qkey, source, end: self.end(operation)?.unwrap_or_default() }
            }
            _ if code == opcode::CNP => self.take::<16>().map(|_reserved| Body::Cnp)?,
            _ => return Err(Malformed::Opcode),
        })
    }
}

/// Splits a packet into its headers and its payload. [`super::Carrier::verify`] checks the CRC.
#[inline(always)]
pub fn decode(packet: &[u8]) -> Result<(Header, &[u8]), Malformed> {
    let (covered, _) = packet.split_last_chunk::<ICRC_LEN>().ok_or(Malformed::Truncated)?;
    let mut reader = Reader(covered);
    let ([code, flags, pkey @ ..], qpn, psn) = (reader.take::<4>()?, reader.u32()?, reader.u32()?);
    if flags & 0xf != 0 {
        return Err(Malformed::Opcode);
    }
    let (srq, code) = match code ^ opcode::XRC {
        as_rc @ opcode::READ_RESPONSE..=opcode::ATOMIC_ACK => (Some(0), as_rc),
        as_rc @ ..opcode::UC => (Some(reader.u32()? & 0xff_ffff), as_rc),
        _ => (None, code),
    };
    let body = reader.body(code)?;
    let padded = reader.0;
    let len = padded.len().checked_sub(usize::from(flags >> 4 & 3)).ok_or(Malformed::Length)?;
    let is_bare = matches!(
        body,
        Body::Read(_)
            | Body::CompareSwap { .. }
            | Body::FetchAdd { .. }
            | Body::AtomicWrite { .. }
            | Body::Flush { .. }
            | Body::Ack(_)
            | Body::Cnp
            | Body::AtomicAck { .. }
    );
    if !padded.len().is_multiple_of(4) || is_bare && !padded.is_empty() {
        return Err(Malformed::Length);
    }
    let header = Header {
        destination: Qpn::new(qpn),
        psn: Psn::new(psn),
        pkey: u16::from_be_bytes(pkey),
        solicited: flags >> 7 != 0,
        ack_request: psn >> 31 != 0,
        srq,
        body,
    };
    Ok((header, &padded[..len]))
}
