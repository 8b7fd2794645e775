//! This process's registered memory, as the queues reach it.

use std::sync::atomic::AtomicU8;

use os::memory;
use queue::{Address, Atomic, Fault, Key, Memory, Region, Window};

use crate::engine::Engine;

/// What stands behind the null region.
const STRETCH: usize = 16 << 10;
static ZEROS: [AtomicU8; STRETCH] = [const { AtomicU8::new(0) }; _];
static DISCARDED: [AtomicU8; STRETCH] = [const { AtomicU8::new(0) }; _];

impl Memory for Engine {
    #[inline(always)]
    fn region(&self, key: Key) -> Option<Region> {
        self.endpoint.grants.region(key)
    }

    #[inline]
    fn read(&self, from: Address, into: &mut [u8]) -> Result<(), Fault> {
        memory::read(from.0, into).map_err(|_| Fault)
    }

    #[inline]
    fn write(&self, to: Address, bytes: &[u8]) -> Result<(), Fault> {
        memory::write(to.0, bytes).map_err(|_| Fault)
    }

    fn atomic(&self, at: Address, operation: Atomic) -> Result<u64, Fault> {
        match operation {
            Atomic::FetchAdd(amount) => memory::fetch_add(at.0, amount),
            Atomic::CompareSwap { expected, new } => memory::compare_swap(at.0, expected, new),
        }
        .map_err(|_| Fault)
    }

    fn with_window<T>(&self, key: Key, work: impl FnOnce(&mut Window) -> T) -> Option<T> {
        self.windows.with(key, work)
    }

    fn null(&self, write: bool) -> Option<(Address, u32)> {
        Some((Address(memory::address_of(if write { &DISCARDED } else { &ZEROS })), STRETCH as u32))
    }

    fn persist(&self, start: Address, len: u64) -> Result<(), Fault> {
        memory::persist(start.0, len).map_err(|_| Fault)
    }
}
