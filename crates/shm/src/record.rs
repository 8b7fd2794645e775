//! Requests, responses and datagrams as ring records.
//!
//! | Word | Bits from 0 |
//! |---|---|
//! | 0 | destination QPN (24), PSN (24), kind (8), flags or RNR timer (8) |
//! | 1 | source QPN (24), path MTU (7), endless RNR retries (1), epoch (20), low half of the SRQ number (12) |
//! | 2 | path tag (20) and high half of the SRQ number (12), or a datagram's interface; the immediate data or the rkey to invalidate, or else the length of a READ or the mode of a flush (24) and the READs and atomics in flight (8) |
//! | 3 | remote address; for a SEND, how many requests its sender has read; the result of an atomic |
//! | 4 | rkey, Q_Key, or the number of the request that a response is to (32), length of the message, or of what a SEND has copied directly (32) |
//!
//! The payload of an atomic or atomic write is its operands; that of a datagram begins with its network header.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use queue::{Atomic, Command, Fault, Flush, ImmOrInv, Key, LastPacket, Origin, Remote};
use transport::{Datagram, Nak, Outbound, Reply, Request, RequestOp, Response};
use wire::{Grh, Mtu, Psn, Qpn};

use crate::ring::{Corrupt, Count, Header, Record};
use crate::{Acknowledged, ConnHeader, Epoch, PathTag, Payload, RequestResult, UdHeader};

const SEND: u8 = 1;
const WRITE: u8 = 2;
const READ: u8 = 3;
const FETCH_ADD: u8 = 4;
const COMPARE_SWAP: u8 = 5;
const ATOMIC_WRITE: u8 = 6;
const FLUSH: u8 = 7;
const DATAGRAM: u8 = 8;

const ACK: u8 = 16;
const DATA: u8 = 17;
const ATOMIC_ACK: u8 = 18;
const RNR_NAK: u8 = 19;
const DROPPED: u8 = 20;
const NAK: u8 = 21;

const FIRST: u8 = 1;
const LAST: u8 = 1 << 1;
const IMMEDIATE: u8 = 1 << 2;
const SOLICITED: u8 = 1 << 3;
const IPV4: u8 = 1 << 4;
const RELIABLE: u8 = 1 << 5;
const INVALIDATE: u8 = 1 << 6;
const XRC: u8 = 1 << 7;

/// Beside the path MTU.
const RETRIES_FOR_EVER: u8 = 1 << 7;

/// The length of a READ or the mode of a flush has the bits below the count of those in flight.
const IN_FLIGHT_SHIFT: u32 = 24;

/// The bits that the epoch and the path tag each leave for the SRQ number.
const SPARE: u32 = 32 - Epoch::BITS;
const _: () = assert!(Epoch::BITS == PathTag::BITS && 2 * SPARE == 24);

#[derive(Default)]
struct Fields {
    destination: Qpn,
    psn: Psn,
    kind: u8,
    flags: u8,
    source: Qpn,
    mtu: u8,
    epoch: Epoch,
    path: u32,
    immediate: u32,
    address: u64,
    key: u32,
    len: u32,
}

impl Fields {
    #[inline(always)]
    fn pack(&self) -> Header {
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let control = u64::from(self.kind) << 48 | u64::from(self.flags) << 56;
        [
            u64::from(self.destination.get()) | u64::from(self.psn.get()) << 24 | control,
            pair(self.source.get() | u32::from(self.mtu) << 24, self.epoch.0),
            pair(self.path, self.immediate),
            self.address,
            pair(self.key, self.len),
        ]
    }

    #[inline(always)]
    fn unpack([first, second, third, address, fifth]: Header) -> Self {
        Self {
            destination: Qpn::new(first as u32),
            psn: Psn::new((first >> 24) as u32),
            kind: (first >> 48) as u8,
            flags: (first >> 56) as u8,
            source: Qpn::new(second as u32),
            mtu: (second >> 24) as u8,
            epoch: Epoch::new((second >> 32) as u32),
            path: third as u32,
            immediate: (third >> 32) as u32,
            address,
            key: fifth as u32,
            len: (fifth >> 32) as u32,
        }
    }

    #[inline(always)]
    fn set_last_packet(&mut self, last_packet: Option<LastPacket>) {
        if let Some(LastPacket { imm_or_inv, solicited }) = last_packet {
            let (kind, value) = match imm_or_inv {
                ImmOrInv::None => (0, 0),
                ImmOrInv::Immediate(value) => (IMMEDIATE, value),
                ImmOrInv::Invalidate(key) => (INVALIDATE, key),
            };
            self.flags |= LAST | kind | flag(SOLICITED, solicited);
            self.immediate = value;
        }
    }

    #[inline(always)]
    fn last_packet(&self) -> Option<LastPacket> {
        let imm_or_inv = match self.flags & (IMMEDIATE | INVALIDATE) {
            0 => ImmOrInv::None,
            INVALIDATE if self.kind == SEND => ImmOrInv::Invalidate(self.immediate),
            _ => ImmOrInv::Immediate(self.immediate),
        };
        self.has(LAST).then_some(LastPacket { imm_or_inv, solicited: self.has(SOLICITED) })
    }

    #[inline]
    fn set_remote(&mut self, remote: Remote, len: u32) {
        (self.address, self.key, self.len) = (remote.iova, remote.key.0, len);
    }

    #[inline(always)]
    fn mtu(&self) -> Option<Mtu> {
        Mtu::from_code((self.mtu & !RETRIES_FOR_EVER).into())
    }

    #[inline]
    fn read_len(&self) -> u32 {
        self.immediate % (1 << IN_FLIGHT_SHIFT)
    }

    #[inline]
    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

#[inline]
fn flag(flag: u8, set: bool) -> u8 {
    if set { flag } else { 0 }
}

/// Copies a payload into the words reserved for it.
#[inline(always)]
pub(crate) fn fill(words: &[AtomicU64], payload: &impl Outbound) -> Result<(), Fault> {
    let mut filled = 0;
    payload.pieces(|piece| {
        filled += piece.size();
        memory::copy_to_ring(words, filled - piece.size(), memory::start_of(piece), piece.size())
    })
}

#[inline]
pub(crate) fn operands(op: &RequestOp) -> Option<[u8; 16]> {
    let (first, second) = match *op {
        RequestOp::Atomic { atomic: Atomic::FetchAdd(amount), .. } => (amount, 0),
        RequestOp::Atomic { atomic: Atomic::CompareSwap { expected, new }, .. } => (expected, new),
        RequestOp::Command { command: Command::AtomicWrite(bytes), .. } => {
            (u64::from_ne_bytes(bytes), 0)
        }
        _ => return None,
    };
    let mut bytes = [0; 16];
    bytes[..8].copy_from_slice(&first.to_ne_bytes());
    bytes[8..].copy_from_slice(&second.to_ne_bytes());
    Some(bytes)
}

#[inline(always)]
pub(crate) fn request_header(conn_header: &ConnHeader, request: &Request, read: Count) -> Header {
    let ConnHeader { source, destination, epoch, path: PathTag(path), mtu, reliable, .. } =
        *conn_header;
    let (psn, mtu) =
        (request.psn, mtu.code() | flag(RETRIES_FOR_EVER, conn_header.retries_for_ever));
    let mut fields = Fields { destination, psn, source, mtu, epoch, path, ..Fields::default() };
    fields.kind = match request.op {
        RequestOp::Send { first, last_packet } => {
            (fields.flags, fields.address) = (flag(FIRST, first), read.0.into());
            fields.len = request.copied;
            fields.set_last_packet(last_packet);
            SEND
        }
        RequestOp::Write { target, last_packet } => {
            if let Some((remote, len)) = target {
                fields.flags = FIRST;
                fields.set_remote(remote, len);
            }
            fields.set_last_packet(last_packet);
            WRITE
        }
        RequestOp::Read { remote, len, extent } => {
            fields.set_remote(remote, extent);
            fields.immediate = len;
            READ
        }
        RequestOp::Atomic { remote, atomic } => {
            fields.set_remote(remote, Atomic::LEN);
            if matches!(atomic, Atomic::FetchAdd(_)) { FETCH_ADD } else { COMPARE_SWAP }
        }
        RequestOp::Command { remote, command: Command::AtomicWrite(_) } => {
            fields.set_remote(remote, Atomic::LEN);
            ATOMIC_WRITE
        }
        RequestOp::Command { remote, command: Command::Flush(Flush { len, mode }) } => {
            fields.set_remote(remote, len);
            fields.immediate = mode.into();
            FLUSH
        }
    };
    fields.flags |= flag(RELIABLE, reliable);
    fields.immediate |= u32::from(request.in_flight) << IN_FLIGHT_SHIFT;
    if let Some(srq) = request.srq {
        fields.flags |= XRC;
        fields.epoch.0 |= srq << Epoch::BITS;
        fields.path |= srq >> SPARE << PathTag::BITS;
    }
    fields.pack()
}

pub(crate) fn datagram_header(datagram: &Datagram) -> Header {
    let to = &datagram.destination;
    let mut fields = Fields {
        destination: to.qpn,
        kind: DATAGRAM,
        flags: flag(IPV4, to.path.source.ip().is_ipv4()),
        source: datagram.source,
        path: to.path.interface.unwrap_or(0),
        key: to.qkey,
        ..Fields::default()
    };
    fields.set_last_packet(Some(datagram.last_packet));
    fields.pack()
}

#[inline]
pub(crate) fn response_header(to: &ConnHeader, request: Count, response: Response) -> Header {
    let (kind, flags, address) = match response.reply {
        Reply::Ack => (ACK, 0, 0),
        Reply::Data | Reply::Done => (DATA, 0, 0),
        Reply::Atomic { previous } => (ATOMIC_ACK, 0, previous),
        Reply::RnrNak { timer } => (RNR_NAK, timer, 0),
        Reply::Dropped => (DROPPED, 0, 0),
        Reply::Nak(nak) => (NAK, nak as u8, 0),
    };
    let (destination, epoch, key) = (to.source, to.epoch, request.0);
    Fields { destination, psn: response.psn, kind, flags, epoch, address, key, ..Fields::default() }
        .pack()
}

/// A record of the request ring that has been checked, and not yet passed. It is taken apart only
/// where its parts are used, since moving them about would cost more than the message.
#[derive(Clone, Copy)]
pub struct Incoming<'a>(pub(crate) Record<'a>);

impl<'a> Incoming<'a> {
    #[inline(always)]
    pub(crate) fn check(record: Record<'a>) -> Result<Self, Corrupt> {
        let fields = Fields::unpack(record.header);
        let is_sound = match fields.kind {
            SEND..=FLUSH => fields.mtu().is_some(),
            DATAGRAM => record.len >= Grh::LEN as u32,
            _ => false,
        };
        if is_sound { Ok(Self(record)) } else { Err(Corrupt) }
    }

    #[inline(always)]
    fn fields(&self) -> Fields {
        Fields::unpack(self.0.header)
    }

    #[inline]
    pub fn destination(&self) -> Qpn {
        self.fields().destination
    }

    /// How many of our requests the peer had read when it sent this, if it says.
    #[inline]
    pub(crate) fn read_count(&self) -> Option<Count> {
        (self.fields().kind == SEND).then_some(Count(self.fields().address as u32))
    }

    #[inline]
    pub fn takes_receive(&self) -> bool {
        let fields = self.fields();
        fields.kind == SEND && fields.has(FIRST)
            || fields.kind == WRITE && fields.has(IMMEDIATE)
            || fields.kind == DATAGRAM
    }

    #[inline]
    pub fn retries_for_ever(&self) -> bool {
        self.fields().mtu & RETRIES_FOR_EVER != 0
    }

    /// Its payload, or what it asks to read.
    #[inline]
    pub fn bytes_to_move(&self) -> u32 {
        let fields = self.fields();
        if fields.kind == READ { fields.read_len() } else { self.0.len }
    }

    /// Whether handling it takes much longer than acknowledging it.
    #[inline]
    pub fn is_long(&self) -> bool {
        self.0.len >= progress::tuning::FRAGMENT / 2
    }

    /// `None` for a datagram.
    #[inline(always)]
    pub fn conn_header(&self) -> Option<ConnHeader> {
        let fields @ Fields { source, destination, epoch, .. } = self.fields();
        let mtu = fields.mtu().filter(|_| fields.kind != DATAGRAM)?;
        let path = PathTag(fields.path % (1 << PathTag::BITS));
        let (reliable, xrc) = (fields.has(RELIABLE), fields.has(XRC));
        let retries_for_ever = self.retries_for_ever();
        Some(ConnHeader { source, destination, epoch, path, mtu, reliable, xrc, retries_for_ever })
    }

    /// For a record with a connection header, which has the `mtu`.
    pub fn request(&self, mtu: Mtu) -> (Request, Payload<'a>) {
        let (fields, Record { payload, len, .. }) = (self.fields(), self.0);
        let remote = Remote { iova: fields.address, key: Key(fields.key) };
        let operand = |index: usize| payload[index].load(Relaxed);
        let (op, span, len) = match fields.kind {
            SEND => (
                RequestOp::Send { first: fields.has(FIRST), last_packet: fields.last_packet() },
                len,
                len,
            ),
            WRITE => {
                let target = fields.has(FIRST).then_some((remote, fields.len));
                (RequestOp::Write { target, last_packet: fields.last_packet() }, len, len)
            }
            READ => (
                RequestOp::Read { remote, len: fields.read_len(), extent: fields.len },
                fields.read_len(),
                0,
            ),
            FETCH_ADD => (RequestOp::Atomic { remote, atomic: Atomic::FetchAdd(operand(0)) }, 0, 0),
            ATOMIC_WRITE => {
                let command = Command::AtomicWrite(operand(0).to_ne_bytes());
                (RequestOp::Command { remote, command }, 0, 0)
            }
            FLUSH => {
                let command =
                    Command::Flush(Flush { len: fields.len, mode: fields.immediate as u8 });
                (RequestOp::Command { remote, command }, 0, 0)
            }
            COMPARE_SWAP => {
                let atomic = Atomic::CompareSwap { expected: operand(0), new: operand(1) };
                (RequestOp::Atomic { remote, atomic }, 0, 0)
            }
            kind => unreachable!("`check` has refused kind {kind}, or it is a datagram"),
        };
        let low = (self.0.header[1] >> (32 + Epoch::BITS)) as u32;
        let srq = fields.has(XRC).then_some(fields.path >> PathTag::BITS << SPARE | low);
        let in_flight =
            if fields.kind >= READ { (fields.immediate >> IN_FLIGHT_SHIFT) as u8 } else { 0 };
        let copied = match fields.kind {
            SEND => fields.len,
            WRITE if fields.has(FIRST) && fields.has(LAST) => fields.len.saturating_sub(len),
            _ => 0,
        };
        (
            Request { psn: fields.psn, packets: mtu.packets(span), op, srq, in_flight, copied },
            Payload(payload, len),
        )
    }

    /// For a record without a connection header.
    pub fn datagram(&self) -> (UdHeader, Payload<'a>) {
        let (fields, (header, data)) = (self.fields(), self.0.payload.split_at(Grh::LEN / 8));
        let mut grh = [0; Grh::LEN];
        for (bytes, word) in grh.as_chunks_mut().0.iter_mut().zip(header) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        let ud_header = UdHeader {
            interface: fields.path,
            qkey: fields.key,
            origin: Origin::over_ip(fields.source, fields.has(IPV4)),
            last_packet: fields.last_packet().unwrap_or_default(),
            grh,
        };
        (ud_header, Payload(data, self.0.len - Grh::LEN as u32))
    }
}

#[inline]
pub(crate) fn parse_response<'a>(
    record: &Record<'a>,
) -> Result<(Count, RequestResult<'a>), Corrupt> {
    let Fields { destination, psn, kind, flags, epoch, address, key, .. } =
        Fields::unpack(record.header);
    let reply = match kind {
        ACK => Reply::Ack,
        DATA => Reply::Data,
        ATOMIC_ACK => Reply::Atomic { previous: address },
        RNR_NAK => Reply::RnrNak { timer: flags },
        DROPPED => Reply::Dropped,
        NAK => Reply::Nak(Nak::from_code(flags).ok_or(Corrupt)?),
        _ => return Err(Corrupt),
    };
    let payload = Payload(record.payload, record.len);
    Ok((
        Count(key),
        RequestResult { qpn: destination, epoch, response: Response { psn, reply }, payload },
    ))
}

/// Whether two requests come from one QP, in one epoch, and go to one QP by one path.
#[inline(always)]
pub(crate) fn same_connection(one: &Record, other: &Record) -> bool {
    let way = |[first, second, third, ..]: Header| (Qpn::new(first as u32), second, third as u32);
    way(one.header) == way(other.header)
}

/// What it means that the peer has read this request of ours, and has not responded.
#[inline(always)]
pub(crate) fn acknowledgement(record: &Record) -> Option<Acknowledged> {
    let fields = Fields::unpack(record.header);
    let mtu = fields.mtu().filter(|_| fields.has(RELIABLE))?;
    let end = fields.psn + mtu.packets(record.len);
    Some(Acknowledged { qpn: fields.source, epoch: fields.epoch, end })
}

#[inline(always)]
pub(crate) fn destination(header: Header) -> Qpn {
    Fields::unpack(header).destination
}

/// For a whole RC SEND that invalidates nothing, how many of our requests the peer had read when it sent it.
#[inline(always)]
pub(crate) fn whole_send_read_count(header: Header) -> Option<Count> {
    const WHOLE: u8 = FIRST | LAST | RELIABLE;
    let fields = Fields::unpack(header);
    (fields.kind == SEND && fields.flags & (WHOLE | INVALIDATE | XRC) == WHOLE)
        .then_some(Count(fields.address as u32))
}

/// The header words that all whole SENDs of one RC connection have in common.
#[derive(Clone, Copy)]
pub struct HeaderTemplate([u64; 3]);

impl HeaderTemplate {
    pub fn new(conn_header: &ConnHeader) -> Self {
        let op = RequestOp::Send { first: true, last_packet: Some(LastPacket::default()) };
        let request =
            Request { psn: Psn::default(), packets: 1, op, srq: None, in_flight: 0, copied: 0 };
        let [first, second, third, ..] = request_header(conn_header, &request, Count(0));
        Self([first, second, third])
    }

    #[inline(always)]
    pub(crate) fn header(&self, psn: Psn, last_packet: LastPacket, read: Count) -> Header {
        let mut own = Fields { psn, address: read.0.into(), ..Fields::default() };
        own.set_last_packet(Some(last_packet));
        let ([first, second, third], own) = (self.0, own.pack());
        [first | own[0], second, third | own[2], own[3], 0]
    }

    /// The header of a whole WRITE on the same connection.
    #[inline(always)]
    pub(crate) fn write_header(&self, psn: Psn, target: Remote, len: u32) -> Header {
        let mut fields =
            Fields { psn, kind: WRITE, ..Fields::unpack([self.0[0], self.0[1], self.0[2], 0, 0]) };
        fields.set_remote(target, len);
        fields.pack()
    }

    /// For the header of a whole RC SEND to the right QP.
    #[inline(always)]
    pub(crate) fn recognise(&self, header: Header) -> Option<(Psn, LastPacket)> {
        let fields = Fields::unpack(header);
        let is_ours = header[1] == self.0[1] && fields.path == self.0[2] as u32;
        Some((fields.psn, fields.last_packet().filter(|_| is_ours)?))
    }
}
