//! Keeping a mapped file in existence, as a NIC's pinned pages do.

use std::ffi::c_void;

use rustix::mm::{self, MremapFlags};
use rustix::param::page_size;

/// A second mapping of one page. While it lasts, no other file gets this one's inode number.
pub struct FileHold(usize);

impl FileHold {
    /// For the shared mapping at `page`. It does not allocate.
    pub fn new(page: u64) -> Option<Self> {
        // SAFETY: an old size of 0 leaves the mapping as it is, and the kernel picks a free address.
        let copy = unsafe { mm::mremap(page as *mut c_void, 0, page_size(), MremapFlags::MAYMOVE) };
        copy.ok().map(|address| Self(address as usize))
    }
}

impl Drop for FileHold {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing points into it.
        let _ = unsafe { mm::munmap(self.0 as *mut c_void, page_size()) };
    }
}
