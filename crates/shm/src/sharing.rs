//! A long direct copy that both ends make at once, each on its own core.
//!
//! The peer's half is a direct copy the other way round. The requester's offer stands in for a grant,
//! and is revoked like one.

use std::hint::spin_loop;
use std::time::{Duration, Instant};

use memory::LocalBuffer;
use os::clock::{self, Ticks};
use os::thread::Direction;
use progress::Sharing;
use progress::tuning::{BYTES_PER_TURN, TICKS_AWAITING_HALF};
use queue::{Access, Memory, QueuePair, Rights};
use rustix::thread::sched_getcpu;
use transport::Shortcut;
use wire::Qpn;

use crate::Link;
use crate::direct::PeerRange;
use crate::offer::{Offer, Outcome, Transfer};

/// A link has one offer at a time.
#[derive(Default)]
pub(crate) struct Offers {
    sharing: Sharing,
    /// Whether a QP has yet to learn what has become of the last.
    is_owned: bool,
}

/// A QP's offer, until it goes back to [`Link::settle`] or [`Link::cancel`].
pub struct Offered {
    len: u32,
    /// The QP's own half has failed, so the request takes the ring whatever the peer does.
    is_abandoned: bool,
    awaited_since: Option<Instant>,
}

impl Offered {
    /// The next shortcut settles it.
    pub(crate) fn abandon(&mut self) -> Shortcut {
        self.is_abandoned = true;
        Shortcut::Copied(0)
    }
}

/// The requester's end.
impl Link {
    pub(crate) fn offer(&self, offer: &Offer) -> Option<Offered> {
        let (words, mut offers) = (self.ours().offer(), self.offers.try_lock()?);
        let is_free = !offers.is_owned && self.peer_slot() != offer.requester.slot();
        if !(is_free && offers.sharing.should_offer(2 * offer.len) && words.outcome().is_some()) {
            return None;
        }
        offers.is_owned = true;
        words.open(offer, sched_getcpu() as u32);
        drop(offers);
        self.ring_doorbell();
        Some(Offered { len: offer.len, is_abandoned: false, awaited_since: None })
    }

    /// What has become of the offer, or `None` if the QP is to copy that half itself. After
    /// [`Shortcut::Later`] it is still there, and [`Self::take_offer_news`] will name the QP.
    pub(crate) fn settle(&self, offered: &mut Option<Offered>) -> Option<Shortcut> {
        let (words, Offered { len, is_abandoned, awaited_since }) =
            (self.ours().offer(), offered.as_mut()?);
        // A peer that takes longer has probably lost its core, and other QPs must not wait for that.
        let (start, most) = (Ticks::now(), TICKS_AWAITING_HALF + u64::from(*len / 8));
        while awaited_since.is_none()
            && words.outcome().is_none()
            && start.is_shortly_before(Ticks::now(), most)
        {
            spin_loop();
        }
        let Some(outcome) = words.outcome_or_await() else {
            awaited_since.get_or_insert_with(clock::now);
            return Some(Shortcut::Later);
        };
        let (copied, is_abandoned) =
            (if outcome == Outcome::Copied { *len } else { 0 }, *is_abandoned);
        let offers = &mut *self.offers.lock();
        offers.sharing.count(copied, awaited_since.map_or(Duration::ZERO, |it| clock::now() - it));
        (offers.is_owned, *offered) = (false, None);
        match copied {
            _ if is_abandoned => Some(Shortcut::None),
            0 => None,
            len => Some(Shortcut::Copied(len)),
        }
    }

    /// Revokes the offer. The peer's copy may have begun, so quiesce for the QP afterwards.
    pub fn cancel(&self, _: Offered) {
        self.ours().offer().cancel();
        self.offers.lock().is_owned = false;
    }

    /// The QP that can go on, now that the peer has finished with its offer.
    #[inline]
    pub fn take_offer_news(&self) -> Option<Qpn> {
        self.ours().offer().take_news()
    }
}

/// The peer's offer, which we have taken. It hears what has become of it when this is dropped.
pub struct TakenOffer<'a> {
    link: &'a Link,
    pub offer: Offer,
    outcome: Outcome,
}

impl<'a> TakenOffer<'a> {
    #[inline]
    pub fn take(link: &'a Link) -> Option<Self> {
        let words = link.theirs().offer();
        let offer = words.is_open().then(|| words.take(sched_getcpu() as u32))??;
        Some(Self { link, offer, outcome: Outcome::NotCopied })
    }

    /// For the QP that has granted direct copies to the connection which the offer names.
    pub fn copy(&mut self, qp: &QueuePair, memory: &impl Memory) -> Option<()> {
        let Offer { transfer, requester, pd, local, remote, len, .. } = self.offer;
        let copier = self.link.copier.as_ref().filter(|it| !it.is_refused())?;
        let (needed_there, needed_here) = transfer.needs();
        let (rights, direction) = match transfer {
            _ if len > BYTES_PER_TURN => return None,
            Transfer::Write => (qp.rights(), Direction::Read),
            Transfer::Read => (qp.rights(), Direction::Write),
            Transfer::Send if !qp.arriving_receive()?.holds(remote, len) => return None,
            Transfer::Send => (Rights { access: needed_here, ..qp.rights() }, Direction::Read),
        };
        let theirs = || {
            copier.regions.resolve(Rights { pd, access: Access::all() }, needed_there, local, len)
        };
        let (start, mut copying) = (theirs()?, copier.begin(len)?);
        let is_copied = memory.access_region(remote.key, |region| {
            let ours = rights.resolve(Some(region), needed_here, remote.iova, len)?;
            let range = PeerRange { start, len, qpn: requester, key: local.key };
            let is_allowed =
                || !self.link.theirs().offer().is_cancelled() && theirs() == Some(start);
            Some(copying.copy(&LocalBuffer::of_words(ours, (direction, start))?, range, is_allowed))
        })??;
        is_copied.then(|| self.outcome = Outcome::Copied)
    }
}

impl Drop for TakenOffer<'_> {
    fn drop(&mut self) {
        if self.link.theirs().offer().finish(self.outcome) {
            self.link.ring_doorbell();
        }
    }
}
