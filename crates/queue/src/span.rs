//! The only name for memory that may be written.

use std::sync::atomic::AtomicU8;

use crate::Address;

/// Bytes that the application has lent to the device. Others may change them, so they are never a
/// slice. Safe code can only narrow a span, so it cannot name anything else for a copy to write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    start: u64,
    len: u64,
}

impl Span {
    /// # Safety
    /// The bytes may be written at any time while the key that stands for them is valid, or during
    /// the call that was given them. They need not be mapped.
    #[expect(unsafe_code, reason = "this is the promise that all writes rest on")]
    #[inline(always)]
    pub const unsafe fn new(start: Address, len: u64) -> Self {
        Self { start: start.0, len }
    }

    pub fn of(bytes: &'static [AtomicU8]) -> Self {
        Self { start: bytes.as_ptr().expose_provenance() as u64, len: bytes.len() as u64 }
    }

    /// Where no process can have memory, for a [`crate::Memory`] that only pretends.
    pub const UNMAPPED: Self = Self { start: 0xffff_8000_0000_0000, len: 1 << 46 };

    #[inline(always)]
    pub fn start(self) -> Address {
        Address(self.start)
    }

    #[inline(always)]
    pub fn size(self) -> u64 {
        self.len
    }

    #[inline(always)]
    pub fn part(self, offset: u64, len: u64) -> Option<Self> {
        (offset.checked_add(len)? <= self.len)
            .then_some(Self { start: self.start.wrapping_add(offset), len })
    }

    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.start.saturating_add(other.len)
            && other.start < self.start.saturating_add(self.len)
    }

    /// The first `len` bytes, or all if there are fewer.
    #[inline(always)]
    pub fn first(self, len: u32) -> Self {
        Self { len: self.len.min(len.into()), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_cannot_be_widened() {
        let span = Span::UNMAPPED.part(8, 16).unwrap();
        assert_eq!(span.part(15, 1).unwrap().start().0, span.start().0 + 15);
        assert_eq!([span.part(15, 2), span.part(17, 0), span.part(u64::MAX, 2)], [None; 3]);
        assert_eq!(span.first(17), span);
    }
}
