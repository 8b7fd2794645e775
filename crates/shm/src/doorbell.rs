//! A process's doorbell: which peers to watch, and whether it must be woken.
//!
//! A busy peer only reads these words. It writes when it has been dismissed as quiet, or when the
//! owner is asleep.

use wire::Slot;

use crate::atomic::Ordering::{Relaxed, SeqCst};
use crate::atomic::{AtomicU64, fence};
use crate::barrier;

const STATE: usize = 0;
const ACTIVE: usize = 1;

const AWAKE: u64 = 0;
const ASLEEP: u64 = 1;
/// Awake, and bound to run a barrier before it stops watching, so peers need no fence of their own.
const POLLING: u64 = 2;
/// The bits above the state count the owner's requests to be woken.
const REQUEST: u64 = 4;

/// Starts as all zeros: awake, with no peer active.
#[derive(Clone, Copy)]
pub struct Doorbell<'a>(&'a [AtomicU64]);

impl<'a> Doorbell<'a> {
    pub const WORDS: usize = ACTIVE + Slot::COUNT / 64;

    #[inline]
    pub fn new(words: &'a [AtomicU64]) -> Self {
        Self(&words[..Self::WORDS])
    }

    #[inline]
    fn bit(self, peer: Slot) -> (&'a AtomicU64, u64) {
        (&self.0[ACTIVE + peer.index() / 64], 1 << (peer.index() % 64))
    }

    /// For a peer that has just given the owner work. It calls `wake` if the owner is asleep.
    #[inline(always)]
    pub fn ring(self, from: Slot, wake: impl FnOnce()) {
        // Either the owner's look after its own fence sees the work, or we see what it stored.
        let (active, bit) = self.bit(from);
        barrier::light();
        let is_watched = barrier::is_enabled()
            && self.0[STATE].load(Relaxed) % REQUEST == POLLING
            && active.load(Relaxed) & bit != 0;
        if !is_watched {
            self.ring_with_fence(from, wake);
        }
    }

    #[inline(never)]
    fn ring_with_fence(self, from: Slot, wake: impl FnOnce()) {
        let (active, bit) = self.bit(from);
        fence(SeqCst);
        if active.load(Relaxed) & bit == 0 {
            active.fetch_or(bit, Relaxed);
            fence(SeqCst);
        }
        let seen = self.0[STATE].load(Relaxed);
        if seen % REQUEST == ASLEEP {
            // In this order, a peer that is stopped halfway has not told the others to stay quiet.
            wake();
            let _ = self.0[STATE].compare_exchange(seen, seen - ASLEEP + AWAKE, Relaxed, Relaxed);
        }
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
    /// The thread that sleeps says whether it has `announced_polling` since it last asked.
    #[inline]
    pub fn ask_for_wake_up(self, announced_polling: bool) {
        let before =
            self.change(|word| Some((word - word % REQUEST + ASLEEP).wrapping_add(REQUEST)));
        fence_with_peers(announced_polling || before % REQUEST == POLLING);
    }

    /// Spares the peers their wake-up calls, while somebody is sure to look for work.
    pub fn stay_awake(self) {
        self.set(AWAKE);
    }

    /// Like [`Self::stay_awake`], for long enough that sparing the peers their fences is worth a
    /// barrier at the end. Returns whether that is now owed.
    pub fn announce_polling(self) -> bool {
        let announce = barrier::is_enabled();
        self.set(if announce { POLLING } else { AWAKE });
        announce
    }

    fn set(self, state: u64) {
        self.change(|word| (word % REQUEST != state).then(|| word - word % REQUEST + state));
    }

    /// Returns the word as it was.
    fn change(self, next: impl Fn(u64) -> Option<u64>) -> u64 {
        let mut word = self.0[STATE].load(Relaxed);
        while let Some(Err(now)) =
            next(word).map(|next| self.0[STATE].compare_exchange(word, next, Relaxed, Relaxed))
        {
            word = now;
        }
        word
    }

    /// Stops watching each of `peers`, unless it `has_work` after all. Only the thread that sleeps
    /// may call this, or it could miss a peer in its last look.
    pub fn dismiss(self, peers: &[Slot], announced_polling: bool, has_work: impl Fn(Slot) -> bool) {
        for (active, bit) in peers.iter().map(|peer| self.bit(*peer)) {
            active.fetch_and(!bit, Relaxed);
        }
        fence_with_peers(announced_polling);
        for (active, bit) in
            peers.iter().filter(|peer| has_work(**peer)).map(|peer| self.bit(*peer))
        {
            active.fetch_or(bit, Relaxed);
        }
    }
}

fn fence_with_peers(they_skip_theirs: bool) {
    fence(SeqCst);
    if they_skip_theirs {
        barrier::across_processes();
    }
}
