//! Telling a stream of posts from requests that each wait for something.
//!
//! A system call for each request is quickest for that request, and slowest for a stream.

use os::clock::Ticks;
use progress::tuning::{
    STREAM_GAP_TICKS, STREAM_GATHERS_PACKETS, STREAM_PREFERS_RING, STREAM_SHARES_COPIES,
};
use queue::QueuePair;

const HIGHEST_SCORE: u16 = 2 * STREAM_PREFERS_RING;

#[derive(Default)]
pub(crate) struct Stream {
    /// Bursts of posts settle at three to four times their length.
    score: u16,
    last_return: Ticks,
}

impl Stream {
    /// `called` is from before the QP's lock was taken. Waiting for the background thread there is no
    /// pause of the application's, and would keep a stream that has been broken up from forming again.
    #[inline]
    pub fn begin_post(&mut self, qp: &QueuePair, called: Ticks) {
        let is_close = qp.send_slots_taken() > 1 && self.is_close(called);
        self.score = if is_close { HIGHEST_SCORE.min(self.score + 1) } else { self.score * 3 / 4 };
    }

    #[inline]
    pub fn end_post(&mut self) {
        self.last_return = Ticks::now();
    }

    /// For a post that takes next to no time. It counts only if it follows closely in a stream that
    /// prefers the ring, which is what this returns.
    #[inline(always)]
    pub fn continue_in_ring(&mut self, qp: &QueuePair) -> bool {
        let now = (self.prefers_ring() && qp.send_slots_taken() > 0).then(Ticks::now);
        let close = now.filter(|now| self.is_close(*now));
        if let Some(now) = close {
            (self.score, self.last_return) = (HIGHEST_SCORE.min(self.score + 1), now);
        }
        close.is_some()
    }

    #[inline(always)]
    fn is_close(&self, called: Ticks) -> bool {
        self.last_return.is_shortly_before(called, STREAM_GAP_TICKS)
    }

    /// Whether the last few posts have followed each other without a pause.
    #[inline]
    pub fn has_begun(&self) -> bool {
        self.score >= STREAM_SHARES_COPIES
    }

    /// Whether short WRITEs should go through the ring, instead of being copied directly.
    #[inline]
    pub fn prefers_ring(&self) -> bool {
        self.score >= STREAM_PREFERS_RING
    }

    /// Whether packets should wait for others, to leave in one system call.
    #[inline]
    pub fn gathers_packets(&self) -> bool {
        self.score >= STREAM_GATHERS_PACKETS
    }
}
