//! What a process lets its peers copy directly. Only the owner can write this table.
//!
//! It is also the owner's own table of regions, so there is nothing to keep in step.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use os::liveness::{self, Liveness};
use os::mapping::{Mapping, Sharing, View};
use queue::{Access, Address, Key, PdId, Region, Rights};
use wire::Qpn;

use crate::Epoch;

const REGION_WORDS: usize = 4;
/// A word for each QP, then the regions, then whether the owner lives.
const LEN: usize = 8 * (Qpn::PER_SLOT + Key::PLACES as usize * REGION_WORDS + liveness::WORDS);
/// In a region's first word: some of its pages are no longer those that were registered.
const HAS_LOST_PAGES: u64 = 1 << 63;

/// A QP's leave for one connection, whose first request showed that the two ends agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub requester: Qpn,
    pub epoch: Epoch,
    pub rights: Rights,
}

impl Grant {
    /// Never zero, since no QP has number 0.
    fn pack(self) -> u64 {
        let Rights { pd, access } = self.rights;
        u64::from(self.requester.get())
            | u64::from(self.epoch.0) << 24
            | u64::from(access.bits() & 0xf) << (24 + Epoch::BITS)
            | u64::from(pd.0) << 48
    }

    fn unpack(word: u64) -> Self {
        let access = Access::from_bits_truncate((word >> (24 + Epoch::BITS)) as u32 & 0xf);
        let rights = Rights { pd: PdId((word >> 48) as u32), access };
        Self { requester: Qpn::new(word as u32), epoch: Epoch::new((word >> 24) as u32), rights }
    }
}

#[derive(Clone)]
pub struct Grants(View<{ LEN / 8 }>);

impl Grants {
    pub const PDS: usize = 1 << 16;

    pub(crate) fn create() -> io::Result<(Self, OwnedFd)> {
        let (mapping, file) = Mapping::create("softverbs-grants", LEN, Sharing::ReadOnly)?;
        Ok((Self(View::new(mapping, 0)), file))
    }

    pub(crate) fn open(file: impl AsFd) -> io::Result<Self> {
        Mapping::open(file, LEN, Sharing::ReadOnly).map(|mapping| Self(View::new(mapping, 0)))
    }

    #[inline]
    fn entry(&self, key: Key) -> &[AtomicU64; REGION_WORDS] {
        &self.0.words()[Qpn::PER_SLOT..].as_chunks().0[key.place() as usize]
    }

    /// That of the thread which peers name in their copies.
    #[inline]
    pub fn liveness(&self) -> Liveness<'_> {
        Liveness::new(self.0.words().last_chunk().expect("the table ends with these words"))
    }

    /// The key's place must be free.
    pub fn publish_region(&self, key: Key, region: &Region, is_whole: bool) {
        let [head, start, iova, len] = self.entry(key);
        start.store(region.start.0, Relaxed);
        iova.store(region.iova, Relaxed);
        len.store(region.len, Relaxed);
        let rights = u64::from(region.pd.0) << 32 | u64::from(region.access.bits()) << 48;
        head.store(u64::from(key.0) | rights | if is_whole { 0 } else { HAS_LOST_PAGES }, Release);
    }

    /// Says whether a region has all the pages that were registered. Calls that change one key
    /// must not overlap.
    pub fn set_whole(&self, key: Key, is_whole: bool) {
        let head = &self.entry(key)[0];
        match head.load(Relaxed) {
            0 => {}
            word if is_whole => head.store(word & !HAS_LOST_PAGES, Relaxed),
            word => head.store(word | HAS_LOST_PAGES, Relaxed),
        }
    }

    /// Whether `key` is a region's, and that has lost no page.
    #[inline(always)]
    pub fn is_whole(&self, key: Key) -> bool {
        let word = self.entry(key)[0].load(Relaxed);
        word as u32 == key.0 && word as i64 > 0
    }

    /// No access begins after this. Those under way must still be waited for.
    pub fn revoke_region(&self, key: Key) {
        self.entry(key)[0].store(0, Relaxed);
    }

    #[inline(always)]
    pub fn region(&self, key: Key) -> Option<Region> {
        let [head, start, iova, len] = self.entry(key);
        let word = head.load(Acquire) & !HAS_LOST_PAGES;
        let region = Region {
            pd: PdId((word >> 32) as u32 & 0xffff),
            access: Access::from_bits_retain((word >> 48) as u32),
            start: Address(start.load(Relaxed)),
            iova: iova.load(Relaxed),
            len: len.load(Relaxed),
        };
        // The place may have gone to another region while we read.
        fence(Acquire);
        (word != 0 && word as u32 == key.0 && head.load(Relaxed) & !HAS_LOST_PAGES == word)
            .then_some(region)
    }

    pub fn grant(&self, qpn: Qpn, grant: Grant) {
        self.0.words()[qpn.index()].store(grant.pack(), Release);
    }

    /// No copy begins after this. One under way must still be waited for.
    pub fn revoke_grant(&self, qpn: Qpn) {
        self.0.words()[qpn.index()].store(0, Relaxed);
    }

    #[inline]
    pub(crate) fn granted(&self, qpn: Qpn) -> Grant {
        Grant::unpack(self.0.words()[qpn.index()].load(Acquire))
    }
}
