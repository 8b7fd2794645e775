//! The limit that `ulimit -f` sets. It counts shared memory too, and the kernel enforces it with a
//! signal that kills, so whoever makes a file asks here first.

use std::io;

use rustix::process::Resource;

/// Refuses a file of `len` bytes if the limit does.
pub fn check(len: u64) -> io::Result<()> {
    match rustix::process::getrlimit(Resource::Fsize).current {
        Some(limit) if limit < len => Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("softverbs needs a file of {len} bytes, but `ulimit -f` allows only {limit}"),
        )),
        _ => Ok(()),
    }
}
