//! A process's regions, by key. It is in a file that only the owner can write, so that peers on the
//! same host can check a key without asking.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use os::mapping::{Mapping, Sharing, View};
use queue::{Access, Address, Key, PdId, Region, Remote, Rights, Span};

/// What the file has besides, for anything else that peers only read. That spares them a mapping.
pub const SPARE_WORDS: usize = (4 << 14) + 512;
const REGION_WORDS: usize = 4;
const WORDS: usize = Key::PLACES as usize * REGION_WORDS;
const FILE_LEN: usize = 8 * (SPARE_WORDS + WORDS);

/// In a region's first word: some of its pages are no longer those that were registered.
const HAS_LOST_PAGES: u64 = 1 << 63;

#[derive(Clone)]
pub struct RegionTable(View<WORDS>);

impl RegionTable {
    /// So many PDs fit an entry.
    pub const PDS: usize = 1 << 16;

    /// Also returns the spare words, and the file for peers.
    pub fn create() -> io::Result<(Self, View<SPARE_WORDS>, OwnedFd)> {
        let (mapping, file) = Mapping::create("softverbs-regions", FILE_LEN, Sharing::ReadOnly)?;
        let (table, spare) = Self::in_mapping(mapping.into());
        Ok((table, spare, file))
    }

    fn in_mapping(mapping: Arc<Mapping>) -> (Self, View<SPARE_WORDS>) {
        (Self(View::new(mapping.clone(), SPARE_WORDS)), View::new(mapping, 0))
    }

    #[inline]
    fn entry(&self, key: Key) -> &[AtomicU64; REGION_WORDS] {
        &self.0.words().as_chunks().0[key.place() as usize]
    }

    /// The key's place must be free.
    pub fn publish(&self, key: Key, region: &Region, is_whole: bool) {
        let [head, start, iova, len] = self.entry(key);
        start.store(region.memory.start().0, Relaxed);
        iova.store(region.iova, Relaxed);
        len.store(region.size(), Relaxed);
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
    pub fn revoke(&self, key: Key) {
        self.entry(key)[0].store(0, Relaxed);
    }

    #[inline(always)]
    pub fn region(&self, key: Key) -> Option<Region> {
        let [head, start, iova, len] = self.entry(key);
        let word = head.load(Acquire) & !HAS_LOST_PAGES;
        let (start, iova, len) = (start.load(Relaxed), iova.load(Relaxed), len.load(Relaxed));
        // The place may have gone to another region while we read.
        fence(Acquire);
        if word == 0 || word as u32 != key.0 || head.load(Relaxed) & !HAS_LOST_PAGES != word {
            return None;
        }
        // SAFETY: `publish` has stored these together. `PeerRegions` hands no span out.
        Some(unsafe { unpack(word, start, iova, len) })
    }

    /// Like [`Self::region`], if that has lost no page. Its place is not reused during an access.
    #[inline(always)]
    pub fn whole_region(&self, key: Key, _: &os::memory::Access) -> Option<Region> {
        let [head, start, iova, len] = self.entry(key);
        let word = head.load(Acquire);
        if word as u32 != key.0 || word as i64 <= 0 {
            return None;
        }
        // SAFETY: `publish` has stored these together, and a withdrawal waits for the access.
        Some(unsafe { unpack(word, start.load(Relaxed), iova.load(Relaxed), len.load(Relaxed)) })
    }
}

/// # Safety
/// `start` and `len` are those of one span.
#[inline(always)]
unsafe fn unpack(head: u64, start: u64, iova: u64, len: u64) -> Region {
    Region {
        pd: PdId((head >> 32) as u32 & 0xffff),
        access: Access::from_bits_retain((head >> 48) as u32),
        // SAFETY: the caller's promise.
        memory: unsafe { Span::new(Address(start), len) },
        iova,
    }
}

/// Another process's table.
#[derive(Clone)]
pub struct PeerRegions(RegionTable);

impl PeerRegions {
    pub fn open(file: impl AsFd) -> io::Result<(Self, View<SPARE_WORDS>)> {
        let mapping = Mapping::open(file, FILE_LEN, Sharing::ReadOnly)?;
        let (table, spare) = RegionTable::in_mapping(mapping.into());
        Ok((Self(table), spare))
    }

    pub fn access(&self, key: Key) -> Option<Access> {
        self.0.region(key).map(|region| region.access)
    }

    /// Where `len` bytes at `remote` are in that process, if a QP with `rights` may reach them and
    /// the region has lost no page.
    #[inline]
    pub fn resolve(
        &self,
        rights: Rights,
        needed: Access,
        remote: Remote,
        len: u32,
    ) -> Option<Address> {
        let region = self.0.region(remote.key).filter(|_| self.0.is_whole(remote.key));
        rights.resolve(region, needed, remote.iova, len).map(Span::start)
    }
}
