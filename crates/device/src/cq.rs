//! Completion queues and their channels.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use control::records::Detail;
use control::survey::{Arming, CqGauge, Survey};
use control::{Finding, FindingKind};
use os::lock::Lock;
use queue::{Arm, Completion, CompletionQueue, Occupancy, Outcome, Pushed, Seat};

use crate::engine::survey::{Gauged, Surveyed};
use crate::events::{CqEvent, EventQueue, explain};
use crate::numbers::Number;
use crate::{AsyncEvent, Context, Cookie, Kind, Limit, Pd, Result, faults};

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

    pub(crate) fn number(&self) -> &Number {
        &self.0.2
    }

    pub fn retire(&self) -> Result<()> {
        self.number().check_unused(&self.0)
    }
}

#[derive(Clone, Copy, Default)]
pub struct CqSetup<'a> {
    pub entries: u32,
    pub channel: Option<&'a Channel>,
    pub parent: Option<&'a Pd>,
    pub timestamps: bool,
    pub ignores_overrun: bool,
}

pub struct Cq(Surveyed<Shared>);

struct Shared {
    queue: Lock<CompletionQueue>,
    /// The queue's length, which an empty poll reads without the lock.
    waiting: AtomicUsize,
    /// Counts the polls that found all they wanted.
    full_polls: AtomicU32,
    number: Number,
    cookie: Cookie,
    channel: Option<Channel>,
    _parent: Option<Pd>,
    context: Context,
}

impl Cq {
    pub fn new(context: &Context, setup: CqSetup, cookie: Cookie) -> Result<Self> {
        let CqSetup { entries, channel, parent, timestamps, ignores_overrun } = setup;
        faults::check(Limit::CqEntries, entries)?;
        parent.map(|parent| parent.check_parent(context)).transpose()?;
        if let Some(channel) = channel {
            context.check_owns(Kind::Channel, &channel.0.1)?;
        }
        let (mut queue, number) = (CompletionQueue::new(entries)?, context.number(Kind::Cq)?);
        queue.clock = timestamps.then_some(os::clock::timestamp);
        queue.ignores_overrun = ignores_overrun;
        parent.iter().for_each(|parent| number.record.uses(parent.number()));
        let cq = Self(Surveyed::new(Shared {
            queue: Lock::new(queue),
            waiting: AtomicUsize::new(0),
            full_polls: AtomicU32::new(0),
            number,
            cookie,
            channel: channel.cloned(),
            _parent: parent.cloned(),
            context: context.clone(),
        }));
        cq.describe();
        Ok(cq)
    }

    fn describe(&self) {
        let channel = self.0.channel.as_ref().map(|channel| channel.number().get());
        self.0.number.record.describe(Detail::Cq { entries: self.capacity(), channel });
    }

    pub fn resize(&self, entries: u32) -> Result<()> {
        self.0.context.check_working()?;
        faults::check(Limit::CqEntries, entries)?;
        // What has arrived by now would be in a NIC's queue.
        self.0.number.engine.catch_up();
        self.0.queue.lock().resize(entries)?;
        self.describe();
        Ok(())
    }

    pub(crate) fn number(&self) -> &Number {
        &self.0.number
    }

    pub fn id(&self) -> u32 {
        self.0.number.get()
    }

    pub fn capacity(&self) -> u32 {
        self.0.queue.lock().capacity()
    }

    /// Advances every QP of the process, then takes up to `most` completions and their timestamps.
    #[inline(always)]
    pub fn poll(&self, most: usize, mut take: impl FnMut(usize, &Completion, u64)) -> usize {
        let cq = &**self.0;
        let (engine, waiting) = (&cq.number.engine, cq.waiting.load(Relaxed));
        if waiting < most || most == 0 {
            engine.poll((most - waiting.min(most)).max(1), &cq.waiting);
            if cq.waiting.load(Relaxed) == 0 {
                return 0;
            }
        } else {
            engine.poll_rarely(&cq.full_polls);
        }
        let (mut queue, mut count) = (cq.queue.lock(), 0);
        while count < most
            && let Some((completion, timestamp)) = queue.pop()
        {
            take(count, &completion, timestamp);
            count += 1;
        }
        cq.waiting.store(queue.waiting(), Relaxed);
        count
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
        let cause = format!(
            "{name} has overrun: all {entries} entries were still to be polled; make it as large \
             as all the queues that complete into it"
        );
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
        let pushed = self.change(
            #[inline(always)]
            |queue| queue.push(self.seat, outcome),
        );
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
