//! What travels on a link, once it has been read from its record.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use queue::{Address, Fault, Inbound, LastPacket, Memory, Origin, Rule, Span};
use transport::{Reply, Response};
use wire::{Gid, Grh, Mtu, Psn, Qpn};

/// Tells one connection of a QP from its earlier ones, whose responses may still arrive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epoch(pub(crate) u32);

impl Epoch {
    pub(crate) const BITS: u32 = 20;

    pub fn new(serial: u32) -> Self {
        Self(serial % (1 << Self::BITS))
    }
}

/// Stands for a pair of GIDs, which would not fit a slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathTag(pub(crate) u32);

impl PathTag {
    pub(crate) const BITS: u32 = 20;

    pub fn new(source: Gid, destination: Gid) -> Self {
        let mut hasher = DefaultHasher::new();
        (source, destination).hash(&mut hasher);
        Self(hasher.finish() as u32 % (1 << Self::BITS))
    }
}

/// What every request of one connection says about it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConnHeader {
    pub source: Qpn,
    pub destination: Qpn,
    pub epoch: Epoch,
    pub path: PathTag,
    pub mtu: Mtu,
    /// RC or XRC, rather than UC.
    pub reliable: bool,
    pub xrc: bool,
    /// Whether an RNR NAK could only delay a request, and never fail it.
    pub retries_for_ever: bool,
}

/// Bytes in a ring. The peer can still change them, so they are only ever copied.
#[derive(Clone, Copy)]
pub struct Payload<'a>(pub(crate) &'a [AtomicU64], pub(crate) u32);

impl Payload<'_> {
    pub(crate) const LONGEST_TEXT: usize = 400;

    /// The reason that has come with a refusal, as one plain line, and the rule that it begins with.
    pub fn reason(&self) -> (Option<Rule>, String) {
        let bytes = self.0.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes());
        let plain = |byte: u8| if byte.is_ascii_graphic() { char::from(byte) } else { ' ' };
        let text: String = bytes.take(Self::LONGEST_TEXT.min(self.1 as usize)).map(plain).collect();
        let ruled = text.split_once(' ').and_then(|(id, rest)| Some((Rule::with_id(id)?, rest)));
        ruled.map_or((None, text.clone()), |(rule, rest)| (Some(rule), rest.into()))
    }
}

impl Inbound for Payload<'_> {
    #[inline(always)]
    fn size(&self) -> u32 {
        self.1
    }

    #[inline(always)]
    fn copy_to(&self, offset: u32, to: Span, _: &impl Memory) -> Result<(), Fault> {
        assert!(u64::from(offset) + to.size() <= self.1.into());
        memory::copy_in(to, Address(os::memory::address_of(self.0) + u64::from(offset)))
    }

    fn read(&self, offset: u32, into: &mut [u8]) -> Result<(), Fault> {
        assert!(offset as usize + into.len() <= self.1 as usize);
        memory::read(Address(os::memory::address_of(self.0) + u64::from(offset)), into)
    }
}

/// What a datagram says besides its payload.
pub struct UdHeader {
    /// The interface that has its destination address.
    pub interface: u32,
    pub qkey: u32,
    pub origin: Origin,
    pub last_packet: LastPacket,
    pub grh: [u8; Grh::LEN],
}

/// What became of one of our requests.
pub struct RequestResult<'a> {
    pub qpn: Qpn,
    pub epoch: Epoch,
    pub response: Response,
    pub payload: Payload<'a>,
}

/// The peer has read the requests of one connection up to `end`, and has not responded to them.
#[derive(Clone, Copy)]
pub struct Acknowledged {
    pub qpn: Qpn,
    pub epoch: Epoch,
    pub end: Psn,
}

impl From<Acknowledged> for RequestResult<'static> {
    fn from(Acknowledged { qpn, epoch, end }: Acknowledged) -> Self {
        let response = Response { psn: end.previous(), reply: Reply::Ack };
        Self { qpn, epoch, response, payload: Payload(&[], 0) }
    }
}
