//! Asking the kernel for things on behalf of a range of the application's pages.

use std::ffi::c_void;
use std::io;

use rustix::io::Errno;
use rustix::mm::{self, Advice, MsyncFlags};

fn whole_pages(start: u64, len: u64) -> (*mut c_void, usize) {
    let lead = start % rustix::param::page_size() as u64;
    (
        std::ptr::with_exposed_provenance_mut((start - lead) as usize),
        len.saturating_add(lead) as usize,
    )
}

/// Linux can since 5.14. It checks the advice before it finds that there are no pages.
pub(crate) fn can_populate() -> bool {
    // SAFETY: the range is empty.
    unsafe { mm::madvise(std::ptr::null_mut(), 0, Advice::LinuxPopulateWrite) }.is_ok()
}

/// Brings the pages in, as reading or writing them would, without changing them.
pub fn populate(start: u64, len: u64, write: bool) -> io::Result<()> {
    let (start, len) = whole_pages(start, len);
    let advice = if write { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: this advice changes no contents and no mapping.
    match unsafe { mm::madvise(start, len, advice) } {
        Err(_) if !can_populate() => touch(start.addr() as u64, len as u64, write),
        populated => Ok(populated?),
    }
}

/// Uses each page. Adding zero atomically loses no store of another thread.
fn touch(start: u64, len: u64, write: bool) -> io::Result<()> {
    let touch_page = |page| match write {
        // SAFETY: adding zero changes nothing.
        true => unsafe { super::fetch_add(page, 0) }.map(drop),
        false => super::read(page, &mut [0]),
    };
    let mut pages = (start..start.saturating_add(len)).step_by(rustix::param::page_size());
    pages.try_for_each(touch_page).map_err(|_| Errno::FAULT.into())
}

/// Writes the pages to the file that they belong to, if there is one.
pub fn persist(start: u64, len: u64) -> io::Result<()> {
    let (start, len) = whole_pages(start, len);
    // SAFETY: this changes no contents and no mapping.
    Ok(unsafe { mm::msync(start, len, MsyncFlags::SYNC) }?)
}
