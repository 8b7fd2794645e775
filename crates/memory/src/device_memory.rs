//! Memory of our own that a region can stand for.

use std::io;

use os::mapping::{Mapping, Sharing};
use queue::{Address, Span};

pub struct DeviceMemory {
    mapping: Mapping,
    len: u64,
}

impl DeviceMemory {
    pub fn new(len: u64) -> io::Result<Self> {
        let size = len.next_multiple_of(8) as usize;
        let (mapping, _) = Mapping::create("softverbs-device-memory", size, Sharing::Writable)?;
        Ok(Self { mapping, len })
    }

    /// Withdraw any region that stands for it before dropping this.
    pub fn span(&self) -> Span {
        // SAFETY: the mapping is of atomic words, and each of its regions keeps it alive.
        unsafe { Span::new(Address(os::memory::address_of(self.mapping.words())), self.len) }
    }
}
