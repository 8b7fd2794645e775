//! The application's registered memory. Every copy that a key allows passes through here.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use memory::RegionTable;
use os::memory::Access;
use queue::{Address, Atomic, Fault, Key, Loss, Memory, Region, Span, Window};
use shm::Endpoint;

mod pages;
mod tree;
mod watch;
mod windows;

pub(crate) use self::watch::WatchedPages;
pub(crate) use self::windows::Windows;
use crate::schedule::CaughtUp;

/// What stands behind the null region.
const STRETCH: usize = 16 << 10;
static ZEROS: [AtomicU8; STRETCH] = [const { AtomicU8::new(0) }; _];
static DISCARDED: [AtomicU8; STRETCH] = [const { AtomicU8::new(0) }; _];

/// The table of regions, and where local peers announce their copies through its keys.
#[derive(Clone)]
struct Keys {
    regions: RegionTable,
    endpoint: Arc<Endpoint>,
}

pub(crate) struct AppMemory {
    keys: Keys,
    pub windows: Windows,
}

impl AppMemory {
    pub fn new(regions: RegionTable, endpoint: Arc<Endpoint>) -> Self {
        Self { keys: Keys { regions, endpoint }, windows: Windows::default() }
    }

    /// Makes `key` reach `region`. One that has no `pages` follows whatever is mapped at its address.
    pub fn publish(&self, key: Key, region: &Region, pages: Option<WatchedPages>) {
        watch::publish(&self.keys, key, region, pages);
    }

    /// Returns once no thread of any process is using `key`.
    pub fn withdraw(&self, key: Key, _: CaughtUp) -> Option<WatchedPages> {
        watch::withdraw(&self.keys, key)
    }

    /// For a window, a region that has lost pages, or a key that has just gone.
    #[inline(never)]
    fn begin_unusual_access(&self, key: Key, bytes: Span) -> Option<Access> {
        // Where no memory is named, no key is checked.
        if bytes.size() == 0 {
            return Some(Access::begin());
        }
        loop {
            // The windows' lock cannot be taken during an access, since its holder may allocate.
            let (removals, region) = (self.windows.removals(), self.region_key(key)?);
            let access = Access::begin();
            if self.windows.removals() == removals {
                // In this order, a region that goes in between cannot pass for one without losses.
                let is_sound = self.keys.regions.is_whole(region)
                    || self.loss_in_region(region, bytes).is_none()
                        && self.region(region).is_some();
                return is_sound.then_some(access);
            }
        }
    }

    /// The key itself, or that of the region behind its window.
    fn region_key(&self, key: Key) -> Option<Key> {
        key.window().map_or(Some(key), |_| self.windows.with(key, |window| window.region())?)
    }

    fn loss_in_region(&self, key: Key, bytes: Span) -> Option<Loss> {
        let Address(start) = bytes.start();
        watch::loss(key, &self.region(key)?, start..start + bytes.size())
    }
}

impl Memory for AppMemory {
    #[inline(always)]
    fn region(&self, key: Key) -> Option<Region> {
        self.keys.regions.region(key)
    }

    #[inline]
    fn read(&self, from: Address, into: &mut [u8]) -> Result<(), Fault> {
        let _access = Access::begin();
        memory::read(from, into)
    }

    #[inline]
    fn write(&self, to: Span, bytes: &[u8]) -> Result<(), Fault> {
        memory::write(to, bytes)
    }

    fn atomic(&self, word: Span, operation: Atomic) -> Result<u64, Fault> {
        memory::atomic(word, operation)
    }

    #[inline(always)]
    fn access<T>(
        &self,
        key: Key,
        bytes: Span,
        copy: impl FnOnce() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let mut access = Access::begin();
        if !(self.keys.regions.is_whole(key) || key == Key::NULL) {
            drop(access);
            access = self.begin_unusual_access(key, bytes).ok_or(Fault)?;
        }
        let copied = copy();
        drop(access);
        copied
    }

    #[inline(always)]
    fn access_region<T>(&self, key: Key, copy: impl FnOnce(Region) -> T) -> Option<T> {
        let access = Access::begin();
        Some(copy(self.keys.regions.whole_region(key, &access)?))
    }

    fn loss(&self, key: Key, bytes: Span) -> Option<Loss> {
        self.loss_in_region(self.region_key(key)?, bytes)
    }

    fn with_window<T>(&self, key: Key, work: impl FnOnce(&mut Window) -> T) -> Option<T> {
        self.windows.with(key, work)
    }

    fn null(&self, write: bool) -> Option<Span> {
        Some(Span::of(if write { &DISCARDED } else { &ZEROS }))
    }

    fn persist(&self, start: Address, len: u64) -> Result<(), Fault> {
        os::memory::persist(start.0, len).map_err(|_| Fault)
    }
}
