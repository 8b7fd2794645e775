//! A descriptor that is readable while an event queue has entries.

mod inherited;
mod withdrawal;

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::OFlags;

pub(crate) use self::inherited::replace_inherited;
pub(crate) use self::withdrawal::can_read_without_waiting;
pub use self::withdrawal::may_keep;
use crate::descriptors;

const FLAGS: EventfdFlags = EventfdFlags::CLOEXEC.union(EventfdFlags::SEMAPHORE);

/// An eventfd that holds a token for each queued event.
///
/// A consumer takes a token with a plain 8-byte `read` of [`Self::fd`], which obeys the
/// application's `O_NONBLOCK`, signals and thread cancellation, asks whether it [`may_keep`] it,
/// and then takes an event. If that was withdrawn meanwhile, it finds none and starts over.
///
/// In a forked child the descriptor is a new eventfd that holds one token.
pub struct Tokens(OwnedFd);

impl Tokens {
    pub fn new() -> io::Result<Self> {
        Self::own(descriptors::move_aside(eventfd(0, FLAGS)?))
    }

    /// Takes over the descriptor of a parent's value, so that its number and flags go on serving
    /// the application. If the application has closed it, this makes a new one.
    ///
    /// # Safety
    /// `fd` was [`Self::fd`] of a value that this process inherited and will never drop, and has
    /// not been taken over yet.
    pub unsafe fn inherit(fd: RawFd) -> io::Result<Self> {
        if !inherited::could_be_ours(fd) {
            return Self::new();
        }
        // SAFETY: the caller's promise.
        Self::own(unsafe { OwnedFd::from_raw_fd(fd) }).inspect(Self::withdraw)
    }

    fn own(fd: OwnedFd) -> io::Result<Self> {
        inherited::replace_in_children(fd.as_fd())?;
        descriptors::protect(fd.as_fd());
        Ok(Self(fd))
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn blocks(&self) -> bool {
        rustix::fs::fcntl_getfl(&self.0).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
    }

    pub fn add(&self) {
        // This fails only if the application closed the descriptor, and then nobody waits on it.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Takes back a token, unless a consumer has it already. Never blocks.
    pub fn withdraw(&self) {
        withdrawal::withdraw(self.0.as_fd());
    }
}

impl Drop for Tokens {
    fn drop(&mut self) {
        inherited::forget(self.0.as_fd());
        descriptors::OURS.remove(self.fd());
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    #[test]
    fn it_is_readable_while_tokens_remain() {
        let tokens = Tokens::new().unwrap();
        let readable =
            || poll(&mut [PollFd::new(&tokens.0, PollFlags::IN)], Some(&Timespec::default()));
        tokens.withdraw();
        tokens.add();
        tokens.add();
        tokens.withdraw();
        assert_eq!(readable(), Ok(1));
        tokens.withdraw();
        assert_eq!(readable(), Ok(0));
    }
}
