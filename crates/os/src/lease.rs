//! File leases: whoever opens the file waits, and we get SIGIO, until we close our descriptor.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// Nobody else may have the file open.
pub fn take(file: &File) -> io::Result<()> {
    // SAFETY: the command takes a number, and touches no memory.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// False once somebody has begun to open the file.
pub fn is_held(file: &File) -> bool {
    // SAFETY: the command takes no argument.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETLEASE) == libc::F_WRLCK }
}
