//! All that a QP's lock protects: its queues, its transport, and where their results go.

use std::sync::Arc;
use std::time::Instant;

use queue::{Attributes, Mask, Path, QpState, QpType, QueuePair};
use shm::Link;
use transport::{Requester, Responder};
use wire::Mtu;

use super::local::{Datagrams, Route};
use crate::cq::Outlet;
use crate::engine::{Alarm, Engine};
use crate::events::EventQueue;
use crate::{AsyncEvent, Context, Cookie, Result};

pub(crate) struct Live {
    pub qp: QueuePair,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
    /// The way to the peer of a connected QP, from RTR on.
    pub(super) route: Option<Route>,
    /// Whether the QP is among those that wait for room on a link.
    pub(super) waiting: bool,
    /// The deadline that the engine's timers hold for this QP.
    alarm: Option<Instant>,
    /// By [`queue::Side`].
    outlets: [Outlet; 2],
    events: Arc<EventQueue<AsyncEvent>>,
    cookie: Cookie,
    pub(super) interface: u32,
    port_mtu: Mtu,
}

impl Live {
    pub(super) fn new(
        qp: QueuePair,
        outlets: [Outlet; 2],
        context: &Context,
        cookie: Cookie,
    ) -> Result<Self> {
        Ok(Self {
            qp,
            requester: Requester::default(),
            responder: Responder::default(),
            route: None,
            waiting: false,
            alarm: None,
            outlets,
            events: context.events.clone(),
            cookie,
            interface: context.device().interface(),
            port_mtu: context.device().port()?.mtu,
        })
    }

    pub(super) fn attributes(&self) -> Attributes {
        let mut attributes = *self.qp.attributes();
        attributes.current_state = attributes.state;
        if self.route.is_some() {
            attributes.rq_psn = self.responder.expected_psn();
            attributes.sq_psn = self.requester.next_psn();
        }
        attributes
    }

    /// `peer` comes with an address vector. Its link is `None` if no process has the peer's QPN.
    pub(super) fn modify(
        &mut self,
        engine: &Engine,
        mask: Mask,
        change: &Attributes,
        peer: Option<(Path, Option<Arc<Link>>)>,
    ) -> Result<()> {
        let before = self.qp.state();
        self.qp.modify(mask, change)?;
        // The rights may have changed. The peer's next request through the ring renews its grant.
        self.revoke(engine);
        if let Some((path, link)) = peer {
            self.route = Some(Route::new(engine, &self.qp, &path, link));
            self.responder = Responder::new(&self.qp);
        }
        match (before, self.qp.state()) {
            (_, QpState::Reset) => self.reset(engine),
            (QpState::Rtr, QpState::Rts) => self.requester = Requester::new(&self.qp),
            _ => {}
        }
        self.settle(engine);
        Ok(())
    }

    pub(super) fn reset(&mut self, engine: &Engine) {
        self.revoke(engine);
        self.qp.reset();
        (self.requester, self.responder, self.route) = Default::default();
        self.set_alarm(engine, None);
        self.outlets.iter().for_each(Outlet::purge);
    }

    fn revoke(&mut self, engine: &Engine) {
        if let Some(route) = &mut self.route {
            route.revoke(engine);
        }
    }

    /// Transmits what can be transmitted, and delivers what has finished.
    #[inline]
    pub fn advance(&mut self, engine: &Engine) {
        if let Some(route) = &self.route {
            route.transmit(engine, &mut self.qp, &mut self.requester, &mut self.waiting);
        } else if self.qp.config().qp_type == QpType::Ud {
            let mut links = Datagrams { engine, waiting: &mut self.waiting };
            transport::send_datagrams(&mut self.qp, self.port_mtu, &mut links, engine);
        }
        self.settle(engine);
    }

    pub fn on_timer(&mut self, engine: &Engine, now: Instant) {
        self.alarm.take_if(|alarm| *alarm <= now);
        self.requester.on_timer(&mut self.qp, now);
        self.advance(engine);
    }

    /// Makes what the QP has done visible. Every change to it ends with this.
    #[inline]
    pub fn settle(&mut self, engine: &Engine) {
        loop {
            // A flush hands buffers back, so the peer must be out of them first.
            if self.qp.state() == QpState::Err {
                self.revoke(engine);
            }
            let mut delivered = true;
            for run in self.qp.outcomes.chunk_by(|one, next| one.side == next.side) {
                delivered &= self.outlets[run[0].side as usize].deliver(run);
            }
            self.qp.outcomes.clear();
            if delivered {
                break;
            }
            self.qp.fail_fatally();
        }
        if !self.qp.events.is_empty() {
            for event in self.qp.events.drain(..) {
                self.events.push(self.cookie, AsyncEvent::Qp(event));
            }
        }
        // An alarm that comes too early is cheaper than moving it.
        if let Some(deadline) = self.requester.deadline()
            && self.alarm.is_none_or(|alarm| deadline < alarm)
        {
            self.set_alarm(engine, Some(deadline));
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
