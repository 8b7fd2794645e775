//! Queue pairs, as the application holds them.

mod batch;
mod draft;
mod groups;

use std::sync::{Arc, Mutex};

pub use batch::{ReceiveBatch, SendBatch};
use control::records::{Detail, QpDetail};
pub use draft::Draft;
use os::lock::Guard;
use queue::{
    Attributes, Capacity, Config, ExpressRequest, Mask, QpState, QpType, QueuePair, SendFlags,
    SendRequest, Sge, SharedReceives, Side,
};
use rustix::thread::CapabilitySet;
use wire::Qpn;

use crate::completions::{Counts, CqProducer, Results};
use crate::diag::GidRef;
use crate::engine::Engine;
use crate::inject::faults;
use crate::link::QpPort;
use crate::monitor::SingleThread;
use crate::objects::Number;
use crate::qp::{Cell, QpInner, QpRecord};
use crate::{Context, Cookie, Cq, Error, Kind, Limit, Pd, Port, Result, Srq, Xrcd, lock};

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
    memberships: groups::Memberships,
    /// That of its last address vector. As on Linux, RESET does not release it.
    source: Mutex<Option<GidRef>>,
    number: Number,
    qpn: Qpn,
    cell: Arc<Cell>,
    config: Config,
    /// Its PD or XRC domain, which it keeps busy.
    _domain: Arc<dyn Send + Sync>,
    single_thread: Option<Arc<SingleThread>>,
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
        if let Some(most) = context.device().services().settings.profile.most_inline(qp_type) {
            let inline = queue::Error::check_limit("max_inline_data", capacity.inline, 0, most);
            inline.map_err(if capacity.send_wr <= 1 { Error::Probe } else { Error::Queue })?;
        }
        let number = context.number(Kind::Qp)?;
        let shared = srq.map(|srq| srq.0.clone() as Arc<dyn SharedReceives>);
        let config = Config { qp_type, pd: pd.id(), capacity, signal_all };
        // Nobody sends much on a queue of one, so such a QP is made to see whether it can be.
        let qp = QueuePair::new(number.engine.numbers.qpn(number.get()), config, shared)
            .map_err(if capacity.send_wr <= 1 { Error::Probe } else { Error::Queue })?;
        let producers = [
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
        let mut qp = Self::install(qp, producers, number, context, Arc::new(pd.clone()), cookie)?;
        qp.single_thread = pd.single_thread();
        Ok(qp)
    }

    /// An XRC target.
    pub fn target(xrcd: &Xrcd, cookie: Cookie) -> Result<Self> {
        let number = xrcd.context().number(Kind::Qp)?;
        let qp = QueuePair::target(number.engine.numbers.qpn(number.get()), xrcd.domain().clone())?;
        number.record.describe(Detail::Qp(detail(&qp)));
        number.uses(xrcd.number());
        Self::install(qp, [None, None], number, xrcd.context(), Arc::new(xrcd.clone()), cookie)
    }

    fn install(
        qp: QueuePair,
        producers: [Option<CqProducer>; 2],
        number: Number,
        context: &Context,
        _domain: Arc<dyn Send + Sync>,
        cookie: Cookie,
    ) -> Result<Self> {
        let (qpn, config, context) = (qp.qpn(), *qp.config(), context.clone());
        let (device, events) = (context.device(), context.events().clone());
        let counts = Counts::new(&device.services().reporter, device.name())?;
        super::check_headroom()?;
        let Port { mtu, link_mtu, .. } = device.port()?;
        let port = QpPort {
            interface: device.interface(),
            mtu,
            link_mtu,
            is_active: true,
            is_partitioned: false,
        };
        let record = QpRecord::new(number.record.clone(), device.name().into());
        let inner = QpInner::new(qp, port, Results { producers, counts, events, cookie }, record);
        let cell = number.engine.qps.cell(qpn).clone();
        *cell.lock() = Some(Box::new(inner));
        let (memberships, source, single_thread) = Default::default();
        let qp = Self {
            memberships,
            source,
            number,
            qpn,
            cell,
            config,
            _domain,
            single_thread,
            context,
            cookie,
        };
        // Now that it is in the table, it misses no later change.
        qp.lock().inner()?.follow_port(&qp.engine().links, qp.context.device().port()?);
        Ok(qp)
    }

    pub(crate) fn number(&self) -> &Number {
        &self.number
    }

    pub fn state(&self) -> QpState {
        self.lock().inner().map_or(QpState::Reset, |inner| inner.qp.state())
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

    /// The calling thread is inside the QP's thread domain until [`Self::leave`].
    #[inline(always)]
    pub fn enter(&self) {
        self.single_thread.iter().for_each(|it| it.enter().stay());
    }

    #[inline(always)]
    pub fn leave(&self) {
        self.single_thread.iter().for_each(|it| it.leave());
    }

    pub fn query(&self) -> Result<Attributes> {
        self.context.check_present()?;
        self.engine().catch_up();
        Ok(self.lock().inner()?.attributes())
    }

    pub fn modify(&self, mask: Mask, change: &Attributes) -> Result<()> {
        let engine = self.engine();
        // Resolving and the broker may take time, so they come between a check and the change.
        self.check_modify(self.lock().inner()?, mask, change)?;
        if mask.contains(Mask::QKEY) && change.qkey >> 31 != 0 && !has_raw_network_access() {
            return Err(Error::ControlledQkey);
        }
        let (mut peer, mut source) = (None, None);
        if mask.contains(Mask::AV) && self.state() == QpState::Sqd {
            let is_same = self.lock().inner()?.qp.attributes().vector == change.vector;
            is_same.then_some(()).ok_or(Error::Unsupported("a new path for a connected QP"))?;
        } else if mask.contains(Mask::AV) {
            let device = self.context.device();
            let (path, held) = device.resolve(&change.vector, self.number.record.label)?;
            source = Some(held);
            peer = Some((path, engine.links.choose_way(&path, change.destination)?));
        }
        // A UD QP listens for anybody. If the port is taken it still hears this host, and the
        // first address handle for another says why that fails.
        let listens = self.config.qp_type == QpType::Ud && change.state == QpState::Rtr;
        if listens && mask.contains(Mask::STATE) && self.context.device().may_get_packets() {
            let _ = engine.links.udp.open_port();
        }
        let caught_up = engine.catch_up();
        let mut locked = self.lock();
        let inner = locked.inner()?;
        self.check_modify(inner, mask, change)?;
        inner.modify(&engine.links, (mask, change), peer, caught_up)?;
        if source.is_some() {
            *lock(&self.source) = source;
        }
        Ok(())
    }

    /// On a failed device a QP can only be put out of service. Its lock is held, so that it either
    /// sees the failure or is flushed by it.
    fn check_modify(&self, inner: &QpInner, mask: Mask, change: &Attributes) -> Result<()> {
        let is_teardown = matches!(change.state, QpState::Err | QpState::Reset);
        if !(mask.contains(Mask::STATE) && is_teardown) {
            self.context.check_working()?;
        }
        let after = inner.qp.check_modify(mask, change)?;
        if mask.intersects(Mask::MAX_QP_RD_ATOMIC | Mask::MAX_DEST_RD_ATOMIC) {
            faults::check(Limit::Reads, after.max_rd_atomic.max(after.max_dest_rd_atomic))?;
        }
        Ok(())
    }

    /// Posts the request, or returns false and leaves it to [`Self::sends`].
    #[inline(always)]
    pub fn send_express(&self, request: ExpressRequest) -> bool {
        let services = &self.engine().services;
        if faults::watch_posts() || !services.has_fast_paths() {
            std::hint::cold_path();
            return self.has_checked_express_lane()
                && request.target.is_none()
                && self.send_express_checked(request.wr_id, request.flags, request.sge);
        }
        let mut locked = self.lock();
        let Some(inner) = locked.0.as_deref_mut() else { return false };
        inner.post_express(services, request)
    }

    #[inline]
    fn has_checked_express_lane(&self) -> bool {
        self.engine().services.has_checked_express_lane()
            && self.single_thread.is_none()
            && !faults::watch_posts()
    }

    #[inline(never)]
    fn send_express_checked(&self, wr_id: u64, flags: SendFlags, sge: Sge) -> bool {
        let (services, mut locked) = (&self.engine().services, self.lock());
        let Ok(inner) = locked.inner() else { return false };
        // If it arrived in this process before its checksum was taken, it would pass for an answer.
        if inner.qp.attributes().destination.slot() == inner.qp.qpn().slot() {
            return false;
        }
        let (index, arrivals) = (inner.qp.next_send(), services.monitors().ownership.arrivals());
        let is_posted =
            inner.post_express(services, ExpressRequest { wr_id, target: None, flags, sge });
        if is_posted {
            let request = SendRequest { wr_id, flags, sges: &[sge], ..SendRequest::default() };
            inner.monitor_request(services, (index, &request), Some(arrivals), || 1);
        }
        is_posted
    }

    /// Posts a receive with one buffer, or returns false and leaves it to [`Self::receives`].
    #[inline(always)]
    pub fn receive_express(&self, wr_id: u64, sge: Sge) -> bool {
        (!faults::watch_posts() && self.engine().services.has_fast_paths()
            || self.has_checked_express_lane())
            && self
                .lock()
                .0
                .as_deref_mut()
                .is_some_and(|inner| inner.qp.post_receive_express(wr_id, sge))
    }

    pub fn retire(&self) {
        let (on_entry, context) = (self.shut_down().unwrap_or_default(), &self.context);
        context.events().wait_for_acks(self.cookie, || {
            let name = context.device().name_of(self.number.record.label);
            format!("{name} (in {on_entry} on entry, now in {})", QpState::Reset)
        });
    }

    /// Returns the state that the QP was in, unless it has been shut down before.
    fn shut_down(&self) -> Option<QpState> {
        let caught_up = self.engine().catch_up();
        let mut inner = self.lock().0.take()?;
        let state = inner.qp.state();
        inner.reset(&self.engine().services, caught_up);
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

struct Locked<'a>(Guard<'a, Option<Box<QpInner>>>);

impl Locked<'_> {
    #[inline]
    fn inner(&mut self) -> Result<&mut QpInner> {
        match self.0.as_deref_mut() {
            Some(inner) => Ok(inner),
            None => Err(Error::Null("the QP, which is being destroyed,")),
        }
    }
}
