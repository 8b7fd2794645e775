//! Queue pairs, as the application holds them.

mod datagrams;
mod express;
mod gauge;
mod groups;
mod live;
mod local;
mod roce;
mod table;
mod upkeep;

use std::sync::{Arc, Mutex};

use control::records::{Detail, QpDetail};
pub(crate) use live::Live;
use os::lock::Guard;
use os::thread::NoCancel;
use queue::{
    Attributes, Capacity, Config, Mask, QpState, QpType, QueuePair, SendFlags, SendRequest, Sge,
    SharedReceives, Side,
};
use rustix::thread::CapabilitySet;
pub(crate) use table::QpTable;
use wire::Qpn;

use crate::engine::Engine;
use crate::numbers::Number;
use crate::records::GidRef;
use crate::{Cookie, Cq, Error, Kind, Pd, Result, Srq, lock};

pub struct QpSetup<'a> {
    pub qp_type: QpType,
    pub capacity: Capacity,
    pub signal_all: bool,
    pub send_cq: &'a Cq,
    pub recv_cq: &'a Cq,
    pub srq: Option<&'a Srq>,
    pub cookie: Cookie,
}

/// The QP's state is in the engine's table, where arriving requests find it by number.
pub struct Qp {
    seats: groups::Seats,
    /// That of its last address vector. As on Linux, RESET does not release it.
    source: Mutex<Option<GidRef>>,
    number: Number,
    qpn: Qpn,
    cell: Arc<table::Cell>,
    config: Config,
    pd: Pd,
    cookie: Cookie,
}

impl Qp {
    pub fn new(pd: &Pd, setup: QpSetup) -> Result<Self> {
        let QpSetup { qp_type, capacity, signal_all, send_cq, recv_cq, srq, cookie } = setup;
        let context = pd.context();
        if let Some(srq) = srq {
            context.check_owns(Kind::Srq, srq.0.pd.context())?;
        }
        let number = context.number(Kind::Qp)?;
        let qpn = number.engine.qpn(number.get());
        let shared = srq.map(|srq| srq.0.clone() as Arc<dyn SharedReceives>);
        let qp =
            QueuePair::new(qpn, Config { qp_type, pd: pd.id(), capacity, signal_all }, shared)?;
        let config = *qp.config();
        let outlets = [
            send_cq.attach(context, qp.occupancy(Side::Send))?,
            recv_cq.attach(context, qp.occupancy(Side::Receive))?,
        ];
        number.record.describe(Detail::Qp(QpDetail {
            pd: pd.id().0,
            send_cq: send_cq.id(),
            recv_cq: recv_cq.id(),
            srq: srq.map(Srq::id),
            qp_type: qp_type.to_string(),
            state: qp.state().to_string(),
            send_depth: config.capacity.send_wr,
            recv_depth: config.capacity.recv_wr,
            sq_psn: 0,
            rq_psn: 0,
            peer: None,
        }));
        let live = Live::new(qp, outlets, context, cookie, number.record.clone())?;
        let cell = number.engine.qps.cell(qpn).clone();
        *cell.lock() = Some(Box::new(live));
        let (seats, source) = Default::default();
        let qp = Self { seats, source, number, qpn, cell, config, pd: pd.clone(), cookie };
        // Now that it is in the table, it misses no later change.
        qp.lock().live()?.follow_port(qp.engine(), context.device().port()?);
        Ok(qp)
    }

    pub fn qpn(&self) -> Qpn {
        self.qpn
    }

    #[inline]
    pub fn config(&self) -> &Config {
        &self.config
    }

    #[inline]
    fn engine(&self) -> &Engine {
        &self.number.engine
    }

    #[inline(always)]
    fn lock(&self) -> Locked<'_> {
        Locked(self.cell.lock())
    }

    pub fn query(&self) -> Result<Attributes> {
        self.pd.context().check_present()?;
        self.engine().catch_up();
        Ok(self.lock().live()?.attributes())
    }

    pub fn modify(&self, mask: Mask, change: &Attributes) -> Result<()> {
        let engine = self.engine();
        // Resolving and the broker may take time, so they come between a check and the change.
        self.check_modify(self.lock().live()?, mask, change)?;
        if mask.contains(Mask::QKEY) && change.qkey >> 31 != 0 && !has_raw_network_access() {
            return Err(Error::ControlledQkey);
        }
        let (mut peer, mut source) = (None, None);
        if mask.contains(Mask::AV) {
            let device = self.pd.context().device();
            let (path, held) = device.resolve(&change.vector, self.number.record.label)?;
            source = Some(held);
            peer = Some((path, engine.choose_way(&path, change.destination)?));
        }
        // A UD QP listens for anybody. If the port is taken it still hears this host, and the
        // first address handle for another says why that fails.
        let listens = self.config.qp_type == QpType::Ud && change.state == QpState::Rtr;
        if listens && mask.contains(Mask::STATE) && !engine.settings.local {
            let _ = engine.open_port();
        }
        // A NIC would have dealt with what the peer has sent so far in the old state.
        engine.catch_up();
        let mut locked = self.lock();
        let live = locked.live()?;
        self.check_modify(live, mask, change)?;
        live.modify(engine, mask, change, peer)?;
        live.update_record();
        if source.is_some() {
            *lock(&self.source) = source;
        }
        Ok(())
    }

    /// On a failed device a QP can only be put out of service. Its lock is held, so that it either
    /// sees the failure or is flushed by it.
    fn check_modify(&self, live: &Live, mask: Mask, change: &Attributes) -> Result<()> {
        let is_teardown = matches!(change.state, QpState::Err | QpState::Reset);
        if !(mask.contains(Mask::STATE) && is_teardown) {
            self.pd.context().check_working()?;
        }
        Ok(live.qp.check_modify(mask, change).map(drop)?)
    }

    /// Posts a SEND with one buffer, or returns false and leaves it to [`Self::sends`].
    #[inline(always)]
    pub fn send_express(&self, wr_id: u64, flags: SendFlags, sge: Sge) -> bool {
        let mut locked = self.lock();
        locked.0.as_deref_mut().is_some_and(|it| it.post_express(self.engine(), wr_id, flags, sge))
    }

    /// Posts a receive with one buffer, or returns false and leaves it to [`Self::receives`].
    #[inline(always)]
    pub fn receive_express(&self, wr_id: u64, sge: Sge) -> bool {
        self.lock().0.as_deref_mut().is_some_and(|live| live.qp.post_receive_express(wr_id, sge))
    }

    #[inline]
    pub fn sends(&self) -> SendBatch<'_> {
        SendBatch { qp: self, locked: None }
    }

    #[inline]
    pub fn receives(&self) -> ReceiveBatch<'_> {
        ReceiveBatch { engine: self.engine(), locked: self.lock() }
    }

    pub fn retire(&self) {
        let (on_entry, context) = (self.shut_down().unwrap_or_default(), self.pd.context());
        context.events().settle(self.cookie, || {
            let name = context.device().name_of(self.number.record.label);
            format!("{name} (in {on_entry} on entry, now in {})", QpState::Reset)
        });
    }

    /// Returns the state that the QP was in, unless it has been shut down before.
    fn shut_down(&self) -> Option<QpState> {
        // A peer whose request has arrived is owed its answer.
        self.engine().catch_up();
        let mut past = lock(&self.engine().gauges.past);
        let mut live = self.lock().0.take()?;
        *past.entry(live.device().name().into()).or_default() += live.gauge().counters;
        drop(past);
        let state = live.qp.state();
        live.reset(self.engine());
        live.update_record();
        Some(state)
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        self.shut_down();
    }
}

fn has_raw_network_access() -> bool {
    let capabilities = rustix::thread::capabilities(None);
    capabilities.is_ok_and(|sets| sets.effective.contains(CapabilitySet::NET_RAW))
}

struct Locked<'a>(Guard<'a, Option<Box<Live>>>);

impl Locked<'_> {
    #[inline]
    fn live(&mut self) -> Result<&mut Live> {
        match self.0.as_deref_mut() {
            Some(live) => Ok(live),
            None => Err(Error::Null("the QP, which is being destroyed,")),
        }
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
        let (qp, engine) = (self.qp, self.qp.engine());
        if let Some(destination) = request.destination
            && !datagrams::is_prepared(engine, destination)
        {
            self.transmit();
            let _no_cancel = NoCancel::begin();
            datagrams::prepare(engine, destination)?;
        }
        let live = self.locked.get_or_insert_with(|| qp.lock()).live()?;
        Ok(live.qp.post_send(request, engine)?)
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
