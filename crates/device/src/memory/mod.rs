//! The application's registered memory. Every copy that a key allows passes through here.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use control::ChaosKind;
use memory::RegionTable;
use os::memory::{Access, Maps};
use os::sanitizer::Unreported;
use queue::{
    Address, Atomic, Completion, Fault, Inbound, Key, Loss, Memory, Placement, Purpose, Region,
    Span, Stretch, Window,
};
use shm::Endpoint;
use wire::Qpn;

mod chaotic;
mod pages;
mod tree;
mod watch;
mod windows;

use self::chaotic::ChaoticWrites;
pub(crate) use self::watch::WatchedPages;
pub(crate) use self::windows::Windows;
use crate::monitor::Monitors;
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
    pub maps: Maps,
    pub windows: Windows,
    pub monitors: Monitors,
    chaotic: ChaoticWrites,
    /// Whether valgrind would take our own copies for the program's mistakes.
    has_marks: bool,
}

impl AppMemory {
    pub fn new(regions: RegionTable, endpoint: Arc<Endpoint>, monitors: Monitors) -> Self {
        let (windows, chaotic, has_marks) =
            (Windows::default(), ChaoticWrites::default(), monitors.marks.is_some());
        let (keys, maps) = (Keys { regions, endpoint }, Maps::open());
        Self { keys, maps, windows, monitors, chaotic, has_marks }
    }

    /// Runs `copy`, which writes `to` while the monitors are on.
    fn write_with<T>(
        &self,
        to: Stretch,
        copy: impl FnOnce() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let _no_checksum = self.monitors.ownership.before_write(to.bytes);
        self.access(to.key, to.bytes, copy)
    }

    #[inline(never)]
    fn place_monitored(
        &self,
        placement: Placement,
        payload: &(impl Inbound + ?Sized),
        offset: u32,
    ) -> Result<(), Fault> {
        let Placement { qpn, purpose, to } = placement;
        if purpose == Purpose::Result {
            self.monitors.ownership.on_arrival(qpn, qpn);
        }
        if !self.monitors.chaos.is_on() {
            return self.write_with(to, || payload.copy_to(offset, to.bytes, self));
        }
        let mut bytes = vec![0; to.bytes.size() as usize];
        payload.read(offset, &mut bytes)?;
        self.chaotic.place(self, placement, bytes)
    }

    /// Writes what chaos has left for the poll of this completion.
    pub fn fill_receive(&self, completion: &Completion) {
        if self.monitors.chaos.is_on() {
            self.chaotic.fill_receive(self, completion);
        }
    }

    /// The QP's completions will never be polled.
    pub fn forget_receives(&self, qpn: Qpn) {
        self.chaotic.forget(qpn);
    }

    /// Makes `key` reach `region`. One that has no `pages` follows whatever is mapped at its address.
    pub fn publish(&self, key: Key, region: &Region, pages: Option<WatchedPages>) {
        watch::publish(&self.keys, key, region, pages);
    }

    /// Returns once no thread of any process is using `key`.
    pub fn withdraw(&self, key: Key, _: CaughtUp) -> Option<WatchedPages> {
        if self.monitors.chaos.is_on() {
            self.chaotic.fill_receives_in(self, key);
        }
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
        let (_access, _unreported) = (Access::begin(), self.has_marks.then(Unreported::begin));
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
        let (mut access, _unreported) = (Access::begin(), self.has_marks.then(Unreported::begin));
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
        let (access, _unreported) = (Access::begin(), self.has_marks.then(Unreported::begin));
        Some(copy(self.keys.regions.whole_region(key, &access)?))
    }

    #[inline(always)]
    fn is_monitored(&self) -> bool {
        self.monitors.is_on()
    }

    #[inline(always)]
    fn place(
        &self,
        placement: Placement,
        payload: &(impl Inbound + ?Sized),
        offset: u32,
    ) -> Result<(), Fault> {
        if self.is_monitored() {
            return self.place_monitored(placement, payload, offset);
        }
        let Stretch { key, bytes } = placement.to;
        self.access(
            key,
            bytes,
            #[inline(always)]
            || payload.copy_to(offset, bytes, self),
        )
    }

    fn run_atomic(&self, word: Stretch, operation: Atomic) -> Result<u64, Fault> {
        let run = || self.atomic(word.bytes, operation);
        match (self.is_monitored(), self.monitors.chaos.is_on()) {
            (false, _) => self.access(word.key, word.bytes, run),
            (true, false) => self.write_with(word, run),
            (true, true) => self.chaotic.run_atomic(self, word, operation),
        }
    }

    #[inline(always)]
    fn before_request(&self, qpn: Qpn, from: Qpn, is_write: bool) {
        if self.is_monitored() {
            self.monitors.ownership.on_arrival(qpn, from);
            if !is_write {
                self.finish_writes();
            }
        }
    }

    #[inline(always)]
    fn finish_writes(&self) {
        if self.monitors.chaos.has(ChaosKind::RelaxedOrder) {
            self.chaotic.finish_relaxed(self);
        }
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
