//! A CQ as its work queues see it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use control::records::{Kind, Label};
use control::{Name, Rule};
use os::lock::Lock;
use queue::{Arm, CompletionQueue, Cqe, Occupancy, Pushed, WqId};
use wire::Qpn;

use super::{AsyncEvent, Cookie, CqEvent, Discards, EventQueue};
use crate::diag::{Misuse, Reporter};

pub(crate) struct SharedCq {
    pub queue: Lock<CompletionQueue>,
    /// The queue's length, which an empty poll reads without the lock.
    pub waiting: AtomicUsize,
    pub last_poll_was_empty: AtomicBool,
    /// Whether chaos has let an event come before the last arming returned.
    pub has_early_event: AtomicBool,
    pub cookie: Cookie,
    pub channel: Option<Arc<EventQueue<CqEvent>>>,
    pub async_events: Arc<EventQueue<AsyncEvent>>,
    pub reporter: Arc<Reporter>,
    pub label: Label,
    pub device: Name,
    pub discards: Discards,
}

impl SharedCq {
    #[inline(always)]
    pub fn change<T>(&self, change: impl FnOnce(&mut CompletionQueue) -> T) -> T {
        let mut queue = self.queue.lock();
        let result = change(&mut queue);
        self.waiting.store(queue.waiting(), Relaxed);
        result
    }

    /// Returns the poll's `count`.
    #[inline(always)]
    pub fn note_poll(&self, count: usize) -> usize {
        // Threads that spin on the CQ only read the cache line.
        if self.last_poll_was_empty.load(Relaxed) != (count == 0) {
            self.last_poll_was_empty.store(count == 0, Relaxed);
        }
        count
    }

    /// As on mlx5, a completion that has come since an empty poll raises the event at once. UCX
    /// relies on that, and would hang whenever it lost its core between the two calls.
    pub fn arm(&self, arm: Arm) {
        let mut queue = self.queue.lock();
        let has_missed = self.last_poll_was_empty.swap(false, Relaxed) && queue.waiting() > 0;
        match &self.channel {
            Some(channel) if has_missed && arm == Arm::Any && queue.armed().is_none() => {
                drop(queue);
                channel.push(self.cookie, CqEvent);
            }
            _ => queue.arm(arm),
        }
    }

    pub fn name(&self) -> String {
        format!("{} on {}", self.label, self.device)
    }

    fn on_overrun(&self) {
        let (name, entries) = (self.name(), self.queue.lock().capacity());
        let cause = format!(
            "{name} has overrun: all {entries} entries were still to be polled; make it as large \
             as all the queues that complete into it"
        );
        let misuse = Misuse {
            rule: Rule::CqSize,
            subject: Kind::Cq,
            device: Some(&self.device),
            stack: None,
        };
        self.reporter.report(misuse, cause);
        self.async_events.push(self.cookie, AsyncEvent::CqOverrun);
    }
}

/// Where one work queue's completions go. Dropping it removes those that were not polled.
pub(crate) struct CqProducer {
    cq: Arc<SharedCq>,
    wq: WqId,
    /// The application's CQ, which this keeps busy.
    _owner: Arc<dyn Send + Sync>,
}

impl CqProducer {
    pub fn new(
        cq: &Arc<SharedCq>,
        queue: Arc<Occupancy>,
        _owner: Arc<dyn Send + Sync>,
    ) -> Result<Self, queue::Error> {
        Ok(Self { cq: cq.clone(), wq: cq.queue.lock().attach(queue)?, _owner })
    }

    /// Returns false if the CQ is broken.
    #[inline(always)]
    pub fn deliver_one(&self, cqe: &Cqe) -> bool {
        let pushed = self.cq.change(
            #[inline(always)]
            |queue| queue.push(self.wq, cqe),
        );
        pushed == Pushed::Quietly || self.announce(pushed)
    }

    #[cold]
    fn announce(&self, pushed: Pushed) -> bool {
        match (pushed, &self.cq.channel) {
            (Pushed::Notify, Some(channel)) => channel.push(self.cq.cookie, CqEvent),
            (Pushed::Overrun, _) => self.cq.on_overrun(),
            _ => {}
        }
        pushed == Pushed::Notify
    }

    /// Discards its unpolled completions. `more` counts those that will now never come.
    pub fn purge(&self, qpn: Qpn, more: u32) {
        let purged = self.cq.change(|queue| queue.purge(self.wq));
        self.cq.discards.add(qpn, purged + more);
    }
}

impl Drop for CqProducer {
    fn drop(&mut self) {
        self.cq.change(|queue| queue.detach(self.wq));
    }
}
