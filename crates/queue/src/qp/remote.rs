//! The peer's access to our memory: READs, atomics and commands, and the checks that WRITEs share.

use super::Receives;
use crate::{
    Access, Atomic, Command, Fault, Flush, Key, KeyError, Memory, NakReason, PdId, Piece,
    Placement, Purpose, QueuePair, Refusal, Region, Remote, Sge, Span, Stretch, limits,
};

/// What a QP lets its peer do to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rights {
    pub pd: PdId,
    pub access: Access,
}

impl Rights {
    /// Where `len` bytes at `iova` of `region` are, if the peer may use them as `needed`.
    #[inline]
    pub fn resolve(
        self,
        region: Option<Region>,
        needed: Access,
        iova: u64,
        len: u32,
    ) -> Option<Span> {
        if !self.access.contains(needed) || len > limits::MAX_MESSAGE {
            return None;
        }
        // Where no memory is named, no key is checked.
        if len == 0 { Some(Span::default()) } else { region?.resolve(self.pd, needed, iova, len) }
    }
}

/// The bytes that answer a READ.
pub struct ReadSource<'a, M> {
    memory: &'a M,
    key: Key,
    bytes: Span,
}

impl<M: Memory> ReadSource<'_, M> {
    #[inline]
    pub fn visit(&self, visitor: impl FnOnce(Piece) -> Result<(), Fault>) -> Result<(), Fault> {
        self.memory.access(self.key, self.bytes, || visitor(Piece::Memory(self.bytes)))
    }

    #[inline]
    pub fn size(&self) -> u32 {
        self.bytes.size() as u32
    }
}

impl QueuePair {
    #[inline]
    pub fn rights(&self) -> Rights {
        let mut access = self.attributes.access;
        if self.attributes.max_dest_rd_atomic == 0 {
            access -= Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        }
        Rights { pd: self.config.pd, access }
    }

    /// Refuses a READ or an atomic if more are `in_flight` with it than `max_dest_rd_atomic` allows.
    #[inline]
    pub fn check_depth(&mut self, in_flight: u8) -> Result<(), Refusal> {
        match self.attributes.max_dest_rd_atomic {
            // With none, the request is refused for its lack of rights.
            depth if depth == 0 || in_flight <= depth => Ok(()),
            depth => Err(self.refuse(NakReason::TooManyReads { in_flight, depth })),
        }
    }

    /// The first `len` bytes of a READ of `extent` bytes. If they then cannot be read, the caller
    /// calls [`Self::refuse_read`].
    pub fn begin_read<'a, M: Memory>(
        &mut self,
        remote: Remote,
        len: u32,
        extent: u32,
        memory: &'a M,
    ) -> Result<ReadSource<'a, M>, Refusal> {
        let extent = extent.max(len);
        let bytes = self.resolve(remote, Access::REMOTE_READ, extent, memory);
        let bytes = bytes.ok_or_else(|| self.refuse_read(remote, extent, memory))?;
        Ok(ReadSource { memory, key: remote.key, bytes: bytes.first(len) })
    }

    /// The bytes for a READ that has been served before, if the peer may still have them. A refusal is
    /// no fault of the connection: the network may have delayed this copy of the request until
    /// after the READ completed, and its region was deregistered.
    pub fn repeat_read<'a, M: Memory>(
        &self,
        srq: Option<u32>,
        remote: Remote,
        len: u32,
        memory: &'a M,
    ) -> Option<ReadSource<'a, M>> {
        let mut rights = self.rights();
        if let (Some(number), Receives::Domain(domain, _)) = (srq, &self.receives) {
            rights.pd = domain.find(number)?.pd();
        }
        let region = self.reach(remote.key, memory);
        let bytes = rights.resolve(region, Access::REMOTE_READ, remote.iova, len)?;
        Some(ReadSource { memory, key: remote.key, bytes })
    }

    #[cold]
    pub fn refuse_read(&mut self, remote: Remote, len: u32, memory: &impl Memory) -> Refusal {
        self.refuse(self.diagnose(remote, Access::REMOTE_READ, len, memory))
    }

    /// Returns the previous value.
    pub fn run_atomic(
        &mut self,
        remote: Remote,
        atomic: Atomic,
        memory: &impl Memory,
    ) -> Result<u64, Refusal> {
        self.on_word(remote, Access::REMOTE_ATOMIC, memory, |word| memory.run_atomic(word, atomic))
    }

    pub fn run_command(
        &mut self,
        remote: Remote,
        command: Command,
        memory: &impl Memory,
    ) -> Result<(), Refusal> {
        match command {
            // The copy of an aligned word is one store.
            Command::AtomicWrite(bytes) => {
                let (qpn, purpose) = (self.qpn, Purpose::Write);
                let place = |to| memory.place(Placement { qpn, purpose, to }, bytes.as_slice(), 0);
                self.on_word(remote, Access::REMOTE_WRITE, memory, place)
                    .map(|()| memory.finish_writes())
            }
            Command::Flush(flush) => self.flush(remote, flush, memory),
        }
    }

    fn on_word<T>(
        &mut self,
        remote: Remote,
        needed: Access,
        memory: &impl Memory,
        work: impl FnOnce(Stretch) -> Result<T, Fault>,
    ) -> Result<T, Refusal> {
        if !remote.iova.is_multiple_of(Atomic::LEN.into()) {
            return Err(self.refuse(NakReason::Misaligned(remote.iova)));
        }
        let done = self
            .resolve(remote, needed, Atomic::LEN, memory)
            .and_then(|bytes| work(Stretch { key: remote.key, bytes }).ok());
        done.ok_or_else(|| self.refuse(self.diagnose(remote, needed, Atomic::LEN, memory)))
    }

    /// Earlier WRITEs have been placed, so they are visible already.
    fn flush(&mut self, remote: Remote, flush: Flush, memory: &impl Memory) -> Result<(), Refusal> {
        let needed = flush.needs();
        let whole = self.reach(remote.key, memory).filter(|_| flush.is_for_whole_region());
        let (remote, checked, len) = match whole {
            Some(region) => (Remote { iova: region.iova, ..remote }, 1, region.size()),
            None if flush.is_for_whole_region() => (remote, 1, 0),
            None => (remote, flush.len, flush.len.into()),
        };
        let persists = needed.contains(Access::FLUSH_PERSISTENT) && len > 0;
        let bytes = self.resolve(remote, needed, checked, memory);
        let bytes = bytes.filter(|&bytes| memory.loss(remote.key, bytes).is_none());
        let done = bytes.filter(|bytes| !persists || memory.persist(bytes.start(), len).is_ok());
        done.map(drop).ok_or_else(|| self.refuse(self.diagnose(remote, needed, checked, memory)))
    }

    /// The region that an rkey stands for on this QP.
    #[inline]
    fn reach(&self, key: Key, memory: &impl Memory) -> Option<Region> {
        memory.region(key).or_else(|| self.reach_window(key, memory))
    }

    #[cold]
    fn reach_window(&self, key: Key, memory: &impl Memory) -> Option<Region> {
        let (behind, view) = memory.with_window(key, |window| window.view(key, self.qpn))??;
        memory.region(behind).map(|_| view)
    }

    #[inline]
    pub(super) fn resolve(
        &self,
        remote: Remote,
        needed: Access,
        len: u32,
        memory: &impl Memory,
    ) -> Option<Span> {
        self.rights().resolve(self.reach(remote.key, memory), needed, remote.iova, len)
    }

    /// Why an access has failed.
    #[cold]
    pub(super) fn diagnose(
        &self,
        Remote { iova, key }: Remote,
        needed: Access,
        len: u32,
        memory: &impl Memory,
    ) -> NakReason {
        if !self.attributes.access.contains(needed) {
            NakReason::Forbidden(needed - self.attributes.access)
        } else if !self.rights().access.contains(needed) {
            NakReason::NoReadResources
        } else if len > limits::MAX_MESSAGE {
            NakReason::TooLong(len)
        } else {
            let key_error = KeyError::new(
                Sge { iova, len, key },
                self.reach(key, memory),
                self.config.pd,
                needed,
            );
            NakReason::Memory(key_error.with_loss(memory).remote())
        }
    }
}
