//! Lists of requests that are being posted, under one taking of the QP's lock.

use control::Fault;
use os::clock;
use os::thread::NoCancel;
use queue::{Destination, SendRequest, Sge};

use super::{Locked, Qp};
use crate::Result;
use crate::engine::Engine;
use crate::inject::faults;

impl Qp {
    #[inline]
    pub fn sends(&self) -> SendBatch<'_> {
        SendBatch { qp: self, locked: None }
    }

    #[inline]
    pub fn receives(&self) -> ReceiveBatch<'_> {
        ReceiveBatch { engine: self.engine(), locked: self.lock() }
    }
}

/// A list of sends being posted. They are transmitted together when it is dropped, so that those
/// before one that is refused still leave.
pub struct SendBatch<'a> {
    qp: &'a Qp,
    locked: Option<Locked<'a>>,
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
        if faults::watch_posts() {
            return self.post_under_faults(request);
        }
        let inner = self.locked.get_or_insert_with(|| self.qp.lock()).inner()?;
        Ok(inner.qp.post_send(request, &self.qp.engine().services.memory)?)
    }

    #[cold]
    fn post_under_faults(&mut self, request: &SendRequest) -> Result<()> {
        self.reserve(1)?;
        let (engine, (status, have_changed)) = (self.qp.engine(), faults::count_request());
        if have_changed {
            self.transmit();
            let _no_cancel = NoCancel::begin();
            engine.follow_faults();
        }
        let inner = self.locked.get_or_insert_with(|| self.qp.lock()).inner()?;
        let index = inner.qp.next_send();
        inner.qp.post_send(request, &engine.services.memory)?;
        let late = faults::find(|fault| if let Fault::Late(it) = fault { Some(it) } else { None });
        match (status, late) {
            (Some(status), _) => inner.qp.inject_error(status),
            (None, Some(longest)) => {
                engine.late_qps.insert(self.qp.qpn);
                inner.hold_send(&engine.services, index, clock::now() + longest);
            }
            (None, None) => {}
        }
        Ok(())
    }

    #[inline]
    fn transmit(&mut self) {
        if let Some(Some(inner)) = self.locked.take().as_mut().map(|locked| &mut *locked.0) {
            inner.transmit_posted(&self.qp.engine().links);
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
}

impl ReceiveBatch<'_> {
    #[inline(always)]
    pub fn post(&mut self, wr_id: u64, sges: &[Sge]) -> Result<()> {
        let inner = self.locked.inner()?;
        inner.qp.post_receive(wr_id, sges)?;
        if !inner.qp.cqes.is_empty() {
            inner.deliver_completions(&self.engine.services);
        }
        Ok(())
    }
}
