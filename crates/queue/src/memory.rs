//! How the queues reach memory that is not theirs.

use wire::Qpn;

use crate::{Atomic, Key, Region, Span, Window};

/// A place to read from. Any will do, since a read that faults is only an error. Writing takes a [`Span`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address(pub u64);

/// The memory was unmapped or protected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// What has become of pages that were registered. A NIC would still reach those, but the program
/// sees others at their address, or none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Unmapped,
    Replaced,
    Moved,
    Discarded,
}

/// Bytes that a key has been found to reach.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    pub key: Key,
    pub bytes: Span,
}

/// Something that has arrived for a QP, and where it goes.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub qpn: Qpn,
    pub purpose: Purpose,
    pub to: Stretch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// All of a SEND, for the receive with this `wr_id` on a connected QP.
    WholeReceive(u64),
    PartOfReceive,
    Write,
    /// The answer to one of our READs or atomics.
    Result,
}

/// One process's registered regions and the memory behind them.
pub trait Memory: Sized {
    fn region(&self, key: Key) -> Option<Region>;
    fn read(&self, from: Address, into: &mut [u8]) -> Result<(), Fault>;
    fn write(&self, to: Span, bytes: &[u8]) -> Result<(), Fault>;
    /// Returns the previous value.
    fn atomic(&self, at: Span, operation: Atomic) -> Result<u64, Fault>;

    /// Runs `copy`, which touches `bytes` that `key` has been found to reach, unless the
    /// key or those pages have gone since. They stay until it returns, so it must not allocate or wait.
    #[inline(always)]
    fn access<T>(
        &self,
        _key: Key,
        _bytes: Span,
        copy: impl FnOnce() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        copy()
    }

    /// Like [`Self::region`] and [`Self::access`] in one step. `None` unless the key is that of a
    /// region with all its pages.
    #[inline(always)]
    fn access_region<T>(&self, key: Key, copy: impl FnOnce(Region) -> T) -> Option<T> {
        self.region(key).map(copy)
    }

    /// Whether every write must be shown to [`Self::place`].
    #[inline(always)]
    fn is_monitored(&self) -> bool {
        false
    }

    /// Writes the bytes of `payload` from `offset` on.
    #[inline(always)]
    fn place(
        &self,
        placement: Placement,
        payload: &(impl Inbound + ?Sized),
        offset: u32,
    ) -> Result<(), Fault> {
        let Stretch { key, bytes } = placement.to;
        self.access(key, bytes, || payload.copy_to(offset, bytes, self))
    }

    /// Runs a peer's atomic, and returns the previous value.
    fn run_atomic(&self, word: Stretch, operation: Atomic) -> Result<u64, Fault> {
        self.access(word.key, word.bytes, || self.atomic(word.bytes, operation))
    }

    /// A request of the QP `from` is about to be carried out on `qpn`. Only a WRITE may overtake
    /// earlier WRITEs.
    #[inline(always)]
    fn before_request(&self, _qpn: Qpn, _from: Qpn, _is_write: bool) {}

    /// Makes all that has been placed visible. It comes before anything that acknowledges it.
    #[inline(always)]
    fn finish_writes(&self) {}

    /// What has become of the pages, if that is why [`Self::access`] would refuse.
    fn loss(&self, _key: Key, _bytes: Span) -> Option<Loss> {
        None
    }

    /// Locks the window that has the number of `key` for `work`, if there is one.
    fn with_window<T>(&self, _key: Key, _work: impl FnOnce(&mut Window) -> T) -> Option<T> {
        None
    }

    /// What stands behind [`Key::NULL`]: zeros to read, or a place to discard to.
    fn null(&self, _write: bool) -> Option<Span> {
        None
    }

    /// Returns once the range would outlast a power failure, if it belongs to a file.
    fn persist(&self, _start: Address, _len: u64) -> Result<(), Fault> {
        Ok(())
    }
}

/// A stretch of an outgoing payload.
#[derive(Clone, Copy, Debug)]
pub enum Piece<'a> {
    Memory(Span),
    Bytes(&'a [u8]),
}

/// The payload of a fragment that has arrived.
pub trait Inbound {
    fn size(&self) -> u32;
    /// Fills `to` with the bytes from `offset` on, with the last byte stored last.
    fn copy_to(&self, offset: u32, to: Span, memory: &impl Memory) -> Result<(), Fault>;

    fn read(&self, offset: u32, into: &mut [u8]) -> Result<(), Fault>;
}

impl Inbound for [u8] {
    fn size(&self) -> u32 {
        self.len() as u32
    }

    fn copy_to(&self, offset: u32, to: Span, memory: &impl Memory) -> Result<(), Fault> {
        memory.write(to, &self[offset as usize..][..to.size() as usize])
    }

    fn read(&self, offset: u32, into: &mut [u8]) -> Result<(), Fault> {
        into.copy_from_slice(&self[offset as usize..][..into.len()]);
        Ok(())
    }
}
