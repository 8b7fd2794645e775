//! Lists of requests that are being posted, under one taking of the QP's lock.

use os::clock::Ticks;
use os::thread::NoCancel;
use queue::{Destination, SendRequest, Sge};

use super::{Locked, Qp};
use crate::engine::Engine;
use crate::inject::faults;
use crate::monitor::{Entered, ReceiveQueueId, SingleThread};
use crate::objects::monitored;
use crate::qp::QpInner;
use crate::{Kind, Result};

impl Qp {
    #[inline]
    pub fn sends(&self) -> SendBatch<'_> {
        SendBatch {
            qp: self,
            locked: None,
            called: Ticks::now(),
            _inside: self.single_thread.as_deref().map(SingleThread::enter),
        }
    }

    #[inline]
    pub fn receives(&self) -> ReceiveBatch<'_> {
        let (engine, _inside) =
            (self.engine(), self.single_thread.as_deref().map(SingleThread::enter));
        if engine.services.monitors().chaos.is_on() {
            monitored::before_receives(engine, || {
                self.lock().inner().is_ok_and(|QpInner { qp, .. }| {
                    // The two ends usually have the same settings. With endless retries, time alone is lost.
                    qp.receives_exhausted_by().is_some() && !qp.attributes().retries_rnr_for_ever()
                })
            });
        }
        ReceiveBatch { engine, locked: self.lock(), _inside }
    }
}

/// A list of sends being posted. They are transmitted together when it is dropped, so that those
/// before one that is refused still leave.
pub struct SendBatch<'a> {
    qp: &'a Qp,
    locked: Option<Locked<'a>>,
    called: Ticks,
    _inside: Option<Entered<'a>>,
}

impl SendBatch<'_> {
    #[inline(always)]
    pub fn post(&mut self, request: &SendRequest) -> Result<()> {
        request.destination.map(|destination| self.prepare(destination)).transpose()?;
        self.post_prepared(request)
    }

    /// May wait for the broker, and lets go of the QP for that.
    #[inline(always)]
    pub(super) fn prepare(&mut self, destination: &Destination) -> Result<()> {
        if !self.qp.engine().links.is_prepared(destination) {
            self.transmit();
            let _no_cancel = NoCancel::begin();
            self.qp.engine().links.prepare(destination)?;
        }
        Ok(())
    }

    /// Refuses unless `count` requests fit. They still do until the next [`Self::prepare`].
    pub(super) fn reserve(&mut self, count: u32) -> Result<()> {
        let inner = self.locked.get_or_insert_with(|| self.qp.lock()).inner()?;
        Ok(inner.qp.check_room_for(count)?)
    }

    #[inline(always)]
    pub(super) fn post_prepared(&mut self, request: &SendRequest) -> Result<()> {
        if faults::watch_posts() || self.qp.engine().services.monitors().is_on() {
            return self.post_watched(request);
        }
        let inner = self.locked.get_or_insert_with(|| self.qp.lock()).inner()?;
        Ok(inner.qp.post_send(request, &self.qp.engine().services.memory)?)
    }

    #[cold]
    fn post_watched(&mut self, request: &SendRequest) -> Result<()> {
        self.reserve(1)?;
        let engine = self.qp.engine();
        let (status, have_changed) =
            if faults::watch_posts() { faults::count_request() } else { (None, false) };
        if have_changed {
            self.transmit();
            let _no_cancel = NoCancel::begin();
            engine.follow_faults();
        }
        let inner = self.locked.get_or_insert_with(|| self.qp.lock()).inner()?;
        let index = inner.qp.next_send();
        inner.qp.post_send(request, &engine.services.memory)?;
        status.into_iter().for_each(|status| inner.qp.inject_error(status));
        if engine.services.monitors().is_on() {
            inner.monitor_request(&engine.services, (index, request), None, || {
                engine.numbers.alive(Kind::Qp)
            });
        }
        Ok(())
    }

    #[inline]
    fn transmit(&mut self) {
        if let Some(Some(inner)) = self.locked.take().as_mut().map(|locked| &mut *locked.0) {
            inner.transmit_posted(&self.qp.engine().links, self.called);
        }
    }
}

impl Drop for SendBatch<'_> {
    #[inline]
    fn drop(&mut self) {
        self.transmit();
    }
}

/// A list of receives being posted.
pub struct ReceiveBatch<'a> {
    engine: &'a Engine,
    locked: Locked<'a>,
    _inside: Option<Entered<'a>>,
}

impl ReceiveBatch<'_> {
    #[inline(always)]
    pub fn post(&mut self, wr_id: u64, sges: &[Sge]) -> Result<()> {
        let inner = self.locked.inner()?;
        inner.qp.post_receive(wr_id, sges)?;
        if self.engine.services.monitors().is_on() {
            monitored::on_receive_posted(
                &self.engine.services,
                ReceiveQueueId::Qp(inner.qp.qpn()),
                wr_id,
                sges,
            );
        }
        if !inner.qp.cqes.is_empty() {
            inner.deliver_completions(&self.engine.services);
        }
        Ok(())
    }
}
