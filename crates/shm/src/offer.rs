//! The words in which a requester offers its peer a part of a direct copy.
//!
//! The requester copies the other part meanwhile, and then withdraws an offer that is still open. So
//! a peer that is asleep or busy delays nothing. It writes a new offer only once the last has ended.

use queue::{Key, PdId, Remote};
use wire::Qpn;

use crate::atomic::AtomicU64;
use crate::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

/// In the first word. It starts as `ENDED`.
const PHASE: u64 = 3;
const ENDED: u64 = 0;
const OPEN: u64 = 1;
const TAKEN: u64 = 2;
const COPIED: u64 = 3;
/// The requester has stopped watching, and wants its doorbell rung.
const AWAITED: u64 = 1 << 2;
const CANCELLED: u64 = 1 << 3;
/// An open offer has the requester's core in the bits from here on.
const CORE_SHIFT: u32 = 32;

/// Whether an offer has ended that its requester waits for.
#[inline]
fn is_news(state: u64) -> bool {
    state & AWAITED != 0 && state & PHASE != TAKEN
}

/// The kinds of request that can be copied directly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    Write,
    Read,
    Send,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub transfer: Transfer,
    pub requester: Qpn,
    pub epoch: u32,
    pub pd: PdId,
    /// In the requester's memory, by its lkey.
    pub local: Remote,
    pub responder: Qpn,
    pub remote: Remote,
    pub len: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Copied,
    /// It was withdrawn or declined, or the copy has failed.
    NotCopied,
}

#[derive(Clone, Copy)]
pub(crate) struct OfferWords<'a>(pub &'a [AtomicU64; OfferWords::WORDS]);

impl OfferWords<'_> {
    pub const WORDS: usize = 16;

    fn state(self) -> u64 {
        self.0[0].load(Acquire)
    }

    fn change(self, from: u64, to: u64) -> bool {
        self.0[0].compare_exchange(from, to, AcqRel, Acquire).is_ok()
    }

    /// For the requester, which runs on `core`, once the last offer has an [`Self::outcome`].
    pub fn open(self, offer: &Offer, core: u32) {
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let words = [
            pair(offer.requester.get(), offer.responder.get()),
            pair(offer.epoch, offer.pd.0),
            pair(offer.local.key.0, offer.remote.key.0),
            offer.local.iova,
            offer.remote.iova,
            pair(offer.len, offer.transfer as u32),
        ];
        self.0[1..].iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        self.0[0].store(OPEN | u64::from(core) << CORE_SHIFT, Release);
    }

    /// Withdraws the offer, if it is still open. `None` while the peer is at work on it.
    pub fn outcome(self) -> Option<Outcome> {
        let state = self.state();
        match state & PHASE {
            OPEN if self.change(state, ENDED) => Some(Outcome::NotCopied),
            OPEN | TAKEN => None,
            COPIED => Some(Outcome::Copied),
            _ => Some(Outcome::NotCopied),
        }
    }

    /// Like [`Self::outcome`]. After `None`, [`Self::take_news`] will say when there is one.
    pub fn outcome_or_await(self) -> Option<Outcome> {
        self.outcome().or_else(|| {
            self.0[0].fetch_or(AWAITED, AcqRel);
            self.outcome()
        })
    }

    /// Keeps the peer from beginning the copy. One that it has announced must still be waited for.
    pub fn cancel(self) {
        if self.outcome().is_none() {
            self.0[0].fetch_or(CANCELLED, AcqRel);
        }
    }

    #[inline]
    pub fn has_news(self) -> bool {
        is_news(self.0[0].load(Relaxed))
    }

    /// The QP whose awaited offer has ended.
    pub fn take_news(self) -> Option<Qpn> {
        let state = self.state();
        (is_news(state) && self.change(state, state & !AWAITED))
            .then(|| Qpn::new(self.0[1].load(Relaxed) as u32))
    }

    #[inline]
    pub fn is_open(self) -> bool {
        self.0[0].load(Relaxed) & PHASE == OPEN
    }

    /// For the peer, which must then call [`Self::finish`]. It declines if it runs on the
    /// requester's core, where its help would only take the place of that one's own work.
    pub fn take(self, core: u32) -> Option<Offer> {
        let state = self.state();
        let is_other_core = state >> CORE_SHIFT != core.into();
        let next = if is_other_core { TAKEN } else { ENDED };
        if !(state & PHASE == OPEN && self.change(state, next) && is_other_core) {
            return None;
        }
        let halves = |index: usize| {
            let word = self.0[index].load(Relaxed);
            (word as u32, (word >> 32) as u32)
        };
        let [(requester, responder), (epoch, pd), (lkey, rkey), (len, transfer)] =
            [1, 2, 3, 6].map(halves);
        let transfers = [Transfer::Write, Transfer::Read, Transfer::Send];
        Some(Offer {
            transfer: transfers[transfer as usize % transfers.len()],
            requester: Qpn::new(requester),
            epoch,
            pd: PdId(pd),
            local: Remote { iova: self.0[4].load(Relaxed), key: Key(lkey) },
            responder: Qpn::new(responder),
            remote: Remote { iova: self.0[5].load(Relaxed), key: Key(rkey) },
            len,
        })
    }

    pub fn is_cancelled(self) -> bool {
        self.state() & CANCELLED != 0
    }

    /// Returns whether the requester's doorbell must be rung.
    pub fn finish(self, outcome: Outcome) -> bool {
        let phase = if outcome == Outcome::Copied { COPIED } else { ENDED };
        self.0[0].fetch_xor(TAKEN ^ phase, AcqRel) & AWAITED != 0
    }
}
