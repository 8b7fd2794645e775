//! Completion queues and their channels.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use os::lock::Lock;
use queue::{Arm, Completion, CompletionQueue, Occupancy, Outcome, Pushed, Seat};

use crate::events::EventQueue;
use crate::numbers::Number;
use crate::{AsyncEvent, Context, Cookie, Kind, Result};

/// Each clone counts as a user.
#[derive(Clone)]
pub struct Channel(Arc<(EventQueue<()>, Context, Number)>);

impl Channel {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self(Arc::new((EventQueue::new()?, context.clone(), context.number(Kind::Channel)?))))
    }

    fn events(&self) -> &EventQueue<()> {
        &self.0.0
    }

    /// Read 8 bytes from this before each [`Self::fetch`].
    pub fn fd(&self) -> RawFd {
        self.events().fd()
    }

    /// The CQ that has an event, or `None` if that has been destroyed since.
    pub fn fetch(&self) -> Option<Cookie> {
        self.events().fetch().map(|(cq, ())| cq)
    }

    pub fn retire(&self) -> Result<()> {
        Kind::Channel.check_unused(&self.0)
    }
}

pub struct Cq(Arc<Shared>);

struct Shared {
    queue: Lock<CompletionQueue>,
    /// The queue's length, which an empty poll reads without the lock.
    waiting: AtomicUsize,
    number: Number,
    cookie: Cookie,
    channel: Option<Channel>,
    async_events: Arc<EventQueue<AsyncEvent>>,
}

impl Cq {
    pub fn new(
        context: &Context,
        cqe: u32,
        channel: Option<&Channel>,
        cookie: Cookie,
    ) -> Result<Self> {
        if let Some(channel) = channel {
            context.check_owns(Kind::Channel, &channel.0.1.events)?;
        }
        Ok(Self(Arc::new(Shared {
            queue: Lock::new(CompletionQueue::new(cqe)?),
            waiting: AtomicUsize::new(0),
            number: context.number(Kind::Cq)?,
            cookie,
            channel: channel.cloned(),
            async_events: context.events.clone(),
        })))
    }

    pub fn id(&self) -> u32 {
        self.0.number.get()
    }

    pub fn capacity(&self) -> u32 {
        self.0.queue.lock().capacity()
    }

    /// Advances every QP of the process, then takes up to `most` completions.
    #[inline(always)]
    pub fn poll(&self, most: usize, mut take: impl FnMut(usize, &Completion)) -> usize {
        let cq = &*self.0;
        cq.number.engine.poll(most.saturating_sub(cq.waiting.load(Relaxed)), || {
            if cq.waiting.load(Relaxed) == 0 {
                return 0;
            }
            let (mut queue, mut count) = (cq.queue.lock(), 0);
            while count < most
                && let Some(completion) = queue.pop()
            {
                take(count, &completion);
                count += 1;
            }
            cq.waiting.store(queue.waiting(), Relaxed);
            count
        })
    }

    pub fn arm(&self, arm: Arm) {
        self.0.queue.lock().arm(arm);
        self.0.number.engine.expect_no_polls();
    }

    pub fn acknowledge(&self, events: u32) {
        if let Some(channel) = &self.0.channel {
            channel.events().acknowledge(self.0.cookie, events);
        }
    }

    pub fn retire(&self) -> Result<()> {
        Kind::Cq.check_unused(&self.0)?;
        let name = format!("cq {}", self.id());
        self.0.async_events.withdraw(self.0.cookie);
        if let Some(channel) = &self.0.channel {
            channel.events().settle(self.0.cookie, &name);
        }
        self.0.async_events.settle(self.0.cookie, &name);
        Ok(())
    }

    /// Makes this the CQ of a work queue in `context`.
    pub(crate) fn attach(&self, context: &Context, queue: Arc<Occupancy>) -> Result<Outlet> {
        context.check_owns(Kind::Cq, &self.0.async_events)?;
        Ok(Outlet { cq: self.0.clone(), seat: self.0.queue.lock().attach(queue) })
    }
}

/// Where one work queue's completions go. Dropping it removes those that were not polled.
pub(crate) struct Outlet {
    cq: Arc<Shared>,
    seat: Seat,
}

impl Outlet {
    /// Returns false if the CQ is broken.
    #[inline]
    pub fn deliver(&self, outcomes: &[Outcome]) -> bool {
        outcomes.iter().fold(true, |whole, outcome| whole & self.deliver_one(outcome))
    }

    #[inline(always)]
    pub fn deliver_one(&self, outcome: &Outcome) -> bool {
        let pushed = self.change(|queue| queue.push(self.seat, outcome));
        pushed == Pushed::Quietly || self.announce(pushed)
    }

    #[cold]
    fn announce(&self, pushed: Pushed) -> bool {
        let cq = &*self.cq;
        match (pushed, &cq.channel) {
            (Pushed::Notify, Some(channel)) => channel.events().push(cq.cookie, ()),
            (Pushed::Overrun, _) => cq.async_events.push(cq.cookie, AsyncEvent::CqOverrun),
            _ => {}
        }
        pushed == Pushed::Notify
    }

    pub fn purge(&self) {
        self.change(|queue| queue.purge(self.seat));
    }

    #[inline(always)]
    fn change<T>(&self, change: impl FnOnce(&mut CompletionQueue) -> T) -> T {
        let mut queue = self.cq.queue.lock();
        let result = change(&mut queue);
        self.cq.waiting.store(queue.waiting(), Relaxed);
        result
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        self.change(|queue| queue.detach(self.seat));
    }
}
