//! Completion queues and their channels.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use control::records::Detail;
use control::stats::{Arming, CqStats, StatsSnapshot};
use control::{ChaosKind, FindingKind, Rule};
use os::clock::uptime;
use os::lock::Lock;
use os::signals::Deferral;
use queue::{Arm, Completion, CompletionQueue, Occupancy};

use super::inspected::{Inspected, Numbered};
use super::{Number, monitored};
use crate::completions::{CqEvent, CqProducer, EventQueue, SharedCq, explain};
use crate::diag::Misuse;
use crate::engine::Inspect;
use crate::inject::faults;
use crate::monitor::SingleThread;
use crate::schedule::WAITER;
use crate::{Context, Cookie, Kind, Limit, Pd, Result};

/// Each clone counts as a user.
#[derive(Clone)]
pub struct Channel(Arc<(Arc<EventQueue<CqEvent>>, Context, Number)>);

impl Channel {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self(Arc::new((
            EventQueue::new()?.into(),
            context.clone(),
            context.number(Kind::Channel)?,
        ))))
    }

    fn events(&self) -> &EventQueue<CqEvent> {
        &self.0.0
    }

    /// Read 8 bytes from this before each [`Self::fetch`].
    pub fn fd(&self) -> RawFd {
        self.events().fd()
    }

    /// Call it before that read, which it often spares a sleep. If it has spun, signals wait until
    /// the caller ends the deferral, and it says whether the read would have been interrupted.
    pub fn await_briefly(&self) -> Option<(Deferral, bool)> {
        let (events, engine) = (self.events(), &self.number().engine);
        let end = engine.plan_wait(|| events.has_unread())?;
        let deferral = Deferral::begin();
        engine.spin_for_event(end, || events.has_unread(), || events.blocks());
        let is_interrupted = !events.has_unread() && deferral.would_interrupt() && events.blocks();
        Some((deferral, is_interrupted))
    }

    /// The CQ that has an event, or `None` if that has been destroyed since.
    pub fn fetch(&self) -> Option<Cookie> {
        WAITER.with_borrow_mut(|waiter| waiter.end(uptime));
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
    pub is_single_threaded: bool,
}

/// What a poll does with the fields that a completion does not define.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UndefinedFields {
    /// As mlx5 does.
    Unwritten,
    Poisoned,
    /// As rxe does. Under `--chaos` without `poison`, so that a sweep can tell who relies on them.
    Filled,
}

pub struct Cq(Inspected<Shared>, pub UndefinedFields);

struct Shared {
    cq: Arc<SharedCq>,
    number: Number,
    channel: Option<Channel>,
    _parent: Option<Pd>,
    single_thread: Option<Arc<SingleThread>>,
    context: Context,
}

impl Cq {
    pub fn new(context: &Context, setup: CqSetup, cookie: Cookie) -> Result<Self> {
        let CqSetup { entries, channel, parent, timestamps, ignores_overrun, is_single_threaded } =
            setup;
        faults::check(Limit::CqEntries, entries)?;
        parent.map(|parent| parent.check_parent(context)).transpose()?;
        if let Some(channel) = channel {
            context.check_owns(Kind::Channel, &channel.0.1)?;
        }
        let (mut queue, number) = (CompletionQueue::new(entries)?, context.number(Kind::Cq)?);
        queue.clock = timestamps.then_some(os::clock::timestamp);
        queue.ignores_overrun = ignores_overrun;
        parent.iter().for_each(|parent| number.uses(parent.number()));
        let cq = SharedCq {
            queue: Lock::new(queue),
            waiting: AtomicUsize::new(0),
            last_poll_was_empty: false.into(),
            has_early_event: false.into(),
            cookie,
            channel: channel.map(|channel| channel.0.0.clone()),
            async_events: context.events().clone(),
            reporter: context.device().services().reporter.clone(),
            label: number.record.label,
            device: context.device().name().into(),
            discards: Default::default(),
        };
        let own_check = || context.check_single_thread(&number).filter(|_| is_single_threaded);
        let single_thread = parent.and_then(Pd::single_thread).or_else(own_check);
        let undefined_fields = match context.device().services().settings.chaos {
            None => UndefinedFields::Unwritten,
            Some(kinds) if kinds.contains(ChaosKind::Poison) => UndefinedFields::Poisoned,
            Some(_) => UndefinedFields::Filled,
        };
        let cq = Self(
            Inspected::new(Shared {
                cq: cq.into(),
                number,
                channel: channel.cloned(),
                _parent: parent.cloned(),
                single_thread,
                context: context.clone(),
            }),
            undefined_fields,
        );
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
        self.0.cq.queue.lock().resize(entries)?;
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
        self.0.cq.queue.lock().capacity()
    }

    /// Advances every QP of the process, then takes up to `most` completions and their timestamps.
    #[inline(always)]
    pub fn poll(&self, most: usize, mut take: impl FnMut(usize, &Completion, u64)) -> usize {
        let (cq, engine) = (&*self.0.cq, &*self.0.number.engine);
        if engine.services.monitors().is_on() {
            std::hint::cold_path();
            let _inside = self.0.single_thread.as_deref().map(SingleThread::enter);
            return cq.note_poll(monitored::poll(engine, cq, most, &mut take));
        }
        engine.poll(most, &cq.waiting);
        if cq.waiting.load(Relaxed) == 0 {
            return cq.note_poll(0);
        }
        let (mut queue, mut count) = (cq.queue.lock(), 0);
        while count < most
            && queue
                .pop_with(
                    #[inline(always)]
                    |it, timestamp| take(count, it, timestamp),
                )
                .is_some()
        {
            count += 1;
        }
        cq.waiting.store(queue.waiting(), Relaxed);
        cq.note_poll(count)
    }

    /// The calling thread is inside the CQ until [`Self::leave`].
    #[inline(always)]
    pub fn enter(&self) {
        self.0.single_thread.iter().for_each(|it| it.enter().stay());
    }

    #[inline(always)]
    pub fn leave(&self) {
        self.0.single_thread.iter().for_each(|it| it.leave());
    }

    pub fn arm(&self, arm: Arm) {
        let (cq, engine) = (&*self.0.cq, &*self.0.number.engine);
        match engine.services.monitors().chaos.is_on() {
            true => monitored::arm(engine, cq, arm),
            false => cq.arm(arm),
        }
        engine.expect_no_polls();
    }

    pub fn acknowledge(&self, events: u32) {
        // Without a channel there has been no event, and there is nothing for a destroy to wait on.
        let (owed, cqe) = match &self.0.channel {
            Some(it) => (it.events().acknowledge(self.0.cq.cookie, CqEvent, events), "will hang"),
            None => (-i64::from(events), "would hang on Linux"),
        };
        if (-i64::from(events)..0).contains(&owed) {
            let (cq, cause) = (&self.0.cq, explain((CqEvent, owed)));
            let message = format_args!("{}: {cause}, so ibv_destroy_cq {cqe}", cq.name());
            let misuse =
                Misuse::in_this_call(Rule::AckOnce, Kind::Cq, Some(&cq.device), &cq.reporter);
            cq.reporter.report_as(FindingKind::ExcessAck, misuse, message);
        }
    }

    pub fn retire(&self) -> Result<()> {
        self.0.check_unused()?;
        let (cookie, async_events) = (self.0.cq.cookie, self.0.context.events());
        let on_entry = self.0.cq.waiting.load(Relaxed);
        let object = || {
            let (name, now) = (self.0.cq.name(), self.0.cq.waiting.load(Relaxed));
            format!("{name} ({on_entry} completions to poll on entry, now {now})")
        };
        async_events.withdraw(cookie);
        if let Some(channel) = &self.0.channel {
            channel.events().wait_for_acks(cookie, object);
        }
        async_events.wait_for_acks(cookie, object);
        Ok(())
    }

    /// Makes this the CQ of a work queue in `context`.
    pub(crate) fn attach(&self, context: &Context, queue: Arc<Occupancy>) -> Result<CqProducer> {
        context.check_owns(Kind::Cq, &self.0.context)?;
        let producer = CqProducer::new(&self.0.cq, queue, self.0.clone())?;
        super::check_headroom().map(|()| producer)
    }
}

impl Numbered for Shared {
    fn number(&self) -> &Number {
        &self.number
    }
}

impl Inspect for Shared {
    fn stats(&self, stats: &mut StatsSnapshot) {
        let (label, queue) = (self.number.record.label, self.cq.queue.lock());
        let arming = match queue.armed() {
            None => Arming::None,
            Some(Arm::Solicited) => Arming::Solicited,
            Some(Arm::Any) => Arming::Any,
        };
        let own = CqStats { waiting: queue.waiting() as u32, arming, overrun: queue.is_broken() };
        drop(queue);
        stats.cqs.insert(label.id, own);
        if let Some(channel) = &self.channel {
            stats.events.extend(channel.events().pending(label, Some(self.cq.cookie)));
        }
    }
}
