//! All that a QP's lock protects: its queues, its link, and where their results go.

use std::time::Instant;

use control::stats::{QpStats, Unfinished};
use os::clock::Ticks;
use progress::Work;
use progress::tuning::SHORT_WRITE;
use queue::{
    Attributes, ExpressRequest, Mask, Path, QpState, QpType, QueuePair, SendRequest, Side, SqIndex,
};
use transport::Requester;

use super::explain::Explainer;
use super::monitored::Monitored;
use super::record::QpRecord;
use crate::Result;
use crate::completions::{Results, counters};
use crate::host::Port;
use crate::link::{
    Connection, Datagrams, InRoute, Links, LockedQp, QpPort, Route, Stream, Then, Way, shm,
};
use crate::monitor::Held;
use crate::schedule::{Alarm, CaughtUp, count_post};
use crate::services::Services;

pub(crate) struct QpInner {
    pub qp: QueuePair,
    /// From RTR on, unless it is a UD QP.
    route: Option<Route>,
    datagrams: Datagrams,
    stream: Stream,
    pub port: QpPort,
    pub results: Results,
    /// From when the monitors first meet the QP.
    monitored: Option<Box<Monitored>>,
    record: QpRecord,
    /// The deadline that the timers hold for this QP.
    alarm: Option<Instant>,
}

impl QpInner {
    pub fn new(qp: QueuePair, port: QpPort, results: Results, record: QpRecord) -> Self {
        let (route, datagrams, stream, monitored, alarm) = Default::default();
        Self { qp, route, datagrams, stream, port, results, monitored, record, alarm }
    }

    pub fn attributes(&mut self) -> Attributes {
        let mut attributes = *self.qp.attributes();
        attributes.current_state = attributes.state;
        if let Some((requester, responder)) = self.route.as_mut().map(Route::transport) {
            (attributes.sq_psn, attributes.rq_psn) =
                (requester.next_psn(), responder.expected_psn());
        }
        attributes
    }

    pub fn stats(&mut self) -> QpStats {
        let (attributes, depths) = (self.attributes(), self.qp.depths());
        let oldest = self.qp.send(self.qp.oldest_send()).copied();
        let is_too_long = oldest.is_some_and(|it| !self.port.carries(attributes.mtu, it.len));
        QpStats {
            sq_psn: attributes.sq_psn.get(),
            rq_psn: attributes.rq_psn.get(),
            unfinished_sends: depths.unfinished_sends,
            unreported_sends: depths.unreported_sends,
            posted_receives: depths.posted_receives,
            oldest: oldest.map(|send| Unfinished {
                wr_id: send.wr_id,
                operation: send.operation.opcode().to_string().as_str().into(),
                len: send.len,
            }),
            awaits_receive: self.route.as_mut().is_some_and(|it| it.transport().0.awaits_receive()),
            exceeded_mtu: is_too_long.then(|| self.port.mtu.bytes()),
            port_up: self.port.is_active,
            partitioned: self.port.is_partitioned,
            counters: counters(&self.qp),
        }
    }

    /// `peer` comes with an address vector.
    pub fn modify(
        &mut self,
        links: &Links,
        (mask, change): (Mask, &Attributes),
        peer: Option<(Path, Way)>,
        caught_up: CaughtUp,
    ) -> Result<()> {
        let before = self.qp.state();
        if self.qp.check_modify(mask, change)?.state == QpState::Reset {
            self.reset(&links.services, caught_up);
            return Ok(());
        }
        self.qp.modify(mask, change)?;
        // The rights may have changed. The peer's next request through the ring renews its grant.
        self.revoke();
        if let Some((path, way)) = peer {
            self.route = Some(links.connect(&self.qp, &path, way));
            self.follow_partitions(links);
        }
        if let Some(route) = &mut self.route {
            route.on_modified(&self.qp);
            if !self.port.is_up() {
                links.follow_port(route, &self.qp, false);
            }
            if (before, self.qp.state()) == (QpState::Rtr, QpState::Rts) {
                *route.transport().0 = Requester::new(&self.qp);
            }
        }
        self.transmit(links);
        self.update_record(&links.services);
        Ok(())
    }

    pub fn reset(&mut self, services: &Services, _: CaughtUp) {
        if let Some(mut route) = self.route.take() {
            route.close(services, &mut self.qp);
            self.deliver_completions(services);
        }
        self.release_completions(services);
        let never_to_come = [self.qp.unfinished_signaled_sends(), 0];
        self.qp.reset();
        if self.monitored.is_some() || services.monitors().is_on() {
            let (monitored, qp) = self.monitored();
            monitored.on_reset(services);
            monitored.before_delivery(services, qp);
        }
        self.datagrams = Datagrams::default();
        self.set_alarm(services, None);
        for side in [Side::Send, Side::Receive].map(|side| side as usize) {
            self.results.producers[side]
                .as_ref()
                .inspect(|it| it.purge(self.qp.qpn(), never_to_come[side]));
        }
        self.update_record(services);
    }

    pub fn revoke(&mut self) {
        self.route.iter_mut().for_each(Route::revoke);
    }

    pub fn follow_port(&mut self, links: &Links, port: Port) {
        if std::mem::replace(&mut self.port.mtu, port.mtu) > port.mtu {
            // The path may no longer fit, which a fast path would not notice.
            self.revoke();
        }
        let was_up = self.port.is_up();
        (self.port.link_mtu, self.port.is_active) = (port.link_mtu, port.active);
        self.follow_partitions(links);
        let is_up = self.port.is_up();
        if is_up != was_up {
            self.route.iter_mut().for_each(|route| links.follow_port(route, &self.qp, is_up));
            self.transmit(links);
        }
    }

    /// Without a peer, only a partition from all counts.
    fn follow_partitions(&mut self, links: &Links) {
        let host = &links.services.host;
        let peer = || host.peer_of(self.qp.qpn(), self.qp.attributes().vector.destination);
        self.port.is_partitioned =
            host.has_partitions() && host.is_partitioned(self.port.interface, peer());
    }

    /// Flushes as any other error does, but the device's event stands for the QP's.
    pub fn fail_with_device(&mut self, links: &Links) {
        let error = Attributes { state: QpState::Err, ..Attributes::default() };
        // This is refused only in RESET, where there is nothing to flush.
        if self.qp.modify(Mask::STATE, &error).is_ok() {
            self.qp.events.clear();
            self.transmit(links);
        }
    }

    /// Returns whether the request was posted.
    #[inline(always)]
    pub fn post_express(&mut self, services: &Services, request: ExpressRequest) -> bool {
        let Some(connection) = self.route.as_mut().and_then(shm::Connection::of) else {
            return false;
        };
        let len = request.sge.len;
        // Any other WRITE is copied directly.
        if request.target.is_some()
            && !(len <= SHORT_WRITE && self.stream.continue_in_ring(&self.qp))
        {
            return false;
        }
        let is_posted = connection.post_express(&services.memory, &mut self.qp, request);
        count_post(Work::REQUEST + Work::copy(len));
        is_posted
    }

    /// For the end of any other post.
    #[inline]
    pub fn transmit_posted(&mut self, links: &Links, called: Ticks) {
        self.stream.begin_post(&self.qp, called);
        let may_defer = |route: &Route| {
            route.may_defer(&self.qp, &self.stream) && links.services.has_fast_paths()
        };
        let work = if self.route.as_ref().is_some_and(may_defer) {
            Work::NONE
        } else {
            self.transmit(links)
        };
        count_post(Work::REQUEST + work);
        self.stream.end_post();
    }

    /// Sends for one turn, and delivers what has finished.
    #[inline]
    pub fn transmit(&mut self, links: &Links) -> Work {
        let work = match &mut self.route {
            Some(route) => route.transmit(&links.services, &mut self.qp, &self.stream),
            None if self.qp.config().qp_type == QpType::Ud => {
                self.datagrams.transmit(links, &mut self.qp, &self.port)
            }
            None => Work::NONE,
        };
        self.deliver_completions(&links.services);
        work
    }

    /// An alarm is not moved when its deadline is, so it often comes early.
    pub fn is_due(&self, now: Instant) -> bool {
        self.deadline().is_some_and(|deadline| deadline <= now)
    }

    pub fn on_timer(&mut self, links: &Links, now: Instant) {
        self.alarm.take_if(|alarm| *alarm <= now);
        if self.is_due(now) {
            self.route
                .iter_mut()
                .for_each(|route| route.on_timer(&links.services, &mut self.qp, now));
            self.transmit(links);
        }
        self.deliver_completions(&links.services);
    }

    /// Lends the QP to a link, and then does what that asks for.
    #[inline(always)]
    pub(super) fn lend<C: InRoute>(
        &mut self,
        links: &Links,
        work: impl FnOnce(LockedQp<C>) -> Then,
    ) -> Work {
        let connection = self.route.as_mut().and_then(C::of);
        match work(LockedQp {
            qp: &mut self.qp,
            connection,
            port: &self.port,
            results: &self.results,
        }) {
            Then::Nothing => {}
            Then::DeliverCompletions => self.deliver_completions(&links.services),
            Then::Transmit => return self.transmit(links),
            Then::Fail => {
                self.fail_fatally(&links.services);
                self.deliver_completions(&links.services);
            }
        }
        Work::NONE
    }

    #[inline(always)]
    fn deadline(&self) -> Option<Instant> {
        self.route.as_ref().map_or(self.datagrams.deadline(), Route::deadline)
    }

    /// Makes what the QP has done visible, and sets its timer. Every change to it ends with this.
    #[inline(always)]
    pub fn deliver_completions(&mut self, services: &Services) {
        if services.monitors().watch_deliveries() {
            let (monitored, qp) = self.monitored();
            monitored.before_delivery(services, qp);
        }
        let qp = &self.qp;
        self.results.counts.note_all(qp);
        let has_news = !(qp.cqes.is_empty() && qp.events.is_empty() && qp.failures.is_empty());
        if has_news || qp.state() > QpState::Rts {
            self.deliver_news(services);
        }
        // An alarm that comes too early is cheaper than moving it, unless QPs take turns. The
        // background thread would then take each one's lock after each turn, and hold up the sender.
        let deadline = self.deadline();
        if deadline.is_some_and(|deadline| self.alarm.is_none_or(|alarm| deadline < alarm))
            || self.route.as_ref().is_some_and(Route::takes_turns) && deadline != self.alarm
        {
            self.set_alarm(services, deadline);
        }
    }

    fn deliver_news(&mut self, services: &Services) {
        // The reason comes first, since the application may exit as soon as it sees the error.
        if !self.qp.failures.is_empty() {
            let failures = std::mem::take(&mut self.qp.failures);
            failures.into_iter().for_each(|failure| self.explainer(services).report(failure));
        }
        if self.qp.attributes().draining
            && self.route.as_mut().is_none_or(|it| it.transport().0.is_idle())
        {
            self.qp.note_idle();
        }
        loop {
            // A flush hands buffers back, so the peer must be out of them first.
            if matches!(self.qp.state(), QpState::Sqe | QpState::Err) {
                self.revoke();
                if self.record.state != self.qp.state() {
                    services.monitors().ownership.forget(self.qp.qpn());
                    self.update_record(services);
                }
            }
            if self.results.deliver_completions(&mut self.qp) {
                break;
            }
            self.fail_fatally(services);
        }
        if !self.qp.events.is_empty() {
            self.results.deliver_events(&mut self.qp);
        }
    }

    #[inline(never)]
    fn monitored(&mut self) -> (&mut Monitored, &mut QueuePair) {
        let new = || Monitored::new(&self.qp, self.record.device.clone());
        (self.monitored.get_or_insert_with(new), &mut self.qp)
    }

    /// Shows the monitors the request at `index`, which has just been posted.
    pub fn monitor_request(
        &mut self,
        services: &Services,
        posted: (SqIndex, &SendRequest),
        arrivals: Option<u64>,
        count_qps: impl Fn() -> u32,
    ) {
        let (monitored, qp) = self.monitored();
        monitored.on_posted(services, qp, posted, arrivals, count_qps);
    }

    /// Ends a hold of chaos.
    pub fn release(&mut self, links: &Links, held: Held) {
        match held {
            Held::Completions => self.release_completions(&links.services),
            Held::Request(index, _) => {
                links.services.monitors().ownership.on_let_go(self.qp.qpn());
                self.qp.hold_send(index, false);
                self.transmit(links);
            }
        }
    }

    fn release_completions(&mut self, services: &Services) {
        if let Some(monitored) = &mut self.monitored {
            monitored.release_completions(&mut self.qp);
            self.deliver_news(services);
        }
    }

    fn explainer<'a>(&'a self, services: &'a Services) -> Explainer<'a> {
        Explainer {
            services,
            qp: &self.qp,
            route: self.route.as_ref(),
            port: &self.port,
            device: &self.record.device,
            monitored: self.monitored.as_deref(),
        }
    }

    #[cold]
    fn fail_fatally(&mut self, services: &Services) {
        self.qp.fail_fatally();
        self.route.iter_mut().for_each(|route| route.close(services, &mut self.qp));
    }

    fn update_record(&mut self, services: &Services) {
        self.record.update(&services.host, &self.qp, self.route.as_ref());
    }

    #[cold]
    fn set_alarm(&mut self, services: &Services, deadline: Option<Instant>) {
        let alarm = Alarm::Qp(self.qp.qpn());
        if let Some(earlier) = std::mem::replace(&mut self.alarm, deadline) {
            services.timers.cancel(earlier, alarm);
        }
        if let Some(deadline) = deadline {
            services.timers.schedule(deadline, alarm);
        }
    }
}
