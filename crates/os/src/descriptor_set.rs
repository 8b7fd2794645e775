//! A set of descriptor numbers for a fork handler.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

/// A bit for each descriptor up to Linux's default `fs.nr_open`. It needs no lock, so a child
/// can read it whatever its parent's other threads were doing.
pub struct DescriptorSet([AtomicU64; 1 << 14]);

impl DescriptorSet {
    pub const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; _])
    }

    pub fn insert(&self, fd: RawFd) {
        if let Some(word) = self.0.get(fd as usize / 64) {
            word.fetch_or(1 << (fd % 64), AcqRel);
        }
    }

    pub fn remove(&self, fd: RawFd) {
        if let Some(word) = self.0.get(fd as usize / 64) {
            word.fetch_and(!(1 << (fd % 64)), AcqRel);
        }
    }

    /// Empty words are only read, which spares a child the copying of their pages.
    pub fn drain(&self) -> impl Iterator<Item = RawFd> {
        let used = (0..).zip(&self.0).filter(|(_, word)| word.load(Relaxed) != 0);
        used.flat_map(|(index, word)| {
            let bits = word.swap(0, Relaxed);
            (0..64).filter(move |bit| bits >> bit & 1 != 0).map(move |bit| index * 64 + bit)
        })
    }
}
