//! A thread's count of its accesses, which is odd during one. This file takes all that it needs from
//! its parent, so that a model can stand in.

use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU64, fence};
use super::{Backoff, barrier};

pub struct Counted<'a> {
    count: &'a AtomicU64,
    count_after: u64,
}

impl<'a> Counted<'a> {
    /// Only one thread may ever write `count`.
    #[inline(always)]
    pub fn begin(count: &'a AtomicU64) -> Self {
        let before = count.load(Relaxed);
        count.store(before | 1, Release);
        if barrier::is_enabled() {
            barrier::light()
        } else {
            fence(SeqCst)
        }
        let is_nested = before & 1 != 0;
        Self { count, count_after: if is_nested { before } else { before + 2 } }
    }
}

impl Drop for Counted<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.count.store(self.count_after, Release);
    }
}

pub fn wait_for<'a, I: Iterator<Item = &'a AtomicU64>>(counts: impl Fn() -> I) {
    fence(SeqCst);
    if barrier::is_enabled() && counts().next().is_some() {
        barrier::across_threads();
    }
    for count in counts() {
        let (seen, mut backoff) = (count.load(Acquire), Backoff::default());
        while seen & 1 != 0 && count.load(Acquire) == seen {
            backoff.pause();
        }
    }
}
