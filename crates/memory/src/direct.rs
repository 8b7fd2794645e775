//! Our own end of a copy that the kernel makes between two processes.

use std::io;
use std::sync::atomic::AtomicU64;

use arrayvec::ArrayVec;
use os::thread::{Direction, IoVec, Tid};
use queue::{Address, Fault, Memory, Piece, QueuePair, Span, limits};

use crate::start_of;

/// The bytes of a word, which no copy may tear.
pub const WORD: u64 = 8;

/// How many of `len` bytes at `start` are in the last aligned word that they touch.
pub fn tail_len(start: u64, len: u64) -> u64 {
    len.min((start + len - 1) % WORD + 1)
}

/// Part of the buffer of a QP's oldest request, or of what a peer's request reaches.
pub struct LocalBuffer {
    /// With room for the head and the tail besides the entries.
    ranges: ArrayVec<IoVec, { limits::MAX_SGE as usize + 2 }>,
    direction: Direction,
}

impl LocalBuffer {
    /// It is filled in place, because moving it would take longer than filling it.
    #[inline]
    pub fn empty(direction: Direction) -> Self {
        Self { ranges: ArrayVec::new(), direction }
    }

    /// The kernel copies each range by itself and in order. It keeps aligned words whole only if it
    /// begins on one at both ends, and may store its last byte early. So the partial word at the head
    /// and the last word get ranges of their own, and a buffer that is not aligned like `target` in
    /// the peer gets `None`.
    #[inline]
    pub fn fill(
        &mut self,
        qp: &QueuePair,
        (offset, len): (u32, u32),
        Address(mut target): Address,
        memory: &impl Memory,
    ) -> Option<&Self> {
        let visited = qp.visit(qp.oldest_send(), offset, len, memory, |piece| {
            let len = match piece {
                Piece::Memory(bytes) => bytes.size(),
                Piece::Bytes(bytes) if self.direction == Direction::Write => bytes.len() as u64,
                Piece::Bytes(_) => return Err(Fault),
            };
            let range = IoVec { address: start_of(piece).0, len };
            let is_aligned_alike = range.address % WORD == target % WORD;
            let begins_on_word = self.ranges.is_empty() || target % WORD == 0;
            target += len;
            // A stretch of the null region may be more pieces than one call takes.
            let fits = self.ranges.remaining_capacity() > 2;
            (is_aligned_alike && begins_on_word && fits)
                .then(|| self.ranges.push(range))
                .ok_or(Fault)
        });
        visited.ok()?;
        self.split(0, self.ranges.first()?.address.wrapping_neg() % WORD);
        let last = *self.ranges.last()?;
        self.split(self.ranges.len() - 1, last.len - tail_len(last.address, last.len));
        Some(self)
    }

    /// For whole words in the middle of a message. `None` unless both ends begin on one.
    pub fn of_words(bytes: Span, (direction, target): (Direction, Address)) -> Option<Self> {
        let range = IoVec { address: bytes.start().0, len: bytes.size() };
        (range.address | range.len | target.0)
            .is_multiple_of(WORD)
            .then(|| Self { ranges: [range].into_iter().collect(), direction })
    }

    /// Makes two of the range at `index`, if `len` is more than none of it and less than all.
    fn split(&mut self, index: usize, len: u64) {
        let whole = self.ranges[index];
        if (1..whole.len).contains(&len) {
            self.ranges[index].len = len;
            self.ranges
                .insert(index + 1, IoVec { address: whole.address + len, len: whole.len - len });
        }
    }

    /// Returns how many bytes moved. The kernel reads the peer's range from `remote`, which is in
    /// memory that the peer shares, so that it can call the copy off.
    #[inline]
    pub fn copy(&self, peer: Tid, remote: &[AtomicU64; 2]) -> io::Result<usize> {
        // SAFETY: a READ fills only spans. A WRITE reaches what the peer's table of regions allows.
        unsafe { peer.copy(self.direction, &self.ranges, remote) }
    }
}
