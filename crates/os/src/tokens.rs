//! A descriptor that is readable while an event queue has entries.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{ReadWriteFlags, preadv2};

/// An eventfd that holds a token for each queued event.
///
/// A consumer takes a token with a plain 8-byte `read` of [`Self::fd`], which obeys the
/// application's `O_NONBLOCK`, signals and thread cancellation, and then takes an event. If that
/// event was withdrawn meanwhile, it finds none and starts over.
pub struct Tokens(OwnedFd);

impl Tokens {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE)?))
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn add(&self) {
        // This fails only if the application closed the descriptor, and then nobody waits on it.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Takes back a token, unless a consumer has it already. Never blocks.
    pub fn withdraw(&self) {
        let mut token = [0; 8];
        let _ = preadv2(&self.0, &mut [IoSliceMut::new(&mut token)], !0, ReadWriteFlags::NOWAIT);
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
