//! This process's registered memory, as the queues reach it.

use os::memory;
use queue::{Address, Atomic, Fault, Key, Memory, Region};

use crate::engine::Engine;

impl Memory for Engine {
    #[inline]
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
}
