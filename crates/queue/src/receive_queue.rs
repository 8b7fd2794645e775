//! Receive queues, a QP's own or shared.

use std::sync::Arc;

use crate::region::Buffer;
use crate::storage::{Cells, Rows, Slots};
use crate::{Access, Cqe, Error, Occupancy, PdId, Sge, Side, limits};

#[derive(Clone, Copy, Default)]
struct Receive {
    wr_id: u64,
    sge_count: u8,
    /// The list, if it has one entry.
    only: Sge,
}

/// The receive that a QP has taken off its queue to fill.
#[derive(Default)]
pub struct RecvWqe {
    pub(crate) wr_id: u64,
    pub(crate) capacity: u64,
    pd: PdId,
    sges: Vec<Sge>,
}

impl RecvWqe {
    #[inline]
    pub(crate) fn buffer(&self) -> Buffer<'_> {
        Buffer { sges: &self.sges, pd: self.pd, needed: Access::LOCAL_WRITE }
    }

    pub(crate) fn iova(&self) -> u64 {
        self.sges.first().map_or(0, |sge| sge.iova)
    }
}

pub struct ReceiveQueue {
    receives: Cells<Receive>,
    /// The longer lists.
    sges: Rows<Sge>,
    slots: Slots,
    max_sge: u32,
    pd: PdId,
    /// The unclaimed receives are `oldest..end`.
    oldest: u64,
    end: u64,
}

impl ReceiveQueue {
    pub(crate) fn new(pd: PdId, max_wr: u32, max_sge: u32, shared: bool) -> Result<Self, Error> {
        Ok(Self {
            receives: Cells::new(max_wr)?,
            sges: Rows::new(max_wr, max_sge),
            slots: Slots::new(max_wr, shared),
            max_sge,
            pd,
            oldest: 0,
            end: 0,
        })
    }

    pub fn occupancy(&self) -> Arc<Occupancy> {
        self.slots.occupancy.clone()
    }

    pub fn max_wr(&self) -> u32 {
        self.slots.capacity
    }

    /// The receives that it holds.
    pub fn posted(&self) -> u32 {
        (self.end - self.oldest) as u32
    }

    /// The receives that have ever left it.
    #[inline]
    pub(crate) fn taken(&self) -> u64 {
        self.oldest
    }

    pub fn max_sge(&self) -> u32 {
        self.max_sge
    }

    #[inline(always)]
    pub fn post(&mut self, wr_id: u64, sges: &[Sge]) -> Result<(), Error> {
        if !self.slots.have_room(self.end, 1) {
            return Err(self.slots.lack(1, self.end - self.oldest));
        }
        if sges.len() > self.max_sge as usize {
            let (count, max) = (sges.len(), self.max_sge);
            return Err(Error::TooManySges { side: Side::Receive, count, max });
        }
        let only = if let [only] = *sges {
            only
        } else {
            self.sges.set(self.end, sges)?;
            Sge::default()
        };
        *self.receives.get_mut(self.end) = Receive { wr_id, sge_count: sges.len() as u8, only };
        self.end += 1;
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn claim(&mut self, claim: &mut RecvWqe) -> bool {
        if self.oldest == self.end {
            return false;
        }
        let Receive { wr_id, sge_count, only } = *self.receives.get(self.oldest);
        claim.sges.clear();
        match sge_count {
            1 => claim.sges.push(only),
            _ => claim.sges.extend_from_slice(self.sges.get(self.oldest, sge_count.into())),
        }
        (claim.wr_id, claim.pd, claim.capacity) = (wr_id, self.pd, Sge::total(&claim.sges));
        self.pass();
        true
    }

    /// The next receive's `wr_id` and buffer, if it has exactly one.
    #[inline(always)]
    pub(crate) fn next_if_single(&self) -> Option<(u64, Sge)> {
        let receive = (self.oldest != self.end).then(|| self.receives.get(self.oldest))?;
        (receive.sge_count == 1).then_some((receive.wr_id, receive.only))
    }

    /// Takes the next receive off the queue.
    #[inline(always)]
    pub(crate) fn pass(&mut self) {
        self.oldest += 1;
    }

    /// If no receive is left, how many have been used and not yet polled.
    #[inline]
    pub fn exhausted_by(&self) -> Option<u32> {
        (self.oldest == self.end).then(|| self.slots.taken(self.end))
    }

    /// Every slot that is taken must still fit, whether its receive has been used or not.
    pub fn resize(&mut self, max_wr: u32) -> Result<(), Error> {
        let taken = self.slots.taken(self.end);
        if taken > max_wr {
            return Err(Error::SmallerThanContent { wanted: max_wr, waiting: taken as usize });
        }
        let (mut receives, mut sges) = (Cells::new(max_wr)?, Rows::new(max_wr, self.max_sge));
        for row in self.oldest..self.end {
            let receive = *self.receives.get(row);
            *receives.get_mut(row) = receive;
            if receive.sge_count != 1 {
                sges.set(row, self.sges.get(row, receive.sge_count.into()))?;
            }
        }
        (self.receives, self.sges, self.slots.capacity) = (receives, sges, max_wr);
        Ok(())
    }

    /// Frees the unclaimed receives, and one more if it is `claimed`.
    pub(crate) fn discard(&mut self, claimed: bool) {
        self.slots.discard((self.end - self.oldest) as u32 + u32::from(claimed));
        self.oldest = self.end;
    }
}

/// A QP's view of an SRQ, which its owner keeps behind a lock.
pub trait SharedReceives: Send + Sync {
    fn pd(&self) -> PdId;
    /// Hands a completion to the CQ of an XRC SRQ. Returns false if that is broken.
    fn deliver(&self, cqe: &Cqe) -> bool;
    fn claim(&self, claim: &mut RecvWqe) -> bool;
    fn occupancy(&self) -> Arc<Occupancy>;
    fn exhausted_by(&self) -> Option<u32>;
}

/// The SRQs that an XRC target serves.
pub trait SrqDomain: Send + Sync {
    fn find(&self, number: u32) -> Option<Arc<dyn SharedReceives>>;
}

/// A receive queue for many QPs.
pub struct Srq {
    pub queue: ReceiveQueue,
    limit: u32,
}

impl Srq {
    pub fn new(pd: PdId, max_wr: u32, max_sge: u32) -> Result<Self, Error> {
        Error::check_limit("max_wr", max_wr, 1, limits::MAX_WR)?;
        Error::check_limit("max_sge", max_sge, 0, limits::MAX_SGE)?;
        Ok(Self { queue: ReceiveQueue::new(pd, max_wr, max_sge.max(1), true)?, limit: 0 })
    }

    pub fn limit(&self) -> u32 {
        self.limit
    }

    /// Changes what is given, or nothing.
    pub fn modify(&mut self, max_wr: Option<u32>, limit: Option<u32>) -> Result<(), Error> {
        let (size, limit) = (max_wr.unwrap_or(self.queue.max_wr()), limit.unwrap_or(self.limit));
        Error::check_limit("max_wr", size, 1, limits::MAX_WR)?;
        Error::check_range("srq_limit", limit, 0, size)?;
        max_wr.map(|size| self.queue.resize(size)).transpose()?;
        self.limit = limit;
        Ok(())
    }

    /// Calls `limit_reached`, and disarms the limit, if fewer receives than that remain.
    #[inline(always)]
    pub fn claim(&mut self, claim: &mut RecvWqe, limit_reached: impl FnOnce()) -> bool {
        let claimed = self.queue.claim(claim);
        if claimed && self.queue.end - self.queue.oldest < self.limit.into() {
            self.limit = 0;
            limit_reached();
        }
        claimed
    }
}
