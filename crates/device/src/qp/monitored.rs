//! One QP's part in `--strict`, `--chaos` and `--trace`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use control::trace::{Track, What};
use control::{ChaosKind, Name};
use os::clock;
use os::stack::Stack;
use os::thread::Tid;
use queue::{
    Cqe, Operation, QpState, QpType, QueuePair, SendFlags, SendRequest, SendWqe, Side, SqIndex,
};

use crate::monitor::{Held, Hold, Monitors, Posted, Poster, ReceiveQueueId};
use crate::services::Services;

pub(crate) struct Monitored {
    poster: Arc<Poster>,
    /// Under `--backtrace`, where the latest requests were posted.
    stacks: VecDeque<(SqIndex, Arc<Stack>)>,
    held_completions: Vec<Cqe>,
    /// Whether a receive's completion may overtake them.
    replies_come_first: bool,
    traced_state: QpState,
}

impl Monitored {
    pub fn new(qp: &QueuePair, device: Name) -> Box<Self> {
        let poster = Arc::new(Poster { qpn: qp.qpn(), device, slots: qp.occupancy(Side::Send) });
        let (stacks, held_completions, replies_come_first, traced_state) = Default::default();
        Box::new(Self { poster, stacks, held_completions, replies_come_first, traced_state })
    }

    pub fn stack_of(&self, index: SqIndex) -> Option<Arc<Stack>> {
        self.stacks.iter().rfind(|(at, _)| *at == index).map(|(_, stack)| stack.clone())
    }

    /// For the request at `index`, which has just been posted. It has not begun, unless it comes with `arrivals`.
    pub fn on_posted(
        &mut self,
        services: &Services,
        qp: &mut QueuePair,
        (index, request): (SqIndex, &SendRequest),
        arrivals: Option<u64>,
        count_qps: impl Fn() -> u32,
    ) {
        let (monitors, Some(&send)) = (services.monitors(), qp.send(index)) else { return };
        let destination = request.destination.filter(|_| qp.config().qp_type == QpType::Ud);
        let peer = destination.map_or(qp.attributes().destination, |it| it.qpn);
        monitors
            .trace
            .iter()
            .for_each(|trace| trace.posted(qp, peer, (index, &send), request.sges));
        let stack = services.reporter.stack();
        self.stacks.retain(|(at, _)| *at >= qp.oldest_send());
        self.stacks.extend(stack.clone().map(|stack| (index, stack)));

        let hold = send
            .wqe_error
            .is_none()
            .then(|| disturb(monitors, qp, (index, &send), count_qps))
            .flatten();
        if let Some((kind, due)) = hold {
            qp.hold_send(index, true);
            let held = Held::Request(index, Tid::current());
            monitors.holds.add(Hold { qpn: qp.qpn(), held, kind, due }, &services.timers);
        }

        let sges = if send.flags.contains(SendFlags::INLINE) { &[] } else { request.sges };
        let buffer: Vec<_> = sges.iter().filter_map(|sge| sge.stretch(&services.memory)).collect();
        let (slot, ah) = (qp.newest_slot(), destination.map(|it| it.ah));
        if let Some(marks) = monitors.marks.as_ref().filter(|_| send.operation.is_rd_atomic()) {
            marks.mark_result(&self.poster, slot, buffer.clone());
        }
        if !buffer.is_empty() || ah.is_some() {
            let (poster, is_held) = (self.poster.clone(), hold.is_some());
            monitors
                .ownership
                .add(Posted { poster, slot, send, peer, buffer, ah, is_held, stack }, arrivals);
        }
    }

    /// Traces what the QP has done, and keeps back or gives up completions.
    pub fn before_delivery(&mut self, services: &Services, qp: &mut QueuePair) {
        let monitors = services.monitors();
        if let Some(trace) = &monitors.trace {
            let qpn = qp.qpn();
            qp.notes.get_or_insert_default().drain(..).for_each(|note| trace.noted(qpn, note));
            if std::mem::replace(&mut self.traced_state, qp.state()) != qp.state() {
                trace.add(Track::Qp(qpn.get()), || What::State(qp.state().to_string()));
            }
        }
        if !monitors.chaos.is_on() {
            return;
        }
        let has = |side| qp.cqes.iter().any(|cqe| cqe.side == side);
        let is_holding = !self.held_completions.is_empty();
        // An ACK may be lost, but the next one covers it.
        let ends_hold = has(if self.replies_come_first { Side::Send } else { Side::Receive });
        if qp.state() != QpState::Rts || is_holding && ends_hold {
            return self.release_completions(qp);
        }
        if has(Side::Send) && (is_holding || self.begin_to_hold(services, qp)) {
            self.held_completions.extend(qp.cqes.extract_if(.., |cqe| cqe.side == Side::Send));
        }
    }

    fn begin_to_hold(&mut self, services: &Services, qp: &QueuePair) -> bool {
        let Monitors { chaos, holds, .. } = services.monitors();
        let choose = |kind| Some((kind, clock::now() + chaos.choose(kind)?));
        // The completions of all QPs come in one burst.
        let burst = || holds.due(ChaosKind::Bursts).map(|due| (ChaosKind::Bursts, due));
        let may_have_reply =
            qp.config().capacity.recv_wr > 0 || qp.depths().posted_receives.is_none();
        let has_reply = qp.cqes.iter().any(|cqe| cqe.side == Side::Receive);
        let reply_first = may_have_reply.then(|| choose(ChaosKind::ReplyFirst)).flatten();
        let hold = reply_first
            .or_else(|| (!has_reply).then(|| burst().or_else(|| choose(ChaosKind::Bursts)))?);
        let Some((kind, due)) = hold else { return false };
        self.replies_come_first = kind == ChaosKind::ReplyFirst;
        holds.add(Hold { qpn: qp.qpn(), held: Held::Completions, kind, due }, &services.timers);
        true
    }

    pub fn release_completions(&mut self, qp: &mut QueuePair) {
        qp.cqes.splice(..0, self.held_completions.drain(..));
    }

    /// The QP has been reset, so nothing of it will be polled.
    pub fn on_reset(&mut self, services: &Services) {
        let (qpn, monitors) = (self.poster.qpn, services.monitors());
        monitors.ownership.forget(qpn);
        monitors.marks.iter().for_each(|marks| marks.forget_queue(ReceiveQueueId::Qp(qpn)));
        services.memory.forget_receives(qpn);
    }
}

/// Lets chaos act on a new request. Returns the kind that keeps it from beginning, and until when.
fn disturb(
    monitors: &Monitors,
    qp: &mut QueuePair,
    (index, send): (SqIndex, &SendWqe),
    count_qps: impl Fn() -> u32,
) -> Option<(ChaosKind, Instant)> {
    let Monitors { chaos, holds, .. } = monitors;
    let lasting = |kind, time| (kind, clock::now() + time);
    // Inline data has been read already.
    let late_fault = monitors.late_fault().filter(|_| !send.flags.contains(SendFlags::INLINE));
    let late_fault = late_fault.map(|time| lasting(ChaosKind::Late, time));
    if !chaos.is_on() || matches!(send.operation, Operation::Local(_)) {
        return late_fault;
    }
    let is_reliable = qp.config().qp_type.is_reliable();
    if !is_reliable && chaos.loses_datagram() {
        qp.lose_newest_send();
        return None;
    }
    // UCX reuses the buffer of a connection request once the peer's own has crossed it. A NIC has
    // read it by then, so holding datagrams would fail every MPI program for nothing.
    if qp.config().qp_type == QpType::Ud {
        return late_fault;
    }
    if chaos.has(ChaosKind::ReadOrder)
        && !matches!(send.operation, Operation::Read { .. })
        && let Some(read) = qp.read_to_overtake(index)
        && chaos.choose(ChaosKind::ReadOrder).is_some()
    {
        qp.repeat_read_later(read);
    }
    let choose = |kind| Some(lasting(kind, chaos.choose(kind)?));
    let stall = is_reliable.then(|| chaos.stall(send, qp.attributes(), &count_qps)).flatten();
    // If the next request were held too, it could not overtake this one.
    let may_fall_behind = || holds.due(ChaosKind::QpOrder).is_none() && count_qps() > 1;
    stall
        .map(|time| lasting(ChaosKind::Stall, time))
        .or_else(|| may_fall_behind().then(|| choose(ChaosKind::QpOrder))?)
        .or(late_fault)
        // `late` alone keeps the order between QPs.
        .or_else(|| holds.due(ChaosKind::Late).map(|due| (ChaosKind::Late, due)))
        .or_else(|| choose(ChaosKind::Late))
}
