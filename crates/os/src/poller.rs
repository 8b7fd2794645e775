//! Waiting on descriptors.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{io, ptr};

use rustix::event::{PollFd, PollFlags};
use rustix::io::retry_on_intr;

const BATCH: usize = 64;

/// The tokens of what is ready within `limit`, which is rounded up to a millisecond. A signal ends
/// the wait early.
///
/// rustix leaves the call's last argument unset, and valgrind reports that in the user's program.
pub fn wait(
    poller: BorrowedFd<'_>,
    limit: Option<Duration>,
) -> io::Result<impl Iterator<Item = u64> + use<>> {
    let milliseconds = limit.map_or(-1, |limit| {
        c_int::try_from(limit.as_nanos().div_ceil(1_000_000)).unwrap_or(c_int::MAX)
    });
    let (fd, mut events) = (poller.as_raw_fd(), [libc::epoll_event { events: 0, u64: 0 }; BATCH]);
    let (no_mask, no_size) = (ptr::null::<libc::sigset_t>(), 0usize);
    // SAFETY: the kernel writes at most `BATCH` events, for which there is room.
    let ready = unsafe {
        libc::syscall(
            libc::SYS_epoll_pwait,
            fd,
            events.as_mut_ptr(),
            BATCH,
            milliseconds,
            no_mask,
            no_size,
        )
    };
    let ready = usize::try_from(ready).or_else(|_| match io::Error::last_os_error() {
        error if error.kind() == io::ErrorKind::Interrupted => Ok(0),
        error => Err(error),
    })?;
    Ok(events.into_iter().take(ready).map(|event| event.u64))
}

/// Waits until one of `sources` can be read or has closed, or `until` has passed. Returns the
/// place of the first such source.
pub fn await_input<'a>(
    sources: impl IntoIterator<Item = BorrowedFd<'a>>,
    until: Option<Instant>,
) -> io::Result<Option<usize>> {
    let mut watched: Vec<_> =
        sources.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let left = || until?.saturating_duration_since(Instant::now()).try_into().ok();
    retry_on_intr(|| rustix::event::poll(&mut watched, left().as_ref()))?;
    Ok(watched.iter().position(|it| !it.revents().is_empty()))
}
