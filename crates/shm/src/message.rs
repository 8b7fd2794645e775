//! What travels on a link, once it has been read from its record.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicU64;

use os::memory;
use queue::{Address, Ending, Fault, Inbound, Memory, Origin};
use transport::{Ask, Request, Response};
use wire::{Gid, Grh, Mtu, Qpn};

use crate::record::same_connection;
use crate::ring::{Count, Record};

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
    pub fn new(source: Gid, destination: Gid) -> Self {
        let mut hasher = DefaultHasher::new();
        (source, destination).hash(&mut hasher);
        Self(hasher.finish() as u32)
    }
}

/// What every request of one connection says about it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    pub source: Qpn,
    pub destination: Qpn,
    pub epoch: Epoch,
    pub path: PathTag,
    pub mtu: Mtu,
    /// RC, rather than UC.
    pub reliable: bool,
}

/// Bytes in a ring. The peer can still change them, so they are only ever copied.
#[derive(Clone, Copy)]
pub struct Payload<'a>(pub(crate) &'a [AtomicU64], pub(crate) u32);

impl Inbound for Payload<'_> {
    #[inline]
    fn size(&self) -> u32 {
        self.1
    }

    #[inline]
    fn copy_to(&self, offset: u32, len: u32, to: Address, _: &impl Memory) -> Result<(), Fault> {
        assert!(offset <= self.1 && len <= self.1 - offset);
        let from = memory::address_of(self.0) + u64::from(offset);
        memory::copy(to.0, from, len as usize).map_err(|_| Fault)
    }
}

/// What a record of the request ring holds.
pub enum Arrival {
    Request(Envelope, Request),
    Datagram { interface: u32, qkey: u32, origin: Origin, ending: Ending, grh: [u8; Grh::LEN] },
}

/// What became of one of our requests.
pub struct Outcome<'a> {
    pub qpn: Qpn,
    pub epoch: Epoch,
    pub response: Response,
    pub payload: Payload<'a>,
}

/// A record of the request ring that has been read and not yet passed.
pub struct Incoming<'a> {
    pub destination: Qpn,
    pub content: Arrival,
    pub payload: Payload<'a>,
    /// How many of our requests the peer had read when it sent this, if it says.
    pub(crate) read_count: Option<Count>,
    pub(crate) record: Record<'a>,
}

impl Incoming<'_> {
    /// Whether this comes by the same way as `earlier`.
    #[inline]
    pub fn continues(&self, earlier: &Self) -> bool {
        same_connection(&self.record, &earlier.record)
    }

    #[inline]
    pub fn takes_receive(&self) -> bool {
        match &self.content {
            Arrival::Request(_, request) => matches!(
                request.ask,
                Ask::Send { first: true, .. }
                    | Ask::Write { ending: Some(Ending { immediate: Some(_), .. }), .. }
            ),
            Arrival::Datagram { .. } => true,
        }
    }

    /// Whether handling it takes much longer than acknowledging it.
    #[inline]
    pub fn is_long(&self) -> bool {
        self.payload.size() >= 16 << 10
    }
}
