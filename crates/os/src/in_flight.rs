//! Keeping descriptors open in messages that nobody takes, so that any number of them can outlive
//! a process at the cost of two descriptors in another.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::RecvFlags;

use crate::fork::Private;
use crate::{udp, unix};

/// What is kept in flight stays open for as long as any process has these two sockets.
#[derive(Debug)]
pub struct InFlightFds {
    entrance: Private<OwnedFd>,
    queue: Private<OwnedFd>,
}

impl InFlightFds {
    pub fn new() -> io::Result<Self> {
        Ok(Self::from_fds(unix::pair()?.into()))
    }

    /// From another process's [`Self::fds`].
    pub fn from_fds([entrance, queue]: [OwnedFd; 2]) -> Self {
        Self { entrance: Private::new(entrance), queue: Private::new(queue) }
    }

    pub fn fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.entrance.as_fd(), self.queue.as_fd()]
    }

    /// Keeps up to [`unix::MAX_FDS`], all or none. There is room for about 250 calls.
    pub fn keep(&self, fds: &[OwnedFd]) -> io::Result<()> {
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        unix::send(&self.entrance, &[0], &fds)?.then_some(()).ok_or(Errno::NOBUFS.into())
    }

    /// Copies of all that is kept in flight, oldest first. Only one process at a time may call this.
    pub fn copies(&self) -> io::Result<Vec<OwnedFd>> {
        // With an offset, each peek goes on from the last.
        udp::set(&self.queue, libc::SOL_SOCKET, libc::SO_PEEK_OFF, &0)?;
        if !udp::knows(&self.queue, libc::SOL_SOCKET, libc::SO_PEEK_OFF) {
            return Err(Errno::NOPROTOOPT.into());
        }
        let mut copies = Vec::new();
        while let Some(message) = unix::receive_with(&self.queue, &mut [0], RecvFlags::PEEK)? {
            copies.extend(message.fds.ok_or(Errno::MFILE)?);
        }
        Ok(copies)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_than_one_message_holds_can_be_copied_in_order_again_and_again() {
        let name = |index| format!("softverbs-test/{}/kept/{index}", std::process::id());
        let claim = |index| unix::claim(&name(index)).unwrap();
        let in_flight = InFlightFds::new().unwrap();
        for first in (0..256).step_by(unix::MAX_FDS) {
            let batch: Vec<_> = (first..first + unix::MAX_FDS).filter_map(claim).collect();
            in_flight.keep(&batch).unwrap();
        }
        assert!(claim(255).is_none());
        for _ in 0..2 {
            let copies = in_flight.copies().unwrap();
            assert_eq!(copies.len(), 256);
            assert!(copies.iter().enumerate().all(|(at, fd)| unix::is_bound_to(fd, &name(at))));
        }
    }
}
