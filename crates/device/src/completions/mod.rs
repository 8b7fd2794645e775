//! Where a QP's results go: completions, asynchronous events and counters.

mod counts;
mod cq;
mod discards;
mod events;

use std::sync::Arc;

pub(crate) use counts::{Counts, counters};
pub(crate) use cq::{CqProducer, SharedCq};
pub(crate) use discards::Discards;
pub use events::{AsyncEvent, Cookie};
pub(crate) use events::{CqEvent, EventQueue, explain};
use queue::{Cqe, QueuePair, Side};

/// One QP's way to its application.
pub(crate) struct Results {
    /// By [`Side`]. An XRC QP lacks one or both.
    pub producers: [Option<CqProducer>; 2],
    pub counts: Counts,
    /// Those of its context.
    pub events: Arc<EventQueue<AsyncEvent>>,
    pub cookie: Cookie,
}

impl Results {
    /// Delivers a completion of an RC QP that `qp` has not queued. Returns false if the CQ is broken.
    #[inline(always)]
    pub fn deliver_one(&self, qp: &QueuePair, side: Side, cqe: &Cqe) -> bool {
        match side {
            Side::Send => self.counts.note_sends(qp),
            Side::Receive => self.counts.note_receives(qp),
        }
        self.producers[side as usize].as_ref().is_some_and(|producer| producer.deliver_one(cqe))
    }

    /// Delivers the completions that `qp` has queued. Returns false if a CQ is broken.
    pub fn deliver_completions(&self, qp: &mut QueuePair) -> bool {
        let mut delivered = true;
        for run in qp.cqes.chunk_by(|one, next| one.side == next.side) {
            delivered &= match &self.producers[run[0].side as usize] {
                Some(producer) => {
                    run.iter().fold(true, |whole, it| whole & producer.deliver_one(it))
                }
                None => {
                    let served = qp.served.drain(..).zip(run);
                    served.fold(true, |whole, (srq, cqe)| whole & srq.deliver(cqe))
                }
            };
        }
        qp.cqes.clear();
        delivered
    }

    pub fn deliver_events(&self, qp: &mut QueuePair) {
        for event in qp.events.drain(..) {
            self.events.push(self.cookie, AsyncEvent::Qp(event));
        }
    }
}
