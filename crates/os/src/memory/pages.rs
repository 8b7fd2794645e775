//! Asking the kernel for things on behalf of a range of the application's pages.

use std::ffi::c_void;
use std::io;

use rustix::mm::{self, Advice, MsyncFlags};

fn whole_pages(start: u64, len: u64) -> (*mut c_void, usize) {
    let lead = start % rustix::param::page_size() as u64;
    (
        std::ptr::with_exposed_provenance_mut((start - lead) as usize),
        len.saturating_add(lead) as usize,
    )
}

/// Brings the pages in, as reading or writing them would, without changing them.
pub fn populate(start: u64, len: u64, write: bool) -> io::Result<()> {
    let (start, len) = whole_pages(start, len);
    let advice = if write { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: this advice changes no contents and no mapping.
    Ok(unsafe { mm::madvise(start, len, advice) }?)
}

/// Writes the pages to the file that they belong to, if there is one.
pub fn persist(start: u64, len: u64) -> io::Result<()> {
    let (start, len) = whole_pages(start, len);
    // SAFETY: this changes no contents and no mapping.
    Ok(unsafe { mm::msync(start, len, MsyncFlags::SYNC) }?)
}
