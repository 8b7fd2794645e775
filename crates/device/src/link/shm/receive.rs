//! One peer's turn: handing its requests and its answers to the QPs that they are for.

use std::time::Instant;

use control::{ChaosKind, DeviceProfile, Interface, MulticastGroup};
use os::clock::{self, Ticks};
use progress::tuning::{TICKS_AWAITING_OFFER, UNPOLLED_WHEN_BEHIND, WAIT_FOR_RECEIVE};
use progress::{Budget, Work};
use queue::{Memory, Network, QpState, QpType, QueuePair};
use shm::{
    ConnHeader, Incoming, Link, RING_SLOTS, Receiver, TakenOffer, UdHeader, Urgency, WholeSend,
};
use wire::{Grh, Qpn};

use super::Connection;
use super::peers::RxRing;
use crate::link::groups::Groups;
use crate::link::interface::{LockedQp, QpPort, Qps, Then};
use crate::services::Services;

#[derive(Clone, Copy)]
pub(super) struct TurnKind {
    pub budget: Budget,
    pub urgency: Urgency,
    /// Whether a message may stay in the ring until there is a receive for it.
    pub may_wait: bool,
    pub awaits_offers: bool,
}

impl TurnKind {
    pub const WHOLE_RING: Self = Self {
        budget: Budget { requests: RING_SLOTS, receives: usize::MAX },
        urgency: Urgency::Now,
        may_wait: true,
        awaits_offers: false,
    };
    /// Leaves no message in the ring for lack of a receive.
    pub const WITHOUT_WAITING: Self = Self { may_wait: false, ..Self::WHOLE_RING };
}

pub(super) struct Turn<'a, Q> {
    services: &'a Services,
    groups: &'a Groups,
    qps: &'a Q,
    link: &'a Link,
    receiver: &'a mut Receiver,
    waits_for_receive: &'a mut Option<(Qpn, Instant)>,
    kind: TurnKind,
    work: Work,
    /// Whether results were taken, each of which frees a slot of our own ring.
    has_freed_slots: bool,
}

impl<'a, Q: Qps<Connection>> Turn<'a, Q> {
    #[inline(always)]
    pub fn run(
        services: &Services,
        groups: &Groups,
        qps: &Q,
        ring: &mut RxRing,
        kind: TurnKind,
    ) -> Work {
        match ring.receiver.has_work(&ring.link, kind.urgency) {
            true => Self::work_through(services, groups, qps, ring, kind),
            false => Work::NONE,
        }
    }

    #[inline(never)]
    fn work_through(
        services: &Services,
        groups: &Groups,
        qps: &Q,
        ring: &mut RxRing,
        mut kind: TurnKind,
    ) -> Work {
        (ring.was_used, ring.is_stopped) = (true, true);
        if services.netem.is_delaying() {
            let Some(requests) = delayed_requests_due(services, ring) else { return Work::NONE };
            kind.budget = Budget { requests, ..TurnKind::WHOLE_RING.budget };
        }
        let RxRing { link, receiver, waits_for_receive, is_stopped, .. } = ring;
        let (link, work) = (&**link, Work::NONE);
        let mut turn = Turn {
            services,
            groups,
            qps,
            link,
            receiver,
            waits_for_receive,
            kind,
            work,
            has_freed_slots: false,
        };
        *is_stopped = !turn.take_all();
        turn.receiver.finish(link, turn.has_freed_slots);
        if link.has_new_room(turn.has_freed_slots) {
            turn.use_room();
        }
        if let Some(qpn) = link.take_offer_news() {
            turn.work += qps.with(qpn, |_| Then::Transmit).unwrap_or_default();
        }
        if let Some(taken) = TakenOffer::take(link) {
            turn.take_offers(taken);
        }
        turn.work
    }

    /// Returns false if a request has to wait.
    #[inline(always)]
    fn take_all(&mut self) -> bool {
        loop {
            let next = if self.kind.budget.is_spent() {
                None
            } else {
                self.receiver.whole_send(self.link)
            };
            self.take_results();
            let Some(whole_send) = next else { return true };
            if !whole_send.is_some_and(|send| self.take_express(send)) {
                std::hint::cold_path();
                match self.take_any() {
                    Some(true) => {}
                    stopped => return stopped.is_none(),
                }
            } else if self.kind.budget.is_spent() {
                return true;
            }
        }
    }

    /// Takes `send` and those that follow it to the same QP, under one lock. Returns whether it has
    /// taken any.
    #[inline(always)]
    fn take_express(&mut self, mut send: WholeSend<'a>) -> bool {
        let Self { services, link, qps, .. } = *self;
        let (qpn, most) = (send.destination(), self.kind.budget.most_receives());
        let (mut taken, mut bytes) = (0, 0);
        qps.with(
            qpn,
            #[inline(always)]
            |LockedQp { qp, connection, results, .. }| {
                let Some(connection) = connection else { return Then::Nothing };
                loop {
                    let ring = (link, &mut *self.receiver);
                    let (memory, qp) = (&services.memory, (&mut *qp, results));
                    let then = match memory.is_monitored() {
                        true => connection.receive_express_checked(memory, qp, ring, send),
                        false => connection.receive_express(memory, qp, ring, &send, || ()),
                    };
                    let Some(then) = then else { return Then::Nothing };
                    (taken, bytes) = (taken + 1, bytes + send.size());
                    if taken == most || then != Then::Nothing {
                        return then;
                    }
                    match self.receiver.whole_send(link) {
                        Some(Some(next))
                            if next.destination() == qpn && !self.receiver.has_result(link) =>
                        {
                            send = next
                        }
                        _ => return Then::Nothing,
                    }
                }
            },
        );
        self.kind.budget.requests -= taken;
        self.kind.budget.receives -= taken as usize;
        self.work += Work::requests(taken) + Work::copy(bytes);
        taken > 0
    }

    /// The background thread also waits a moment for each next one, since its other duties take
    /// as long as a short copy.
    #[cold]
    #[inline(never)]
    fn take_offers(&mut self, first: TakenOffer) {
        let Self { services, link, qps, .. } = *self;
        let mut next = Some(first);
        while let Some(mut taken) = next.take() {
            qps.with(taken.offer.responder, |LockedQp { qp, connection, .. }| {
                connection.inspect(|it| it.on_offer(services, qp, link, &mut taken));
                Then::Nothing
            });
            self.work += Work::SYSTEM_CALL + Work::copy(taken.offer.len);
            drop(taken);
            let start = Ticks::now();
            while self.kind.awaits_offers
                && self.work < Work::TURN
                && next.is_none()
                && start.is_shortly_before(Ticks::now(), TICKS_AWAITING_OFFER)
                && !self.receiver.has_request_or_result(link)
            {
                next = TakenOffer::take(link);
            }
        }
    }

    #[cold]
    fn use_room(&mut self) {
        while let Some(qpn) = self.link.next_waiting() {
            self.work += Work::REQUEST + self.qps.with(qpn, |_| Then::Transmit).unwrap_or_default();
            if self.link.is_full_again() {
                break;
            }
        }
    }

    /// Takes at least all that were known at the start.
    #[inline(always)]
    fn take_results(&mut self) {
        let Self { services, link, qps, .. } = *self;
        for _ in 0..RING_SLOTS {
            if self.receiver.has_response(link) {
                std::hint::cold_path();
                let Some(()) = self.take_response() else { break };
            } else {
                let Some(run) = self.receiver.take_acknowledged(link) else { break };
                if let Some(run) = run {
                    let followed = qps.with(
                        run.qpn,
                        #[inline(always)]
                        |LockedQp { qp, connection, results, .. }| match connection {
                            Some(connection) => {
                                connection.on_acknowledged(services, (qp, results), link, run)
                            }
                            None => Then::Nothing,
                        },
                    );
                    self.work += followed.unwrap_or_default();
                }
            }
            (self.has_freed_slots, self.work) = (true, self.work + Work::REQUEST);
        }
    }

    #[inline(never)]
    fn take_response(&mut self) -> Option<()> {
        let Self { services, link, qps, .. } = *self;
        self.receiver.take_response(link, |result| {
            let followed = qps.with(result.qpn, |LockedQp { qp, connection, .. }| {
                connection
                    .map_or(Then::Nothing, |it| it.on_result(&services.memory, qp, link, result))
            });
            self.work +=
                Work::copy(queue::Inbound::size(&result.payload)) + followed.unwrap_or_default();
        })
    }

    /// Takes requests of any kind, if there is room to answer them. `None` if none can be taken,
    /// and false if one has to wait for a receive.
    #[inline(never)]
    fn take_any(&mut self) -> Option<bool> {
        let request = self.receiver.request(self.link)?;
        self.take_results();
        let mut is_flowing = true;
        let found = self.qps.with(request.destination(), |locked| {
            is_flowing = self.take_run(locked, request);
            self.services.memory.finish_writes();
            // The peer hears of its requests before our application does.
            self.receiver.acknowledge(self.link);
            Then::DeliverCompletions
        });
        if found.is_none() {
            self.take_multicast(&request);
            let why = || "does not exist; it has been destroyed, or dest_qp_num is wrong".into();
            self.drop_request(&request, |_| why());
            self.pass(&request);
            self.receiver.acknowledge(self.link);
        }
        Some(is_flowing)
    }

    /// Takes `request` and those that follow it to the same QP, under one lock and with one
    /// acknowledgement. Returns false if one has to wait.
    #[inline(always)]
    fn take_run(&mut self, locked: LockedQp<Connection>, mut request: Incoming<'a>) -> bool {
        let LockedQp { qp, mut connection, port, .. } = locked;
        loop {
            if self.must_wait(qp, &request) {
                return false;
            }
            let completions = qp.cqes.len();
            match request.conn_header() {
                None => receive_datagram(self.services, qp, port, &request),
                Some(from) => {
                    let ring = (self.link, &mut *self.receiver);
                    let answer = |it: &mut Connection| {
                        it.on_request(self.services, (qp, port), ring, (&request, &from))
                    };
                    if !connection.as_deref_mut().is_some_and(answer) {
                        self.drop_request(&request, |from| {
                            drop_reason(qp, connection.as_deref(), port, (from, &request))
                        });
                    }
                }
            }
            self.pass(&request);
            let budget = &mut self.kind.budget;
            budget.receives = budget.receives.saturating_sub(qp.cqes.len() - completions);
            // The sender of long fragments is waiting to hear of each, but only what is unacknowledged
            // can be overtaken.
            let may_reorder = || self.services.monitors().chaos.has(ChaosKind::RelaxedOrder);
            if budget.is_spent() || request.is_long() && !may_reorder() {
                return true;
            }
            match self.receiver.request(self.link) {
                Some(next)
                    if next.destination() == qp.qpn() && !self.receiver.has_result(self.link) =>
                {
                    request = next
                }
                _ => return true,
            }
        }
    }

    #[inline(always)]
    fn pass(&mut self, request: &Incoming) {
        self.receiver.pass_request(request);
        self.kind.budget.requests -= 1;
        self.work += Work::REQUEST + Work::copy(request.bytes_to_move());
    }

    /// With a NIC, a receiver would not have lost its core to the sender or to our own thread. So a
    /// message waits for an application that is merely behind, as long as no other QP's request is
    /// behind it in the ring, and no RNR NAK could have failed it.
    #[inline(always)]
    fn must_wait(&mut self, qp: &QueuePair, request: &Incoming) -> bool {
        let could_fail = qp.config().qp_type.is_reliable() && !request.retries_for_ever();
        if could_fail || !request.takes_receive() {
            return false;
        }
        if qp.receives_exhausted_by().is_none_or(|unpolled| unpolled < UNPOLLED_WHEN_BEHIND) {
            *self.waits_for_receive = None;
            return false;
        }
        self.waits_for_receive.take_if(|(waiter, _)| *waiter != qp.qpn());
        let (_, since) = self.waits_for_receive.get_or_insert_with(|| (qp.qpn(), clock::now()));
        self.kind.may_wait
            && clock::now() - *since < WAIT_FOR_RECEIVE
            && self.receiver.all_are_for(self.link, qp.qpn())
    }

    #[cold]
    fn drop_request(&mut self, request: &Incoming, why: impl FnOnce(&ConnHeader) -> String) {
        if let Some(from) = request.conn_header().filter(|from| from.reliable) {
            let (qpn, pid, why) = (from.destination, std::process::id(), why(&from));
            let why = format_args!("the peer, qp {qpn} of pid {pid}, {why}");
            self.receiver
                .responses(self.link, &from)
                .drop_request(&request.request(from.mtu).0, why);
        }
    }

    fn take_multicast(&mut self, request: &Incoming) {
        if request.destination() != Qpn::MULTICAST || request.conn_header().is_some() {
            return;
        }
        let UdHeader { interface, grh, .. } = request.datagram().0;
        let Some(Grh { destination: gid, .. }) = Grh::decode(&grh) else { return };
        for qpn in &*self.groups.attached_to(MulticastGroup { interface, gid }) {
            self.qps.with(*qpn, |locked| {
                receive_datagram(self.services, locked.qp, locked.port, request);
                Then::DeliverCompletions
            });
        }
    }
}

/// How many requests have waited out the injected delay. `None` if nothing has become due.
#[cold]
fn delayed_requests_due(
    services: &Services,
    RxRing { link, receiver, due, .. }: &mut RxRing,
) -> Option<u32> {
    let (now, (written, passed)) = (clock::now(), receiver.request_counts(link));
    if due.back().is_none_or(|(_, count)| *count != written) {
        due.push_back((now + services.netem.delay(), written));
    }
    // Nobody looks at a closed link again.
    let is_due = |(time, _): &mut (Instant, u32)| *time <= now || link.is_closed();
    let (_, end) = std::iter::from_fn(|| due.pop_front_if(is_due)).last()?;
    receiver.has_work(link, Urgency::Now);
    Some((end.wrapping_sub(passed) as i32).clamp(0, RING_SLOTS as i32) as u32)
}

#[inline(never)]
fn receive_datagram(services: &Services, qp: &mut QueuePair, port: &QpPort, incoming: &Incoming) {
    let (UdHeader { interface, qkey, mut origin, last_packet, grh }, payload) = incoming.datagram();
    if services.settings.profile == DeviceProfile::Infiniband
        && let Some(Grh { source, hop_limit, .. }) = Grh::decode(&grh)
    {
        let lid = services.host.get().owner(source).map_or(0, Interface::lid);
        origin.network = Network::Infiniband { lid, has_grh: hop_limit != 0 };
    }
    let is_partitioned = |grh: Grh| services.host.is_partitioned(interface, grh.source);
    let is_lost = services.host.has_partitions() && Grh::decode(&grh).is_some_and(is_partitioned);
    if interface == port.interface && port.is_up() && !is_lost {
        qp.receive_datagram(&grh, &payload, qkey, origin, last_packet, &services.memory);
    }
}

/// Why a QP has left a request unanswered, for the requester to tell its user.
fn drop_reason(
    qp: &QueuePair,
    connection: Option<&Connection>,
    port: &QpPort,
    (from, request): (&ConnHeader, &Incoming),
) -> String {
    let (state, qp_type) = (qp.state(), qp.config().qp_type);
    let (peer, vector) = (qp.attributes().destination, qp.attributes().vector);
    let same_kind = qp_type == if from.xrc { QpType::XrcRecv } else { QpType::Rc };
    match connection.and_then(|it| it.drop_reason(from)) {
        _ if !same_kind => format!("is of type {qp_type}; check dest_qp_num"),
        _ if state == QpState::Err => "is in ERR; its own first error has the cause".into(),
        _ if !state.receives() => format!("is in {state}; let it reach RTR before sending"),
        _ if !port.is_up() => "is on a port that is down".into(),
        _ if peer != from.source => format!("is connected to qp {peer}; check its dest_qp_num"),
        _ if !port.carries(from.mtu, request.bytes_to_move()) => {
            format!("is on a port that carries only {} bytes; lower path_mtu", port.mtu.bytes())
        }
        Some(reason) => reason.into(),
        None => format!(
            "uses other GIDs (its sgid_index is {}, and its dgid {}); each end's dgid must be the GID \
             at the other's sgid_index",
            vector.source_index, vector.destination
        ),
    }
}
