//! All that a QP's lock protects: its queues, its transport, and where their results go.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use queue::{Attributes, Mask, Path, QpState, QpType, QueuePair};
use transport::{Requester, Responder};
use wire::{Mtu, Slot};

use super::datagrams::Datagrams;
use super::gauge::Counts;
use super::late::Held;
use super::local::LocalRoute;
use super::roce::WireRoute;
use super::stream::Stream;
use super::upkeep::Void;
use crate::cq::Outlet;
use crate::engine::{Alarm, Engine, Way};
use crate::records::Record;
use crate::{AsyncEvent, Context, Cookie, Result};

/// The way to the peer of a connected QP, from RTR on.
pub(super) enum Route {
    None,
    Local(Box<LocalRoute>),
    Wire(Box<WireRoute>),
}

impl Route {
    pub(super) fn transport(&mut self) -> Option<(&mut Requester, &Responder)> {
        match self {
            Self::None => None,
            Self::Local(route) => Some((&mut route.requester, &route.responder)),
            Self::Wire(route) => {
                Some((&mut route.connection.requester, &route.connection.responder))
            }
        }
    }
}

pub(crate) struct Live {
    pub qp: QueuePair,
    pub(super) route: Route,
    datagrams: Datagrams,
    pub(super) stream: Stream,
    /// The local link on which the QP is among those that wait for room.
    pub(super) waiting: Option<Slot>,
    /// Since when arriving messages have waited for the application to catch up.
    pub(super) behind_since: Option<Instant>,
    pub(super) held: VecDeque<Held>,
    /// The deadline that the engine's timers hold for this QP.
    alarm: Option<Instant>,
    /// By [`queue::Side`]. An XRC QP lacks one or both.
    pub(super) outlets: [Option<Outlet>; 2],
    pub(super) context: Context,
    cookie: Cookie,
    pub(super) interface: u32,
    pub(super) port_mtu: Mtu,
    pub(super) port_up: bool,
    pub(super) counts: Counts,
    pub(super) record: Arc<Record>,
    /// The state that the record shows.
    pub(super) recorded: QpState,
}

impl Live {
    pub(super) fn new(
        qp: QueuePair,
        outlets: [Option<Outlet>; 2],
        context: &Context,
        cookie: Cookie,
        record: Arc<Record>,
    ) -> Result<Self> {
        Ok(Self {
            qp,
            route: Route::None,
            datagrams: Datagrams::default(),
            stream: Stream::default(),
            waiting: None,
            behind_since: None,
            held: VecDeque::new(),
            alarm: None,
            outlets,
            context: context.clone(),
            cookie,
            interface: context.device().interface(),
            port_mtu: context.device().port()?.mtu,
            port_up: true,
            counts: Counts::new(context.device())?,
            record,
            recorded: QpState::Reset,
        })
    }

    pub(super) fn attributes(&mut self) -> Attributes {
        let mut attributes = *self.qp.attributes();
        attributes.current_state = attributes.state;
        if let Some((requester, responder)) = self.route.transport() {
            (attributes.sq_psn, attributes.rq_psn) =
                (requester.next_psn(), responder.expected_psn());
        }
        attributes
    }

    /// `peer` comes with an address vector.
    pub(super) fn modify(
        &mut self,
        engine: &Engine,
        mask: Mask,
        change: &Attributes,
        peer: Option<(Path, Way)>,
    ) -> Result<()> {
        let before = self.qp.state();
        if self.qp.check_modify(mask, change)?.state == QpState::Reset {
            self.reset(engine);
            return Ok(());
        }
        self.qp.modify(mask, change)?;
        // The rights may have changed. The peer's next request through the ring renews its grant.
        self.revoke(engine);
        match peer {
            Some((path, Way::Local(link))) => {
                self.route = Route::Local(Box::new(LocalRoute::new(engine, &self.qp, &path, link)));
            }
            Some((path, Way::Wire(outlet))) => {
                self.route = Route::Wire(Box::new(WireRoute::new(engine, &self.qp, &path, outlet)));
            }
            None => {}
        }
        if !self.port_up {
            self.connect_route(engine);
        }
        if (before, self.qp.state()) == (QpState::Rtr, QpState::Rts)
            && let Some((requester, _)) = self.route.transport()
        {
            *requester = Requester::new(&self.qp);
        }
        self.advance(engine);
        Ok(())
    }

    pub(super) fn reset(&mut self, engine: &Engine) {
        self.revoke(engine);
        if let Route::Wire(mut route) = std::mem::replace(&mut self.route, Route::None) {
            route.act(engine, &mut self.qp, |connection, _, world| connection.leave(world.window));
            self.settle(engine);
        }
        self.qp.reset();
        (self.datagrams, self.waiting, self.behind_since) = Default::default();
        self.set_alarm(engine, None);
        self.outlets.iter().flatten().for_each(Outlet::purge);
    }

    pub fn revoke(&mut self, engine: &Engine) {
        if let Route::Local(route) = &mut self.route {
            route.revoke(engine);
        }
    }

    /// Transmits what can be transmitted, and delivers what has finished.
    #[inline]
    pub fn advance(&mut self, engine: &Engine) {
        let qp = &mut self.qp;
        match &mut self.route {
            Route::Local(route) => route.transmit(engine, qp, &mut self.waiting, &self.stream),
            Route::Wire(route) => {
                route.act(engine, qp, |connection, qp, world| connection.transmit(qp, world))
            }
            Route::None if qp.config().qp_type == QpType::Ud && !self.port_up => {
                self.datagrams.resumption = None;
                transport::send_datagrams(qp, self.port_mtu, &mut Void, engine);
            }
            Route::None if qp.config().qp_type == QpType::Ud => {
                self.datagrams.transmit(engine, qp, self.port_mtu, &mut self.waiting);
            }
            Route::None => {}
        }
        self.settle(engine);
    }

    pub fn on_timer(&mut self, engine: &Engine, now: Instant) {
        self.alarm.take_if(|alarm| *alarm <= now);
        let qp = &mut self.qp;
        match &mut self.route {
            Route::Local(route) => route.requester.on_timer(qp, now),
            Route::Wire(route) => {
                if route.connection.deadline().is_some_and(|deadline| deadline <= now) {
                    route.act(engine, qp, |connection, qp, world| connection.on_timer(qp, world));
                }
                return self.settle(engine);
            }
            Route::None => {}
        }
        self.advance(engine);
    }

    #[inline(always)]
    fn deadline(&self) -> Option<Instant> {
        match &self.route {
            Route::None => self.datagrams.resumption,
            Route::Local(route) => route.requester.deadline(),
            Route::Wire(route) => route.connection.deadline(),
        }
    }

    /// Makes what the QP has done visible. Every change to it ends with this.
    #[inline(always)]
    pub fn settle(&mut self, engine: &Engine) {
        let qp = &self.qp;
        self.counts.note_all(qp);
        let has_news = !(qp.outcomes.is_empty() && qp.events.is_empty() && qp.failures.is_empty());
        if has_news || qp.state() > QpState::Rts {
            self.deliver(engine);
        }
        // An alarm that comes too early is cheaper than moving it.
        if let Some(deadline) = self.deadline()
            && self.alarm.is_none_or(|alarm| deadline < alarm)
        {
            self.set_alarm(engine, Some(deadline));
        }
    }

    fn deliver(&mut self, engine: &Engine) {
        // The reason comes first, since the application may exit as soon as it sees the error.
        if !self.qp.failures.is_empty() {
            self.explain_failures(engine);
        }
        if self.qp.attributes().draining
            && self.route.transport().is_none_or(|(it, _)| it.is_idle())
        {
            self.qp.note_idle();
        }
        loop {
            // A flush hands buffers back, so the peer must be out of them first.
            if matches!(self.qp.state(), QpState::Sqe | QpState::Err) {
                self.revoke(engine);
                self.record_failure();
            }
            let mut delivered = true;
            for run in self.qp.outcomes.chunk_by(|one, next| one.side == next.side) {
                delivered &= match &self.outlets[run[0].side as usize] {
                    Some(outlet) => outlet.deliver(run),
                    None => {
                        let served = self.qp.served.drain(..).zip(run);
                        served.fold(true, |whole, (srq, outcome)| whole & srq.deliver(outcome))
                    }
                };
            }
            self.qp.outcomes.clear();
            if delivered {
                break;
            }
            self.fail_fatally(engine);
        }
        if !self.qp.events.is_empty() {
            for event in self.qp.events.drain(..) {
                self.context.events().push(self.cookie, AsyncEvent::Qp(event));
            }
        }
    }

    #[cold]
    pub(super) fn on_broken_cq(&mut self, engine: &Engine) {
        self.fail_fatally(engine);
        self.settle(engine);
    }

    fn fail_fatally(&mut self, engine: &Engine) {
        self.qp.fail_fatally();
        self.counts.note_all(&self.qp);
        if let Route::Wire(route) = &mut self.route {
            route.act(engine, &mut self.qp, |connection, _, world| connection.leave(world.window));
        }
    }

    #[cold]
    fn set_alarm(&mut self, engine: &Engine, deadline: Option<Instant>) {
        let alarm = Alarm::Qp(self.qp.qpn());
        if let Some(earlier) = std::mem::replace(&mut self.alarm, deadline) {
            engine.timers.cancel(earlier, alarm);
        }
        if let Some(deadline) = deadline {
            engine.timers.schedule(deadline, alarm);
        }
    }
}
