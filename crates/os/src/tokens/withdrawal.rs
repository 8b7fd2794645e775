//! Taking a token from a descriptor that may be set to block, without blocking.
//!
//! Linux 5.8 has a flag for that. Before it, we look for a token and then read. A consumer may take
//! the token in between, so one that gets a token during a withdrawal puts it back.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::{self, Errno, ReadWriteFlags, retry_on_intr};

use crate::fork::PerProcess;

#[derive(Default)]
struct Underway {
    /// Held throughout a withdrawal.
    turn: Mutex<()>,
    /// The [`tag`] of its descriptor, or 0.
    tag: AtomicU32,
}

static UNDERWAY: PerProcess<Underway> = PerProcess::new();

fn tag(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd() as u32 + 1
}

/// Returns false if the kernel cannot.
fn read_without_waiting(fd: BorrowedFd<'_>) -> bool {
    let read = io::preadv2(fd, &mut [IoSliceMut::new(&mut [0; 8])], !0, ReadWriteFlags::NOWAIT);
    matches!(read, Ok(_) | Err(Errno::AGAIN))
}

pub(crate) fn can_read_without_waiting() -> bool {
    eventfd(1, super::FLAGS).is_ok_and(|fd| read_without_waiting(fd.as_fd()))
}

pub fn withdraw(fd: BorrowedFd<'_>) {
    if !read_without_waiting(fd) {
        look_and_read(fd);
    }
}

fn look_and_read(fd: BorrowedFd<'_>) {
    let underway = UNDERWAY.get();
    let _turn = underway.turn.lock().unwrap_or_else(PoisonError::into_inner);
    underway.tag.store(tag(fd), SeqCst);
    let mut looks = [PollFd::new(&fd, PollFlags::IN)];
    if retry_on_intr(|| poll(&mut looks, Some(&Timespec::default()))) == Ok(1) {
        // If the descriptor does not block, this may find that a consumer was quicker.
        let _ = retry_on_intr(|| io::read(fd, &mut [0; 8]));
    }
    underway.tag.store(0, SeqCst);
}

/// For a consumer that has just read a token. If not, it has been put back, so read again.
pub fn may_keep(fd: BorrowedFd<'_>) -> bool {
    let underway = UNDERWAY.get();
    let is_contested = underway.tag.load(SeqCst) == tag(fd);
    if is_contested {
        let _ = io::write(fd, &1u64.to_ne_bytes());
        drop(underway.turn.lock());
    }
    !is_contested
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::{Arc, mpsc};
    use std::time::Duration;

    use super::*;
    use crate::tokens::Tokens;

    #[test]
    fn a_consumer_never_leaves_a_withdrawal_blocked() {
        let shared = Arc::new((Tokens::new().unwrap(), AtomicBool::new(false)));
        let (theirs, (done, finished)) = (shared.clone(), mpsc::channel());
        std::thread::spawn(move || {
            let (Tokens(fd), stopping) = &*theirs;
            while !stopping.load(SeqCst) {
                io::read(fd, &mut [0; 8]).unwrap();
                may_keep(fd.as_fd());
            }
        });
        std::thread::spawn(move || {
            let (tokens, stopping) = &*shared;
            for _ in 0..200_000 {
                tokens.add();
                look_and_read(tokens.0.as_fd());
            }
            stopping.store(true, SeqCst);
            tokens.add();
            done.send(()).unwrap();
        });
        assert_eq!(finished.recv_timeout(Duration::from_secs(60)), Ok(()));
    }
}
