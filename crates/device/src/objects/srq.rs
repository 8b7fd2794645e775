//! Shared receive queues.

use std::sync::{Arc, Weak};

use control::records::Detail;
use control::stats::StatsSnapshot;
use os::lock::Lock;
use queue::{Cqe, Occupancy, PdId, RecvWqe, Sge, SharedReceives};

use super::inspected::{Inspected, Numbered};
use super::{Number, monitored};
use crate::completions::CqProducer;
use crate::engine::Inspect;
use crate::inject::faults;
use crate::monitor::{ReceiveQueueId, SingleThread};
use crate::{AsyncEvent, Cookie, Cq, Kind, Limit, Pd, Result, Xrcd, lock};

pub struct SrqSetup<'a> {
    pub max_wr: u32,
    pub max_sge: u32,
    /// An XRC SRQ has a CQ of its own.
    pub xrc: Option<(&'a Xrcd, &'a Cq)>,
    pub cookie: Cookie,
}

pub struct Srq(pub(crate) Inspected<Shared>);

/// What an SRQ's QPs hold.
pub(crate) struct Shared {
    xrc: Option<(Xrcd, CqProducer)>,
    number: Number,
    pub pd: Pd,
    cookie: Cookie,
    state: Lock<queue::Srq>,
}

impl Srq {
    pub fn new(pd: &Pd, SrqSetup { max_wr, max_sge, xrc, cookie }: SrqSetup) -> Result<Self> {
        faults::check(Limit::SrqRequests, max_wr)?;
        faults::check(Limit::SrqSges, max_sge)?;
        let (state, context) = (queue::Srq::new(pd.id(), max_wr, max_sge)?, pd.context());
        let number = context.number(Kind::Srq)?;
        let join = |(xrcd, cq): (&Xrcd, &Cq)| {
            context.check_owns(Kind::Xrcd, xrcd.context())?;
            [xrcd.number(), cq.number()].into_iter().for_each(|it| number.uses(it));
            cq.attach(context, state.queue.occupancy()).map(|producer| (xrcd.clone(), producer))
        };
        let (xrc, state) = (xrc.map(join).transpose()?, Lock::new(state));
        let srq = Self(Inspected::new(Shared { xrc, number, pd: pd.clone(), cookie, state }));
        srq.describe();
        if let Some((xrcd, _)) = &srq.0.xrc {
            let shared: Weak<Shared> = Arc::downgrade(&srq.0);
            lock(&xrcd.domain().srqs).insert(srq.id(), shared);
        }
        Ok(srq)
    }

    fn describe(&self) {
        self.0
            .number
            .record
            .describe(Detail::Srq { pd: self.0.pd.own_id(), depth: self.query().0 });
    }

    pub(crate) fn number(&self) -> &Number {
        &self.0.number
    }

    /// What requests name an XRC SRQ by.
    pub fn xrc_number(&self) -> Option<u32> {
        self.0.xrc.as_ref().map(|_| self.id())
    }

    /// Returns once no target is delivering to an XRC SRQ. The rest of a message is refused.
    fn leave_domain(&self) {
        if let Some((xrcd, _)) = &self.0.xrc {
            self.0.number.engine.catch_up();
            lock(&xrcd.domain().srqs).remove(&self.id());
            self.0.number.engine.catch_up();
        }
    }

    pub fn id(&self) -> u32 {
        self.0.number.get()
    }

    /// The most receives, the most entries in each, and the limit.
    pub fn query(&self) -> (u32, u32, u32) {
        let state = self.0.state.lock();
        (state.queue.max_wr(), state.queue.max_sge(), state.limit())
    }

    pub fn modify(&self, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        self.0.pd.context().check_working()?;
        faults::check(Limit::SrqRequests, max_wr.unwrap_or(0))?;
        self.0.state.lock().modify(max_wr, limit)?;
        self.describe();
        Ok(())
    }

    #[inline]
    pub fn post(&self, wr_id: u64, sges: &[Sge]) -> Result<()> {
        if self.0.number.engine.services.monitors().is_on() {
            return self.post_monitored(wr_id, sges);
        }
        Ok(self.0.state.lock().queue.post(wr_id, sges)?)
    }

    #[cold]
    fn post_monitored(&self, wr_id: u64, sges: &[Sge]) -> Result<()> {
        let (engine, single_thread) = (&self.0.number.engine, self.0.pd.single_thread());
        let _inside = single_thread.as_deref().map(SingleThread::enter);
        monitored::before_receives(engine, || self.0.exhausted_by().is_some());
        let mut state = self.0.state.lock();
        state.queue.post(wr_id, sges)?;
        monitored::on_receive_posted(&engine.services, ReceiveQueueId::Srq(self.id()), wr_id, sges);
        Ok(())
    }

    pub fn retire(&self) -> Result<()> {
        match self.0.xrc {
            Some(_) => self.leave_domain(),
            None => self.0.check_unused()?,
        }
        let (context, limit) = (self.0.pd.context(), || self.0.state.lock().limit());
        let on_entry = limit();
        context.events().wait_for_acks(self.0.cookie, || {
            let name = context.device().name_of(self.0.number.record.label);
            format!("{name} (limit {on_entry} on entry, now {})", limit())
        });
        Ok(())
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        self.leave_domain();
        let marks = &self.0.number.engine.services.monitors().marks;
        marks.iter().for_each(|marks| marks.forget_queue(ReceiveQueueId::Srq(self.id())));
    }
}

impl Numbered for Shared {
    fn number(&self) -> &Number {
        &self.number
    }
}

impl Inspect for Shared {
    fn stats(&self, stats: &mut StatsSnapshot) {
        let posted = self.state.lock().queue.posted();
        stats.srqs.insert(self.number.record.label.id, posted);
    }
}

impl SharedReceives for Shared {
    fn pd(&self) -> PdId {
        self.pd.id()
    }

    fn deliver(&self, cqe: &Cqe) -> bool {
        self.xrc.as_ref().is_some_and(|(_, producer)| producer.deliver_one(cqe))
    }

    fn claim(&self, claim: &mut RecvWqe) -> bool {
        let limit_reached =
            || self.pd.context().events().push(self.cookie, AsyncEvent::SrqLimitReached);
        self.state.lock().claim(claim, limit_reached)
    }

    fn exhausted_by(&self) -> Option<u32> {
        self.state.lock().queue.exhausted_by()
    }

    fn occupancy(&self) -> Arc<Occupancy> {
        self.state.lock().queue.occupancy()
    }
}
