//! Shared receive queues.

use std::sync::Arc;

use control::records::Detail;
use control::survey::Survey;
use os::lock::Lock;
use queue::{Claim, Occupancy, Sge, SharedReceives};

use crate::engine::survey::{Gauged, Surveyed};
use crate::numbers::Number;
use crate::{AsyncEvent, Cookie, Kind, Pd, Result};

pub struct Srq(pub(crate) Surveyed<Shared>);

/// What an SRQ's QPs hold.
pub(crate) struct Shared {
    number: Number,
    pub pd: Pd,
    cookie: Cookie,
    state: Lock<queue::Srq>,
}

impl Srq {
    pub fn new(pd: &Pd, max_wr: u32, max_sge: u32, cookie: Cookie) -> Result<Self> {
        let state = Lock::new(queue::Srq::new(pd.id(), max_wr, max_sge)?);
        let number = pd.context().number(Kind::Srq)?;
        number.record.describe(Detail::Srq { pd: pd.id().0, depth: state.lock().queue.max_wr() });
        Ok(Self(Surveyed::new(Shared { number, pd: pd.clone(), cookie, state })))
    }

    pub fn id(&self) -> u32 {
        self.0.number.get()
    }

    /// The most receives, the most entries in each, and the limit.
    pub fn query(&self) -> (u32, u32, u32) {
        let state = self.0.state.lock();
        (state.queue.max_wr(), state.queue.max_sge(), state.limit())
    }

    pub fn set_limit(&self, limit: u32) -> Result<()> {
        self.0.pd.context().check_working()?;
        Ok(self.0.state.lock().set_limit(limit)?)
    }

    #[inline]
    pub fn post(&self, wr_id: u64, sges: &[Sge]) -> Result<()> {
        Ok(self.0.state.lock().queue.post(wr_id, sges)?)
    }

    pub fn retire(&self) -> Result<()> {
        self.0.check_unused()?;
        let (context, limit) = (self.0.pd.context(), || self.0.state.lock().limit());
        let on_entry = limit();
        context.events().settle(self.0.cookie, || {
            let name = context.device().name_of(self.0.number.record.label);
            format!("{name} (limit {on_entry} on entry, now {})", limit())
        });
        Ok(())
    }
}

impl Gauged for Shared {
    fn number(&self) -> &Number {
        &self.number
    }

    fn gauge(&self, survey: &mut Survey) {
        let posted = self.state.lock().queue.posted();
        survey.srqs.insert(self.number.record.label.id, posted);
    }
}

impl SharedReceives for Shared {
    fn claim(&self, claim: &mut Claim) -> bool {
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
