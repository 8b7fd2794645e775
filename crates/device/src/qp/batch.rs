//! Lists of requests that are being posted, under one taking of the QP's lock.

use os::thread::NoCancel;
use queue::{Destination, SendRequest, Sge};

use super::{Locked, Qp, datagrams};
use crate::Result;
use crate::engine::Engine;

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

/// A list of sends being posted. They are transmitted together when it is dropped.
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
        if !datagrams::is_prepared(self.qp.engine(), destination) {
            self.transmit();
            let _no_cancel = NoCancel::begin();
            datagrams::prepare(self.qp.engine(), destination)?;
        }
        Ok(())
    }

    /// Refuses unless `count` requests fit. They still do until the next [`Self::prepare`].
    pub(super) fn reserve(&mut self, count: u32) -> Result<()> {
        let live = self.locked.get_or_insert_with(|| self.qp.lock()).live()?;
        Ok(live.qp.check_room_for(count)?)
    }

    #[inline(always)]
    pub(super) fn post_prepared(&mut self, request: &SendRequest) -> Result<()> {
        let live = self.locked.get_or_insert_with(|| self.qp.lock()).live()?;
        Ok(live.qp.post_send(request, self.qp.engine())?)
    }

    #[inline]
    fn transmit(&mut self) {
        if let Some(Some(live)) = self.locked.take().as_mut().map(|locked| &mut *locked.0) {
            live.advance(self.qp.engine());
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
        let live = self.locked.live()?;
        live.qp.post_receive(wr_id, sges)?;
        if !live.qp.outcomes.is_empty() {
            live.settle(self.engine);
        }
        Ok(())
    }
}
