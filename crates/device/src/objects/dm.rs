//! Device memory: memory of ours that the application reaches only by copies and requests.

use std::sync::Arc;

use memory::DeviceMemory;
use os::memory::Access;
use queue::{Address, Span};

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
    memory: DeviceMemory,
    len: u64,
    number: Number,
    context: Context,
}

impl Dm {
    pub fn new(context: &Context, len: u64, log_alignment: u32) -> Result<Self> {
        queue::Error::check_range("length", len, 1, MAX_DEVICE_MEMORY)?;
        queue::Error::check_range("log_align_req", log_alignment, 0, MAX_DEVICE_MEMORY.ilog2())?;
        let number = context.number(Kind::Dm)?;
        let memory = DeviceMemory::new(len)?;
        let mut quotas = lock(&number.engine.quotas);
        let left = MAX_DEVICE_MEMORY - quotas.device_memory;
        (len <= left).then_some(()).ok_or(Error::NoDeviceMemory { len, left })?;
        quotas.device_memory += len;
        drop(quotas);
        Ok(Self(Arc::new(Shared { memory, len, number, context: context.clone() })))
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

    pub(crate) fn locate(&self, offset: u64, len: u64) -> Result<Span> {
        let bytes = self.0.memory.span().part(offset, len);
        bytes.ok_or(Error::OutsideDeviceMemory { offset, len, size: self.0.len })
    }

    fn locate_words(&self, offset: u64, len: u64) -> Result<Span> {
        match (offset | len).is_multiple_of(WORD) {
            true => self.locate(offset, len),
            false => Err(Error::UnalignedCopy { offset, len }),
        }
    }

    pub fn write(&self, offset: u64, from: Address, len: u64) -> Result<()> {
        let _access = Access::begin();
        memory::copy_in(self.locate_words(offset, len)?, from).map_err(|_| Error::Inaccessible {
            start: from.0,
            len,
            write: false,
        })
    }

    pub fn read(&self, offset: u64, to: Span) -> Result<()> {
        let (_access, len) = (Access::begin(), to.size());
        memory::copy_in(to, self.locate_words(offset, len)?.start())
            .map_err(|_| Error::Inaccessible { start: to.start().0, len, write: true })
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
