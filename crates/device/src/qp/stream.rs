//! Telling a stream of posts from requests that each wait for something.
//!
//! A system call for each request is quickest for that request, and slowest for a stream.

use os::clock::Ticks;

use super::Live;
use super::live::Route;
use crate::engine::Engine;

/// In ticks. No answer can come in so short a time.
const LONGEST_GAP: u64 = 800;
/// Bursts settle at a score of three to four times their length.
const GATHERS_PACKETS: u16 = 64;
/// Higher, since the peer's background thread may have to find a core first.
const PREFERS_RING: u16 = 256;
const HIGHEST: u16 = 512;

#[derive(Default)]
pub(super) struct Stream {
    score: u16,
    last_return: Ticks,
}

impl Stream {
    /// Whether short WRITEs should go through the ring, instead of being copied directly.
    #[inline]
    pub fn prefers_ring(&self) -> bool {
        self.score >= PREFERS_RING
    }
}

impl Live {
    /// Like [`Self::advance`], for the end of a post.
    #[inline]
    pub(super) fn advance_after_post(&mut self, engine: &Engine) {
        let Stream { score, last_return } = &mut self.stream;
        let is_close = self.qp.send_slots_taken() > 1
            && last_return.is_shortly_before(Ticks::now(), LONGEST_GAP);
        *score = if is_close { HIGHEST.min(*score + 1) } else { *score * 3 / 4 };
        match &self.route {
            Route::Wire(route)
                if *score >= GATHERS_PACKETS && route.connection.may_gather(&self.qp) => {}
            _ => self.advance(engine),
        }
        self.stream.last_return = Ticks::now();
    }
}
