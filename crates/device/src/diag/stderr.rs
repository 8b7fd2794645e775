//! Writing to standard error, whose reader may be slow or stopped.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use os::fork::PerProcess;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::stdio::stderr;

use crate::lock;

const MOST_WAITING: usize = 1000;

#[derive(Default)]
struct Backlog {
    lines: VecDeque<String>,
    has_writer: bool,
}

static BACKLOG: PerProcess<Mutex<Backlog>> = PerProcess::new();

/// One write keeps the line whole, and this one is not a cancellation point.
pub(super) fn write(line: &str) {
    let _ = rustix::io::write(stderr(), line.as_bytes());
}

fn has_room() -> bool {
    let mut wanted = [PollFd::from_borrowed_fd(stderr(), PollFlags::OUT)];
    rustix::event::poll(&mut wanted, Some(&Timespec::default())) != Ok(0)
}

/// Writes at once if that cannot block. Otherwise a thread waits for room, so that no QP does.
pub(super) fn write_soon(line: String) {
    let mut backlog = lock(BACKLOG.get());
    if !backlog.has_writer && backlog.lines.is_empty() && has_room() {
        drop(backlog);
        return write(&line);
    }
    if backlog.lines.len() < MOST_WAITING {
        backlog.lines.push_back(line);
    }
    if !std::mem::replace(&mut backlog.has_writer, true) {
        drop(backlog);
        static WRITES_AT_EXIT: AtomicBool = AtomicBool::new(false);
        if !WRITES_AT_EXIT.swap(true, Relaxed) {
            os::thread::at_exit(write_backlog);
        }
        if os::thread::spawn("softverbs", || write_backlog()).is_err() {
            lock(BACKLOG.get()).has_writer = false;
        }
    }
}

/// A line is taken only once there is room for it, so that `exit` finds all that are unwritten.
extern "C" fn write_backlog() {
    let mut wanted = [PollFd::from_borrowed_fd(stderr(), PollFlags::OUT)];
    loop {
        let mut backlog = lock(BACKLOG.get());
        while let Some(line) = backlog.lines.pop_front_if(|_| has_room()) {
            write(&line);
        }
        if backlog.lines.is_empty() {
            backlog.has_writer = false;
            return;
        }
        drop(backlog);
        let _ = rustix::event::poll(&mut wanted, None);
    }
}
