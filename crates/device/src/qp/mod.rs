//! Queue pairs, as the application holds them.

mod batch;
mod datagrams;
mod draft;
mod explain;
mod express;
mod gauge;
mod groups;
mod late;
mod live;
mod local;
mod roce;
mod stream;
mod table;
mod upkeep;

use std::sync::{Arc, Mutex};

pub use batch::{ReceiveBatch, SendBatch};
use control::records::{Detail, QpDetail};
pub use draft::Draft;
pub(crate) use live::Live;
use os::lock::Guard;
use queue::{
    Attributes, Capacity, Config, Mask, QpState, QpType, QueuePair, SendFlags, Sge, SharedReceives,
    Side,
};
use rustix::thread::CapabilitySet;
pub(crate) use table::QpTable;
use wire::Qpn;

use crate::cq::Outlet;
use crate::engine::Engine;
use crate::numbers::Number;
use crate::records::GidRef;
use crate::{Context, Cookie, Cq, Error, Kind, Limit, Pd, Result, Srq, Xrcd, faults, lock};

pub struct QpSetup<'a> {
    pub qp_type: QpType,
    pub capacity: Capacity,
    pub signal_all: bool,
    pub send_cq: &'a Cq,
    /// An XRC QP has none.
    pub recv_cq: Option<&'a Cq>,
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
    /// Its PD or XRC domain, which it keeps busy.
    _domain: Arc<dyn Send + Sync>,
    context: Context,
    cookie: Cookie,
}

impl Qp {
    pub fn new(pd: &Pd, setup: QpSetup) -> Result<Self> {
        let QpSetup { qp_type, capacity, signal_all, send_cq, recv_cq, srq, cookie } = setup;
        let context = pd.context();
        if let Some(srq) = srq {
            context.check_owns(Kind::Srq, srq.0.pd.context())?;
            srq.xrc_number().map_or(Ok(()), |_| Err(Error::XrcSrq))?;
        }
        let (recv_wr, recv_sge) = srq.map_or((capacity.recv_wr, capacity.recv_sge), |_| (0, 0));
        faults::check(Limit::QpRequests, capacity.send_wr.max(recv_wr))?;
        faults::check(Limit::Sges, capacity.send_sge.max(recv_sge))?;
        faults::check(Limit::Inline, capacity.inline)?;
        let number = context.number(Kind::Qp)?;
        let shared = srq.map(|srq| srq.0.clone() as Arc<dyn SharedReceives>);
        let config = Config { qp_type, pd: pd.id(), capacity, signal_all };
        // Nobody sends much on a queue of one, so such a QP is made to see whether it can be.
        let qp = QueuePair::new(number.engine.qpn(number.get()), config, shared)
            .map_err(if capacity.send_wr <= 1 { Error::Probe } else { Error::Queue })?;
        let outlets = [
            Some(send_cq.attach(context, qp.occupancy(Side::Send))?),
            recv_cq.map(|cq| cq.attach(context, qp.occupancy(Side::Receive))).transpose()?,
        ];
        let (send_cq, recv_cq, srq) = (send_cq.id(), recv_cq.map_or(0, Cq::id), srq.map(Srq::id));
        number.record.describe(Detail::Qp(QpDetail {
            pd: pd.own_id(),
            send_cq,
            recv_cq,
            srq,
            ..detail(&qp)
        }));
        Self::install(qp, outlets, number, context, Arc::new(pd.clone()), cookie)
    }

    /// An XRC target.
    pub fn target(xrcd: &Xrcd, cookie: Cookie) -> Result<Self> {
        let number = xrcd.context().number(Kind::Qp)?;
        let qp = QueuePair::target(number.engine.qpn(number.get()), xrcd.domain().clone())?;
        number.record.describe(Detail::Qp(detail(&qp)));
        number.record.uses(xrcd.number());
        Self::install(qp, [None, None], number, xrcd.context(), Arc::new(xrcd.clone()), cookie)
    }

    fn install(
        qp: QueuePair,
        outlets: [Option<Outlet>; 2],
        number: Number,
        context: &Context,
        _domain: Arc<dyn Send + Sync>,
        cookie: Cookie,
    ) -> Result<Self> {
        let (qpn, config, context) = (qp.qpn(), *qp.config(), context.clone());
        let live = Live::new(qp, outlets, &context, cookie, number.record.clone())?;
        let cell = number.engine.qps.cell(qpn).clone();
        *cell.lock() = Some(Box::new(live));
        let (seats, source) = Default::default();
        let qp = Self { seats, source, number, qpn, cell, config, _domain, context, cookie };
        // Now that it is in the table, it misses no later change.
        qp.lock().live()?.follow_port(qp.engine(), qp.context.device().port()?);
        Ok(qp)
    }

    pub(crate) fn number(&self) -> &Number {
        &self.number
    }

    pub fn state(&self) -> QpState {
        self.lock().live().map_or(QpState::Reset, |live| live.qp.state())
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
        self.context.check_present()?;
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
        if mask.contains(Mask::AV) && self.state() == QpState::Sqd {
            let is_same = self.lock().live()?.qp.attributes().vector == change.vector;
            is_same.then_some(()).ok_or(Error::Unsupported("a new path for a connected QP"))?;
        } else if mask.contains(Mask::AV) {
            let device = self.context.device();
            let (path, held) = device.resolve(&change.vector, self.number.record.label)?;
            source = Some(held);
            peer = Some((path, engine.choose_way(&path, change.destination)?));
        }
        // A UD QP listens for anybody. If the port is taken it still hears this host, and the
        // first address handle for another says why that fails.
        let listens = self.config.qp_type == QpType::Ud && change.state == QpState::Rtr;
        if listens && mask.contains(Mask::STATE) {
            engine.expect_datagrams();
            if self.context.device().may_get_packets() {
                let _ = engine.open_port();
            }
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
            self.context.check_working()?;
        }
        let after = live.qp.check_modify(mask, change)?;
        if mask.intersects(Mask::MAX_QP_RD_ATOMIC | Mask::MAX_DEST_RD_ATOMIC) {
            faults::check(Limit::Reads, after.max_rd_atomic.max(after.max_dest_rd_atomic))?;
        }
        Ok(())
    }

    /// Posts a SEND with one buffer, or returns false and leaves it to [`Self::sends`].
    #[inline(always)]
    pub fn send_express(&self, wr_id: u64, flags: SendFlags, sge: Sge) -> bool {
        if faults::watch_posts() {
            return false;
        }
        let mut locked = self.lock();
        let Some(live) = locked.0.as_deref_mut() else { return false };
        live.post_express(self.engine(), wr_id, flags, sge)
    }

    /// Posts a receive with one buffer, or returns false and leaves it to [`Self::receives`].
    #[inline(always)]
    pub fn receive_express(&self, wr_id: u64, sge: Sge) -> bool {
        !faults::watch_posts()
            && self
                .lock()
                .0
                .as_deref_mut()
                .is_some_and(|live| live.qp.post_receive_express(wr_id, sge))
    }

    pub fn retire(&self) {
        let (on_entry, context) = (self.shut_down().unwrap_or_default(), &self.context);
        context.events().settle(self.cookie, || {
            let name = context.device().name_of(self.number.record.label);
            format!("{name} (in {on_entry} on entry, now in {})", QpState::Reset)
        });
    }

    /// Returns the state that the QP was in, unless it has been shut down before.
    fn shut_down(&self) -> Option<QpState> {
        // A peer whose request has arrived is owed its answer.
        self.engine().catch_up();
        let mut live = self.lock().0.take()?;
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

/// The record of a new QP, without the objects that it uses.
fn detail(qp: &QueuePair) -> QpDetail {
    let Config { qp_type, capacity, .. } = qp.config();
    QpDetail {
        qp_type: qp_type.to_string(),
        state: qp.state().to_string(),
        send_depth: capacity.send_wr,
        recv_depth: capacity.recv_wr,
        ..QpDetail::default()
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
