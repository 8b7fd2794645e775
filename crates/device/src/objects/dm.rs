//! Device memory: memory of ours that the application reaches only by copies and requests.

use std::sync::Arc;

use os::mapping::{Mapping, Sharing};
use os::memory;
use queue::Address;

use super::Number;
use crate::{Context, Error, Kind, Result, lock};

/// How much a process can have, which is about what a NIC has.
pub const MAX_DEVICE_MEMORY: u64 = 256 << 10;
/// As on mlx5, copies move whole words.
const WORD: u64 = 4;

/// Each clone counts as a user.
#[derive(Clone)]
pub struct Dm(Arc<Shared>);

struct Shared {
    mapping: Mapping,
    len: u64,
    number: Number,
    context: Context,
}

impl Dm {
    pub fn new(context: &Context, len: u64, log_alignment: u32) -> Result<Self> {
        queue::Error::check_range("length", len, 1, MAX_DEVICE_MEMORY)?;
        queue::Error::check_range("log_align_req", log_alignment, 0, MAX_DEVICE_MEMORY.ilog2())?;
        let number = context.number(Kind::Dm)?;
        let size = len.next_multiple_of(8) as usize;
        let (mapping, _) = Mapping::create("softverbs-device-memory", size, Sharing::Writable)?;
        let mut quotas = lock(&number.engine.quotas);
        let left = MAX_DEVICE_MEMORY - quotas.device_memory;
        (len <= left).then_some(()).ok_or(Error::NoDeviceMemory { len, left })?;
        quotas.device_memory += len;
        drop(quotas);
        Ok(Self(Arc::new(Shared { mapping, len, number, context: context.clone() })))
    }

    pub fn id(&self) -> u32 {
        self.0.number.get()
    }

    pub(crate) fn number(&self) -> &Number {
        &self.0.number
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.context
    }

    pub(crate) fn locate(&self, offset: u64, len: u64) -> Result<Address> {
        match offset.checked_add(len).is_some_and(|end| end <= self.0.len) {
            true => Ok(Address(memory::address_of(self.0.mapping.words()) + offset)),
            false => Err(Error::OutsideDeviceMemory { offset, len, size: self.0.len }),
        }
    }

    fn locate_words(&self, offset: u64, len: u64) -> Result<u64> {
        match (offset | len).is_multiple_of(WORD) {
            true => Ok(self.locate(offset, len)?.0),
            false => Err(Error::UnalignedCopy { offset, len }),
        }
    }

    pub fn write(&self, offset: u64, from: u64, len: u64) -> Result<()> {
        let _access = memory::Access::begin();
        memory::copy_in(self.locate_words(offset, len)?, from, len as usize)
            .map_err(|_| Error::Inaccessible { start: from, len, write: false })
    }

    pub fn read(&self, offset: u64, to: u64, len: u64) -> Result<()> {
        let _access = memory::Access::begin();
        memory::copy_out(to, self.locate_words(offset, len)?, len as usize)
            .map_err(|_| Error::Inaccessible { start: to, len, write: true })
    }

    pub fn retire(&self) -> Result<()> {
        self.0.number.check_unused(&self.0)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        lock(&self.number.engine.quotas).device_memory -= self.len;
    }
}
