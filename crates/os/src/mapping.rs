//! Memory shared with other processes.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::fork::Generation;

/// Who besides its creator may write a shared file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    ReadOnly,
    Writable,
}

/// A mapped memfd. A forked child does not inherit it, and must not use an inherited value.
pub struct Mapping {
    start: NonNull<AtomicU64>,
    len: usize,
    generation: Generation,
}

// SAFETY: the memory is only ever handed out as atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Creates `len` zeroed bytes, which take up memory only once touched.
    pub fn create(name: &str, len: usize, sharing: Sharing) -> io::Result<(Self, OwnedFd)> {
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        crate::file_size::check(len as u64)?;
        fs::ftruncate(&file, len as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        let mapping = Self::open(&file, len, Sharing::Writable)?;
        if sharing == Sharing::ReadOnly {
            // This only guards against a peer's bugs, and Linux has it since 5.1.
            let _ = fs::fcntl_add_seals(&file, SealFlags::FUTURE_WRITE);
        }
        Ok((mapping, file))
    }

    /// Maps another process's file. It must be sealed, or shrinking it would crash us.
    pub fn open(file: impl AsFd, len: usize, sharing: Sharing) -> io::Result<Self> {
        let sealed = fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !sealed || fs::fstat(&file)?.st_size != len as i64 {
            let cause = format!("shared memory is not sealed at {len} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        }
        Self::map(file, 0, len, sharing)
    }

    /// Maps `len` bytes from `offset` on, of a file that is sealed against shrinking and is
    /// lengthened to hold them.
    pub fn extend(file: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        if !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        crate::file_size::check(offset + len as u64)?;
        fs::ftruncate(&file, offset + len as u64)?;
        Self::map(file, offset, len, Sharing::Writable)
    }

    fn map(file: impl AsFd, offset: u64, len: usize, sharing: Sharing) -> io::Result<Self> {
        // A private mapping that is never written shows the file's pages, and older kernels
        // refuse even a read-only shared mapping of a file that is sealed against writing.
        let (protection, flags) = match sharing {
            Sharing::ReadOnly => (ProtFlags::READ, MapFlags::PRIVATE),
            Sharing::Writable => (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED),
        };
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, protection, flags, file, offset)? };
        let mapping = Self {
            start: NonNull::new(start.cast()).expect("mmap never picks address 0"),
            len,
            generation: Generation::current(),
        };
        // SAFETY: the range is the mapping just made.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork)? };
        Ok(mapping)
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, cannot shrink and lives as long as `self`. Atomics
        // accept any bits and any concurrent change.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len / 8) }
    }
}

pub(crate) fn can_seal_against_writers() -> bool {
    // gVisor accepts the seal and ignores it, so only an attempt to write tells.
    Mapping::create("softverbs-probe", 8, Sharing::ReadOnly)
        .is_ok_and(|(_, file)| Mapping::open(file, 8, Sharing::Writable).is_err())
}

/// `N` words of a mapping, which can be reached without a check.
#[derive(Clone)]
pub struct View<const N: usize> {
    start: NonNull<[AtomicU64; N]>,
    _mapping: Arc<Mapping>,
}

// SAFETY: as for the mapping.
unsafe impl<const N: usize> Send for View<N> {}
// SAFETY: as for the mapping.
unsafe impl<const N: usize> Sync for View<N> {}

impl<const N: usize> View<N> {
    /// Panics unless the mapping has `N` words from `first` on.
    pub fn new(mapping: impl Into<Arc<Mapping>>, first: usize) -> Self {
        let mapping = mapping.into();
        let words = mapping.words()[first..].first_chunk().expect("the view lies in its mapping");
        Self { start: NonNull::from(words), _mapping: mapping.clone() }
    }

    #[inline(always)]
    pub fn words(&self) -> &[AtomicU64; N] {
        // SAFETY: it was taken from the mapping, which we keep.
        unsafe { self.start.as_ref() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            // SAFETY: the range is ours, and nothing borrows it any more.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn a_reader_sees_later_writes_and_cannot_write() {
        let (owner, file) = Mapping::create("test", 4096, Sharing::ReadOnly).unwrap();
        let reader = Mapping::open(&file, 4096, Sharing::ReadOnly).unwrap();
        assert_eq!(reader.words()[511].load(Relaxed), 0);
        owner.words()[511].store(7, Relaxed);
        assert_eq!(reader.words()[511].load(Relaxed), 7);
        assert!(Mapping::open(&file, 4096, Sharing::Writable).is_err());
    }

    #[test]
    fn a_file_that_is_short_or_could_shrink_is_refused() {
        let (_, short) = Mapping::create("test", 4096, Sharing::Writable).unwrap();
        assert!(Mapping::open(short, 8192, Sharing::Writable).is_err());
        let unsealed = fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
        fs::ftruncate(&unsealed, 4096).unwrap();
        assert!(Mapping::open(unsealed, 4096, Sharing::Writable).is_err());
    }
}
