//! A listening socket whose callers each send one message, and are answered once.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use os::poller::await_input;

/// The run forwards no signal while it waits, so it never waits for an asker, which may be stopped.
pub struct Askers {
    listener: OwnedFd,
    /// Those who have connected, and have yet to send their message.
    silent: Vec<OwnedFd>,
}

impl Askers {
    pub fn new(listener: OwnedFd) -> Self {
        Self { listener, silent: Vec::new() }
    }

    /// One of them polls readable when [`Self::take_ready`] has work.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.silent.iter().chain([&self.listener]).map(AsFd::as_fd)
    }

    /// The connections that have a message to read, or have closed.
    pub fn take_ready(&mut self) -> Vec<OwnedFd> {
        // Without a descriptor to spare, the rest wait for the next call.
        while let Ok(Some(socket)) = os::unix::accept(&self.listener) {
            self.silent.push(socket);
        }
        let is_ready = |socket: &mut OwnedFd| {
            matches!(await_input([socket.as_fd()], Some(Instant::now())), Ok(Some(_)))
        };
        self.silent.extract_if(.., is_ready).collect()
    }
}
