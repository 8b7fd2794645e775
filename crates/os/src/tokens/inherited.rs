//! What becomes of an event queue's descriptor in a forked child.
//!
//! Only the parent fills the queue, and a daemon's parent exits. So the child gets a descriptor of
//! its own that is readable at once, and its next call says what is wrong or attaches afresh.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::eventfd;
use rustix::fs;

use crate::descriptors::Set;

static DESCRIPTORS: Set = Set::new();
/// The device number that eventfds show, or 0 before the first is made.
static DEVICE: AtomicU64 = AtomicU64::new(0);

pub fn replace_in_children(fd: BorrowedFd<'_>) -> io::Result<()> {
    if DEVICE.load(Relaxed) == 0 {
        DEVICE.store(fs::fstat(fd)?.st_dev, Relaxed);
    }
    DESCRIPTORS.insert(fd.as_raw_fd());
    Ok(())
}

pub fn forget(fd: BorrowedFd<'_>) {
    DESCRIPTORS.remove(fd.as_raw_fd());
}

/// False if the application has closed the descriptor, or put a file or a socket in its place.
pub fn could_be_ours(fd: RawFd) -> bool {
    // SAFETY: a number that is not open only makes the call fail.
    fd >= 0
        && fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) })
            .is_ok_and(|status| status.st_dev == DEVICE.load(Relaxed))
}

/// For the fork handler, so it only touches atomics and makes system calls.
pub fn replace_inherited() {
    for fd in DESCRIPTORS.iter() {
        DESCRIPTORS.remove(fd);
        if could_be_ours(fd) {
            // A child that has no descriptor to spare keeps the parent's, and its calls still fail.
            let _ = replace(fd);
        }
    }
}

fn replace(fd: RawFd) -> io::Result<()> {
    let fresh = eventfd(1, super::FLAGS)?;
    // SAFETY: it was open a moment ago, and the child has no other thread yet.
    fs::fcntl_setfl(&fresh, fs::fcntl_getfl(unsafe { BorrowedFd::borrow_raw(fd) })?)?;
    // SAFETY: the number stays open, and stays its owner's.
    match unsafe { libc::dup3(fresh.as_raw_fd(), fd, libc::O_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
