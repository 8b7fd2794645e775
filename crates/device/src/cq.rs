//! Completion queues and their channels.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use control::records::Detail;
use control::survey::{Arming, CqGauge, Survey};
use control::{Finding, FindingKind};
use os::lock::Lock;
use queue::{Arm, Completion, CompletionQueue, Occupancy, Outcome, Pushed, Seat};

use crate::engine::survey::{Gauged, Surveyed};
use crate::events::{CqEvent, EventQueue, explain};
use crate::numbers::{Number, check_unused};
use crate::{AsyncEvent, Context, Cookie, Device, Kind, Result};

/// Each clone counts as a user.
#[derive(Clone)]
pub struct Channel(Arc<(EventQueue<CqEvent>, Context, Number)>);

impl Channel {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self(Arc::new((EventQueue::new()?, context.clone(), context.number(Kind::Channel)?))))
    }

    fn events(&self) -> &EventQueue<CqEvent> {
        &self.0.0
    }

    /// Read 8 bytes from this before each [`Self::fetch`].
    pub fn fd(&self) -> RawFd {
        self.events().fd()
    }

    /// The CQ that has an event, or `None` if that has been destroyed since.
    pub fn fetch(&self) -> Option<Cookie> {
        self.events().fetch().map(|(cq, CqEvent)| cq)
    }

    pub fn retire(&self) -> Result<()> {
        check_unused(Kind::Channel, &self.0)
    }
}

pub struct Cq(Surveyed<Shared>);

struct Shared {
    queue: Lock<CompletionQueue>,
    /// The queue's length, which an empty poll reads without the lock.
    waiting: AtomicUsize,
    number: Number,
    cookie: Cookie,
    channel: Option<Channel>,
    context: Context,
}

impl Cq {
    pub fn new(
        context: &Context,
        cqe: u32,
        channel: Option<&Channel>,
        cookie: Cookie,
    ) -> Result<Self> {
        if let Some(channel) = channel {
            context.check_owns(Kind::Channel, &channel.0.1)?;
        }
        let (queue, number) = (CompletionQueue::new(cqe)?, context.number(Kind::Cq)?);
        let channel_id = channel.map(|channel| channel.0.2.get());
        number.record.describe(Detail::Cq { entries: queue.capacity(), channel: channel_id });
        Ok(Self(Surveyed::new(Shared {
            queue: Lock::new(queue),
            waiting: AtomicUsize::new(0),
            number,
            cookie,
            channel: channel.cloned(),
            context: context.clone(),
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
        let cq = &**self.0;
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
        // Without a channel there has been no event, and there is nothing for a destroy to wait on.
        let (owed, outcome) = match &self.0.channel {
            Some(it) => (it.events().acknowledge(self.0.cookie, CqEvent, events), "will hang"),
            None => (-i64::from(events), "would hang on Linux"),
        };
        if (-i64::from(events)..0).contains(&owed) {
            let (engine, name, cause) =
                (&self.0.number.engine, self.name(), explain((CqEvent, owed)));
            engine.report_at_once(Finding {
                kind: FindingKind::ExcessAck,
                device: Some(self.0.context.device().name().into()),
                subject: Kind::Cq.to_string(),
                owner: engine.owner.clone(),
                message: format!("{name}: {cause}, so ibv_destroy_cq {outcome}"),
                stack: Vec::new(),
            });
        }
    }

    pub fn retire(&self) -> Result<()> {
        self.0.check_unused()?;
        let (cookie, async_events) = (self.0.cookie, self.0.context.events());
        let on_entry = self.0.waiting.load(Relaxed);
        let object = || {
            let (name, now) = (self.name(), self.0.waiting.load(Relaxed));
            format!("{name} ({on_entry} completions to poll on entry, now {now})")
        };
        async_events.withdraw(cookie);
        if let Some(channel) = &self.0.channel {
            channel.events().settle(cookie, object);
        }
        async_events.settle(cookie, object);
        Ok(())
    }

    fn name(&self) -> String {
        self.0.context.device().name_of(self.0.number.record.label)
    }

    /// Makes this the CQ of a work queue in `context`.
    pub(crate) fn attach(&self, context: &Context, queue: Arc<Occupancy>) -> Result<Outlet> {
        context.check_owns(Kind::Cq, &self.0.context)?;
        Ok(Outlet { cq: self.0.clone(), seat: self.0.queue.lock().attach(queue) })
    }
}

impl Shared {
    fn on_overrun(&self) {
        let (device, entries) = (self.context.device(), self.queue.lock().capacity());
        let name = device.name_of(self.number.record.label);
        let cause = format!("{name} has overrun: all {entries} entries were still to be polled");
        self.number.engine.report_misuse(Some(device), Kind::Cq, cause);
        self.context.events().push(self.cookie, AsyncEvent::CqOverrun);
    }
}

impl Gauged for Shared {
    fn number(&self) -> &Number {
        &self.number
    }

    fn gauge(&self, survey: &mut Survey) {
        let (label, queue) = (self.number.record.label, self.queue.lock());
        let arming = match queue.armed() {
            None => Arming::None,
            Some(Arm::Solicited) => Arming::Solicited,
            Some(Arm::Any) => Arming::Any,
        };
        let gauge = CqGauge { waiting: queue.waiting() as u32, arming, overrun: queue.is_broken() };
        drop(queue);
        survey.cqs.insert(label.id, gauge);
        if let Some(channel) = &self.channel {
            survey.events.extend(channel.events().pending(label, Some(self.cookie)));
        }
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
            (Pushed::Notify, Some(channel)) => channel.events().push(cq.cookie, CqEvent),
            (Pushed::Overrun, _) => cq.on_overrun(),
            _ => {}
        }
        pushed == Pushed::Notify
    }

    pub fn device(&self) -> &Device {
        self.cq.context.device()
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
