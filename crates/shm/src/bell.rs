//! A process's doorbell: which peers to watch, and whether it must be woken.
//!
//! A busy peer only reads these words. It writes when it has been dismissed as quiet, or when the
//! owner is asleep.

use wire::Slot;

use crate::atomic::Ordering::{Relaxed, SeqCst};
use crate::atomic::{AtomicU64, fence};

const ASLEEP: usize = 0;
const ACTIVE: usize = 1;

/// Starts as all zeros: awake, with no peer active.
#[derive(Clone, Copy)]
pub struct Bell<'a>(&'a [AtomicU64]);

impl<'a> Bell<'a> {
    pub const WORDS: usize = ACTIVE + Slot::COUNT / 64;

    #[inline]
    pub fn new(words: &'a [AtomicU64]) -> Self {
        Self(&words[..Self::WORDS])
    }

    #[inline]
    fn bit(self, peer: Slot) -> (&'a AtomicU64, u64) {
        (&self.0[ACTIVE + peer.index() / 64], 1 << (peer.index() % 64))
    }

    /// For a peer that has just given the owner work. If this returns true, it must wake the owner.
    #[inline]
    #[must_use]
    pub fn ring(self, from: Slot) -> bool {
        // Either the owner's look after its own fence sees the work, or we see what it stored.
        fence(SeqCst);
        let (active, bit) = self.bit(from);
        if active.load(Relaxed) & bit == 0 {
            active.fetch_or(bit, Relaxed);
            fence(SeqCst);
        }
        self.0[ASLEEP].load(Relaxed) != 0 && self.0[ASLEEP].swap(0, Relaxed) != 0
    }

    /// The peers that may have work, among slots up to about `highest`.
    #[inline]
    pub fn active(self, highest: usize) -> impl Iterator<Item = Slot> {
        let (mut base, mut bits) = (0, self.0[ACTIVE].load(Relaxed));
        std::iter::from_fn(move || {
            while bits == 0 {
                base += 64;
                if base > highest {
                    return None;
                }
                bits = self.0.get(ACTIVE + base / 64)?.load(Relaxed);
            }
            let index = base + bits.trailing_zeros() as usize;
            bits &= bits - 1;
            Slot::new(index)
        })
    }

    /// Asks to be woken by the next ring. Look for work once more before relying on it.
    #[inline]
    pub fn ask_for_wake_up(self) {
        self.0[ASLEEP].store(1, Relaxed);
        fence(SeqCst);
    }

    /// Spares the peers their wake-up calls, while somebody is sure to look for work.
    pub fn stay_awake(self) {
        if self.0[ASLEEP].load(Relaxed) != 0 {
            self.0[ASLEEP].store(0, Relaxed);
        }
    }

    /// Stops watching a peer, unless it `has_work` after all. Only the thread that sleeps may call
    /// this, or it could miss the peer in its last look.
    pub fn dismiss(self, peer: Slot, has_work: impl FnOnce() -> bool) {
        let (active, bit) = self.bit(peer);
        active.fetch_and(!bit, Relaxed);
        fence(SeqCst);
        if has_work() {
            active.fetch_or(bit, Relaxed);
        }
    }
}
