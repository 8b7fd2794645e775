//! An RC, UC or XRC QP on the local link.
//!
//! Whole RC SENDs, the short WRITEs of a stream and their acknowledgements have an *express lane*. Like a direct copy, it is a
//! shortcut that can only succeed: on any doubt it changes nothing, and the general way decides.

use std::sync::Arc;
use std::time::Instant;

use progress::Work;
use queue::{AckTimeout, Cause, ExpressRequest, Path, QpType, QueuePair, Rule, Side};
use shm::ring::Count;
use shm::{
    Acknowledged, ConnHeader, Endpoint, Epoch, Grant, HeaderTemplate, Incoming, Link, Offered,
    PathTag, Receiver, RequestResult, Revoked, TakenOffer, WholeSend,
};
use transport::{Outbound, Reply, Request, RequestLink, RequestOp, Requester, Responder, Unsent};

use crate::completions::Results;
use crate::link::interface::{self, Connection as _, QpPort, Then};
use crate::link::stream::Stream;
use crate::memory::AppMemory;
use crate::schedule::{SystemClock, Task};
use crate::services::Services;

pub(crate) struct Connection {
    requester: Requester,
    responder: Responder,
    endpoint: Arc<Endpoint>,
    /// `None` if no process has the peer's QPN, or the port is down.
    link: Option<Arc<Link>>,
    conn_header: ConnHeader,
    peer_has_ended: bool,
    /// Why the peer last refused or dropped a request.
    peer_says: Option<(Option<Rule>, String)>,
    /// `None` except for RC, which alone has an express lane.
    own_sends: Option<HeaderTemplate>,
    /// The path on which the peer's requests must come.
    return_path: PathTag,
    /// What the peer sent before this connection began is not for it. `None` once all that is past.
    first_request: Option<Count>,
    /// The peer's connection that may copy directly, and use the express lane.
    granted: Option<(Epoch, HeaderTemplate)>,
    /// The half of our own direct copy that the peer may be making.
    offered: Option<Offered>,
}

impl Connection {
    pub(super) fn new(
        endpoint: Arc<Endpoint>,
        qp: &QueuePair,
        path: &Path,
        link: Option<Arc<Link>>,
        epoch: Epoch,
    ) -> Self {
        let (ours, theirs, qp_type) = (path.source, path.vector.destination, qp.config().qp_type);
        let conn_header = ConnHeader {
            source: qp.qpn(),
            destination: qp.attributes().destination,
            epoch,
            path: PathTag::new(ours, theirs),
            mtu: qp.attributes().mtu,
            reliable: qp_type.is_reliable(),
            xrc: qp_type.is_xrc(),
            retries_for_ever: false,
        };
        Self {
            requester: Requester::default(),
            responder: Responder::new(qp),
            endpoint,
            first_request: link.as_ref().map(|link| link.next_request()),
            link,
            conn_header,
            peer_has_ended: false,
            peer_says: None,
            own_sends: (qp_type == QpType::Rc).then(|| HeaderTemplate::new(&conn_header)),
            return_path: PathTag::new(theirs, ours),
            granted: None,
            offered: None,
        }
    }

    #[inline]
    pub(super) fn uses(&self, link: &Link) -> bool {
        self.link.as_deref().is_some_and(|own| std::ptr::eq(own, link))
    }

    /// No answer will come for what was sent on the old link.
    pub(super) fn relink(&mut self, qp: &QueuePair, link: Option<Arc<Link>>) {
        self.revoke();
        self.first_request = link.as_ref().map(|link| link.next_request());
        self.link = link;
        self.requester.start_ack_timer(qp, &SystemClock);
    }

    pub(super) fn on_peer_ended(&mut self, qp: &QueuePair) {
        self.peer_has_ended = true;
        self.relink(qp, None);
    }

    pub(super) fn on_peer_returned(&mut self, qp: &QueuePair, link: Option<Arc<Link>>) {
        self.peer_has_ended = false;
        self.relink(qp, link);
    }

    /// Returns false if the request is not for this QP as it is, and is left unanswered.
    #[inline(always)]
    pub(super) fn on_request(
        &mut self,
        services: &Services,
        (qp, port): (&mut QueuePair, &QpPort),
        (link, receiver): (&Link, &mut Receiver),
        (incoming, from): (&Incoming, &ConnHeader),
    ) -> bool {
        let expected = (self.conn_header.destination, self.return_path, self.conn_header.reliable);
        let is_served = from.xrc == self.conn_header.xrc && qp.config().qp_type != QpType::XrcSend;
        let is_ready = qp.state().receives() && is_served && self.uses(link);
        let fits = port.carries(from.mtu, incoming.bytes_to_move());
        if (from.source, from.path, from.reliable) != expected || !is_ready || !fits {
            return false;
        }
        self.first_request.take_if(|first| !receiver.position().precedes(*first));
        if self.first_request.is_some() {
            return false;
        }
        let (back, (request, payload)) =
            (&mut receiver.responses(link, from), incoming.request(from.mtu));
        if !self.responder.on_request(qp, &request, &payload, back, &services.memory) {
            self.responder.acknowledge(back);
            return true;
        }
        self.responder.waive_acknowledgement();
        // Only now is it certain that the two ends agree on addresses and PSNs.
        let is_granted = self.granted.is_some_and(|(epoch, _)| epoch == from.epoch);
        let is_alike =
            self.own_sends.is_some() && from.mtu == self.conn_header.mtu && from.mtu <= port.mtu;
        if !is_granted && is_alike && services.has_checked_express_lane() {
            // A message from another process ends all checks of buffers, so it can spoil none.
            let is_from_another = from.source.slot() != qp.qpn().slot();
            self.granted = is_from_another.then(|| (from.epoch, HeaderTemplate::new(from)));
        } else if !is_granted && is_alike && services.has_fast_paths() {
            let (rights, depth) = (qp.rights(), qp.attributes().max_dest_rd_atomic);
            let grant = Grant { requester: from.source, epoch: from.epoch, rights, depth };
            self.endpoint.grants.grant(qp.qpn(), grant);
            self.granted = Some((from.epoch, HeaderTemplate::new(from)));
        }
        if matches!(request.op, RequestOp::Send { first: true, last_packet: None }) {
            let next = self.responder.expected_psn();
            self.endpoint.grants.grant_receive(qp.qpn(), next, qp.arriving_receive());
        }
        true
    }

    /// Copies the half that the peer has offered, if it could have copied that itself.
    pub(super) fn on_offer(
        &self,
        services: &Services,
        qp: &QueuePair,
        link: &Link,
        taken: &mut TakenOffer,
    ) {
        let from = (taken.offer.requester, Some(Epoch::new(taken.offer.epoch)));
        let is_granted = from == (self.conn_header.destination, self.granted.map(|it| it.0));
        if is_granted && self.uses(link) && services.has_fast_paths() {
            taken.copy(qp, &services.memory);
        }
    }

    /// Returns whether there was one.
    fn cancel_offer(&mut self) -> bool {
        let offered = self.link.as_ref().zip(self.offered.take());
        offered.map(|(link, offered)| link.cancel(offered)).is_some()
    }

    /// Why [`Self::on_request`] has left a request of the right QP unanswered.
    pub(super) fn drop_reason(&self, from: &ConnHeader) -> Option<&'static str> {
        match self.link {
            None => Some("has no link to this process"),
            Some(_) if self.return_path == from.path => {
                Some("had not reached RTR when the request was sent")
            }
            Some(_) => None,
        }
    }

    #[inline(never)]
    pub(super) fn on_result(
        &mut self,
        memory: &AppMemory,
        qp: &mut QueuePair,
        link: &Link,
        result: &RequestResult,
    ) -> Then {
        if self.conn_header.epoch != result.epoch || !self.uses(link) {
            return Then::Nothing;
        }
        let RequestResult { response, payload, .. } = result;
        if matches!(response.reply, Reply::Dropped | Reply::Nak(_)) {
            self.peer_says = (queue::Inbound::size(payload) > 0).then(|| payload.reason());
        }
        self.requester.on_response(qp, *response, payload, memory, &SystemClock);
        if self.requester.has_unsent(qp) { Then::Transmit } else { Then::DeliverCompletions }
    }

    /// Returns whether the request was posted.
    #[inline(always)]
    pub fn post_express(
        &mut self,
        memory: &AppMemory,
        qp: &mut QueuePair,
        request: ExpressRequest,
    ) -> bool {
        let ExpressRequest { flags, sge, .. } = request;
        let (Some(link), Some(template)) = (&self.link, &self.own_sends) else { return false };
        let Some(psn) = self.requester.express_psn(qp) else { return false };
        if !qp.takes_express(sge, flags) {
            return false;
        }
        // The queue's own copy is made while the message is on its way.
        let sent = link.send_express(
            template,
            (psn, request),
            #[inline(always)]
            |room| {
                qp.read_express(
                    sge,
                    flags,
                    memory,
                    #[inline(always)]
                    |from| room.copy_from(from),
                )
            },
        );
        if sent {
            qp.post_express(request, memory);
            self.requester.sent_express(sge.len, qp.attributes().mtu);
        }
        sent
    }

    /// `None` unless the SEND was received and passed. What `arrive` returns lives while it is placed.
    #[inline(always)]
    pub(super) fn receive_express<T>(
        &mut self,
        memory: &AppMemory,
        (qp, results): (&mut QueuePair, &Results),
        (link, receiver): (&Link, &mut Receiver),
        send: &WholeSend,
        arrive: impl FnOnce() -> T,
    ) -> Option<Then> {
        let (_, template) = self.granted.as_ref().filter(|_| self.uses(link))?;
        let (psn, last_packet, payload) = send.open(template)?;
        let arrival = arrive();
        let cqe = self.responder.on_express(qp, psn, last_packet, &payload, memory)?;
        drop(arrival);
        // The peer hears of its request before our application does.
        receiver.pass_express(link, send);
        Some(if results.deliver_one(qp, Side::Receive, &cqe) { Then::Nothing } else { Then::Fail })
    }

    /// The same under `--strict`. It is apart so that the other needs no thread-local and no lock guard.
    #[cold]
    #[inline(never)]
    pub(super) fn receive_express_checked(
        &mut self,
        memory: &AppMemory,
        (qp, results): (&mut QueuePair, &Results),
        ring: (&Link, &mut Receiver),
        send: WholeSend,
    ) -> Option<Then> {
        let (ownership, qpn, peer) =
            (&memory.monitors.ownership, qp.qpn(), self.conn_header.destination);
        self.receive_express(memory, (qp, results), ring, &send, || ownership.on_arrival(qpn, peer))
    }

    #[inline(always)]
    pub(super) fn on_acknowledged(
        &mut self,
        services: &Services,
        (qp, results): (&mut QueuePair, &Results),
        link: &Link,
        run: Acknowledged,
    ) -> Then {
        if self.conn_header.epoch != run.epoch || !self.uses(link) {
            return Then::Nothing;
        }
        let mut delivered = true;
        let done = (services.has_fast_paths() || services.has_checked_express_lane())
            && self.requester.acknowledge_express(
                qp,
                run.end,
                #[inline(always)]
                |qp, cqe| delivered &= results.deliver_one(qp, Side::Send, cqe),
            );
        // The last requests may have been unsignaled.
        results.counts.note_sends(qp);
        match (delivered, done) {
            (false, _) => Then::Fail,
            (_, true) => Then::Nothing,
            (_, false) => self.on_result(&services.memory, qp, link, &run.into()),
        }
    }
}

impl interface::Connection for Connection {
    fn transport(&mut self) -> (&mut Requester, &Responder) {
        (&mut self.requester, &self.responder)
    }

    #[inline]
    fn transmit(&mut self, services: &Services, qp: &mut QueuePair, stream: &Stream) -> Work {
        let Some(link) = &self.link else {
            self.requester.transmit(qp, &mut NullLink, &services.memory, &SystemClock);
            return Work::NONE;
        };
        let mut sender = link.sender(&self.conn_header, &services.memory, &mut self.offered);
        sender.may_copy_directly = services.has_fast_paths();
        (sender.is_stream, sender.is_long_stream) = (stream.has_begun(), stream.prefers_ring());
        self.requester.transmit(qp, &mut sender, &services.memory, &SystemClock);
        if sender.was_cut_short() {
            services.tasks.push(Task::Transmit(qp.qpn()), &services.timers);
        }
        sender.finish(qp)
    }

    #[inline(always)]
    fn deadline(&self) -> Option<Instant> {
        // While an offer is awaited, nothing is in flight.
        self.offered.as_ref().map_or(self.requester.deadline(), Offered::deadline)
    }

    fn on_timer(&mut self, _: &Services, qp: &mut QueuePair, now: Instant) {
        if self.cancel_offer() {
            self.endpoint.quiesce(Revoked::Qp(self.conn_header.source));
        }
        self.requester.on_timer(qp, now);
    }

    fn on_modified(&mut self, qp: &QueuePair) {
        self.conn_header.retries_for_ever = qp.attributes().retries_rnr_for_ever();
        self.own_sends = self.own_sends.map(|_| HeaderTemplate::new(&self.conn_header));
    }

    fn revoke(&mut self) {
        let has_cancelled = self.cancel_offer();
        if self.granted.take().is_some() || has_cancelled {
            self.endpoint.grants.revoke_grant(self.conn_header.source);
            self.endpoint.quiesce(Revoked::Qp(self.conn_header.source));
        }
    }

    fn close(&mut self, _: &Services, _: &mut QueuePair) {
        self.revoke();
    }

    fn explain_refusal(&self, cause: &Cause) -> Option<(Option<Rule>, String)> {
        Some(self.peer_says.clone().unwrap_or_else(|| (None, cause.to_string())))
    }

    fn explain_timeout(
        &self,
        _: &Services,
        _: &QpPort,
        ack_timeout: &AckTimeout,
    ) -> Option<String> {
        let peer = self.conn_header.destination;
        match self.link {
            _ if self.peer_has_ended => {
                Some(format!("the process of the peer, qp {peer}, has ended"))
            }
            None => Some(format!("no process on this host has a qp {peer}; check dest_qp_num")),
            Some(_) => Some(self.peer_says.clone().filter(|_| ack_timeout.psns.is_none())?.1),
        }
    }
}

/// The link to a process that does not exist.
struct NullLink;

impl RequestLink for NullLink {
    fn fragment_limit(&self) -> u32 {
        1 << 20
    }

    fn send(&mut self, _: &Request, payload: &impl Outbound) -> Result<(), Unsent> {
        payload.check_keys()?;
        Err(Unsent::Unreachable)
    }
}
