//! Memory regions and the rights that their keys give.

use std::fmt;

use wire::Qpn;

use crate::{Error, Fault, Inbound, KeyError, Memory, Placement, Purpose, Sge, Span, Stretch};

/// An lkey or rkey: a place among the regions and windows, above a random tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Key(pub u32);

impl Key {
    pub const TAG_BITS: u32 = 14;
    pub const PLACES: u32 = 1 << (32 - Self::TAG_BITS);
    /// Regions have the places below this, and windows those above. Both are numbered from 1.
    pub const WINDOWS: u32 = Self::PLACES / 4 * 3;
    /// The lkey of every null region.
    pub const NULL: Self = Self(Self::WINDOWS << Self::TAG_BITS | 0x700);

    pub fn for_region(number: u32, random: u32) -> Self {
        Self(number << Self::TAG_BITS | (random % (1 << Self::TAG_BITS)))
    }

    pub fn for_window(number: u32, random: u32) -> Self {
        Self::for_region(Self::WINDOWS + number, random)
    }

    /// The part of a window's key that each bind chooses.
    pub fn with_low_byte(self, byte: u8) -> Self {
        Self(self.0 & !0xff | u32::from(byte))
    }

    #[inline]
    pub fn place(self) -> u32 {
        self.0 >> Self::TAG_BITS
    }

    /// The number of the window that this key would belong to.
    pub fn window(self) -> Option<u32> {
        self.place().checked_sub(Self::WINDOWS)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// Names a protection domain within its process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PdId(pub u32);

bitflags::bitflags! {
    /// The values are those of `enum ibv_access_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
        const REMOTE_ATOMIC = 1 << 3;
        const MW_BIND = 1 << 4;
        const ZERO_BASED = 1 << 5;
        const ON_DEMAND = 1 << 6;
        const FLUSH_GLOBAL = 1 << 8;
        const FLUSH_PERSISTENT = 1 << 9;
        /// In C it is bit 20, for which the table of regions has no room.
        const RELAXED_ORDERING = 1 << 14;
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> =
            self.iter_names().map(|(name, _)| format!("IBV_ACCESS_{name}")).collect();
        f.write_str(&names.join(" | "))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub pd: PdId,
    pub access: Access,
    pub memory: Span,
    /// The address by which work requests name its start.
    pub iova: u64,
}

impl Region {
    #[inline(always)]
    pub fn size(&self) -> u64 {
        self.memory.size()
    }

    /// Refuses what cannot be registered, whatever memory is behind it.
    pub fn check(&self) -> Result<(), Error> {
        let changed_remotely = self.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        if changed_remotely && !self.access.contains(Access::LOCAL_WRITE) {
            return Err(Error::RemoteWithoutLocalWrite(self.access));
        }
        match [self.memory.start().0, self.iova]
            .into_iter()
            .find(|at| at.checked_add(self.size()).is_none())
        {
            Some(start) => Err(Error::RangeWraps { start, len: self.size() }),
            None => Ok(()),
        }
    }

    /// Where `len` bytes at `iova` are, if a QP of `pd` may reach them with `needed` rights.
    #[inline]
    pub fn resolve(&self, pd: PdId, needed: Access, iova: u64, len: u32) -> Option<Span> {
        let bytes = self.memory.part(iova.checked_sub(self.iova)?, len.into())?;
        (self.pd == pd && self.access.contains(needed)).then_some(bytes)
    }
}

/// A request's local buffer: its scatter/gather list, and what using it takes.
#[derive(Clone, Copy)]
pub(crate) struct Buffer<'a> {
    pub sges: &'a [Sge],
    pub pd: PdId,
    pub needed: Access,
}

impl Buffer<'_> {
    /// Visits the memory that holds `len` bytes from `offset` on. The list must be that long.
    /// Keys are checked on each visit, so that deregistration takes effect inside a message.
    #[inline(always)]
    pub fn visit(
        self,
        mut offset: u32,
        mut len: u32,
        memory: &impl Memory,
        mut visitor: impl FnMut(Span) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        for sge in self.sges {
            if len == 0 {
                break;
            }
            if offset >= sge.len {
                offset -= sge.len;
                continue;
            }
            let part = len.min(sge.len - offset);
            let done = memory.access_region(
                sge.key,
                #[inline(always)]
                |region| visitor(self.part_of(sge, region, offset, part).ok_or(Fault)?),
            );
            match done {
                Some(done) => done?,
                None => self.visit_unusual(sge, (offset, part), memory, &mut visitor)?,
            }
            (offset, len) = (0, len - part);
        }
        Ok(())
    }

    #[inline(always)]
    fn part_of(self, sge: &Sge, region: Region, offset: u32, len: u32) -> Option<Span> {
        region.resolve(self.pd, self.needed, sge.iova, sge.len)?.part(offset.into(), len.into())
    }

    /// For a region that has lost pages, or the null region, which is one stretch many times over.
    #[cold]
    fn visit_unusual(
        self,
        sge: &Sge,
        (offset, mut left): (u32, u32),
        memory: &impl Memory,
        mut visitor: impl FnMut(Span) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let stretch = match memory.region(sge.key) {
            Some(region) => self.part_of(sge, region, offset, left),
            None if sge.key == Key::NULL => memory.null(!self.needed.is_empty()),
            None => None,
        };
        let stretch = stretch.ok_or(Fault)?;
        while left > 0 {
            let bytes = stretch.first(left);
            memory.access(sge.key, bytes, || visitor(bytes))?;
            left -= bytes.size() as u32;
        }
        Ok(())
    }

    /// The memory that holds `len` bytes from `offset` on, each part with how many of them come
    /// before it. The null region has none.
    pub fn stretches(
        self,
        mut offset: u32,
        len: u32,
        memory: &impl Memory,
    ) -> Result<Vec<(u32, Stretch)>, Fault> {
        let (mut stretches, mut found) = (Vec::new(), 0);
        for sge in self.sges {
            let part = (len - found).min(sge.len.saturating_sub(offset));
            if part > 0 && sge.key != Key::NULL {
                let bytes =
                    memory.region(sge.key).and_then(|it| self.part_of(sge, it, offset, part));
                stretches.push((found, Stretch { key: sge.key, bytes: bytes.ok_or(Fault)? }));
            }
            (offset, found) = (offset.saturating_sub(sge.len), found + part);
        }
        Ok(stretches)
    }

    /// Why a visit has failed.
    #[cold]
    pub fn diagnose(self, memory: &impl Memory) -> KeyError {
        let key_errors = || {
            let sges = self.sges.iter().filter(|sge| sge.len > 0 && sge.key != Key::NULL);
            sges.map(|&sge| {
                KeyError::new(sge, memory.region(sge.key), self.pd, self.needed).with_loss(memory)
            })
        };
        let key_error = key_errors().find(KeyError::is_denied);
        let key_error = key_error.or_else(|| key_errors().find(KeyError::is_lost));
        let key_error =
            key_error.or_else(|| key_errors().find(|key_error| key_error.is_unreadable(memory)));
        key_error.or_else(|| key_errors().next()).unwrap_or_default()
    }

    #[inline(never)]
    pub fn check(self, len: u32, memory: &impl Memory) -> Result<(), Fault> {
        self.visit(0, len, memory, |_| Ok(()))
    }

    #[inline(never)]
    fn scatter_monitored(
        self,
        (qpn, purpose): (Qpn, Purpose),
        offset: u32,
        payload: &(impl Inbound + ?Sized),
        memory: &impl Memory,
    ) -> Result<(), Fault> {
        let stretches = self.stretches(offset, payload.size(), memory)?;
        let is_split = stretches.len() > 1 && matches!(purpose, Purpose::WholeReceive(_));
        let purpose = if is_split { Purpose::PartOfReceive } else { purpose };
        stretches.into_iter().try_for_each(|(offset, to)| {
            memory.place(Placement { qpn, purpose, to }, payload, offset)
        })
    }

    #[inline(always)]
    pub fn scatter(
        self,
        arrival: (Qpn, Purpose),
        offset: u32,
        payload: &(impl Inbound + ?Sized),
        memory: &impl Memory,
    ) -> Result<(), Fault> {
        if memory.is_monitored() {
            return self.scatter_monitored(arrival, offset, payload, memory);
        }
        let mut placed = 0;
        self.visit(offset, payload.size(), memory, |to| {
            let offset = placed;
            placed += to.size() as u32;
            payload.copy_to(offset, to, memory)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn region() -> Region {
        let memory = Span::UNMAPPED.first(50);
        Region { pd: PdId(1), access: Access::REMOTE_READ, memory, iova: 100 }
    }

    #[test]
    fn a_key_reaches_its_region_and_nothing_else() {
        let read = |iova, len| region().resolve(PdId(1), Access::REMOTE_READ, iova, len);
        assert_eq!(read(100, 50), Some(region().memory));
        assert_eq!(read(149, 1), region().memory.part(49, 1));
        assert_eq!([read(99, 1), read(149, 2), read(u64::MAX, 200)], [None; 3]);
        assert_eq!(region().resolve(PdId(2), Access::REMOTE_READ, 100, 1), None);
        assert_eq!(region().resolve(PdId(1), Access::REMOTE_WRITE, 100, 1), None);
    }

    #[test]
    fn impossible_regions_are_refused() {
        assert_eq!(region().check(), Ok(()));
        assert!(Region { access: Access::REMOTE_ATOMIC, ..region() }.check().is_err());
        assert!(Region { iova: u64::MAX - 49, ..region() }.check().is_err());
    }
}
