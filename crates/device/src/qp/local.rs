//! A QP on the local link.

use std::sync::Arc;
use std::time::{Duration, Instant};

use control::{DeviceProfile, Interface};
use queue::{Inbound, Network, Path, QpState, QpType, QueuePair};
use shm::ring::Count;
use shm::{
    Envelope, Epoch, Grant, Incoming, Link, Mould, Outcome, PathTag, Postmark, Receiver, Revoked,
};
use transport::{Outbound, Reply, Request, RequestLink, Requester, Responder, Unsent};
use wire::{Grh, Slot};

use super::Live;
use super::live::Route;
use super::stream::Stream;
use crate::engine::Engine;

/// An application with this many receives still to poll is behind, and not short of receives.
const BEHIND: u32 = 16;
/// Long enough for a busy scheduler to give it a core again.
const TIME_TO_CATCH_UP: Duration = Duration::from_millis(50);

/// A connected QP's way to its peer.
pub(super) struct LocalRoute {
    pub requester: Requester,
    pub responder: Responder,
    /// `None` if no process has the peer's QPN.
    pub link: Option<Arc<Link>>,
    pub envelope: Envelope,
    pub peer_has_ended: bool,
    /// Why the peer last refused or dropped a request.
    pub peer_says: Option<String>,
    /// `None` except for RC, which alone has an express lane.
    pub own_sends: Option<Mould>,
    /// The path on which the peer's requests must come.
    return_path: PathTag,
    /// What the peer sent before this connection began is not for it. `None` once all that is past.
    first_request: Option<Count>,
    /// The peer's connection that may copy directly, and use the express lane.
    pub granted: Option<(Epoch, Mould)>,
}

impl LocalRoute {
    pub fn new(engine: &Engine, qp: &QueuePair, path: &Path, link: Option<Arc<Link>>) -> Self {
        let (ours, theirs) = (path.source, path.vector.destination);
        let envelope = Envelope {
            source: qp.qpn(),
            destination: qp.attributes().destination,
            epoch: engine.next_epoch(),
            path: PathTag::new(ours, theirs),
            mtu: qp.attributes().mtu,
            reliable: qp.config().qp_type.is_reliable(),
            xrc: qp.config().qp_type.is_xrc(),
        };
        let (requester, responder) = (Requester::default(), Responder::new(qp));
        Self {
            requester,
            responder,
            first_request: link.as_ref().map(|link| link.next_request()),
            link,
            envelope,
            peer_has_ended: false,
            peer_says: None,
            own_sends: (qp.config().qp_type == QpType::Rc).then(|| Mould::new(&envelope)),
            return_path: PathTag::new(theirs, ours),
            granted: None,
        }
    }

    #[inline]
    pub fn transmit(
        &mut self,
        engine: &Engine,
        qp: &mut QueuePair,
        waiting: &mut Option<Slot>,
        stream: &Stream,
    ) {
        match &self.link {
            Some(link) => {
                let mut sender = link.sender(&self.envelope, waiting, engine);
                sender.may_copy_directly = !engine.is_delaying();
                sender.is_streaming = stream.prefers_ring();
                self.requester.transmit(qp, &mut sender, engine, engine);
            }
            None => self.requester.transmit(qp, &mut Nowhere, engine, engine),
        }
    }

    /// Returns once the peer can no longer reach memory through this QP.
    pub fn revoke(&mut self, engine: &Engine) {
        if self.granted.take().is_some() {
            engine.endpoint.grants.revoke_grant(self.envelope.source);
            engine.endpoint.quiesce(Revoked::Qp(self.envelope.source));
        }
    }

    /// While the port is down, the peer is as good as gone.
    pub fn follow_port(&mut self, engine: &Engine, qp: &QueuePair, up: bool) {
        self.revoke(engine);
        let slot = self.envelope.destination.slot();
        self.link = engine.peers.with_link(slot, Arc::clone).filter(|_| up);
        self.first_request = self.link.as_ref().map(|link| link.next_request());
        self.requester.expect_silence(qp, engine);
    }

    #[inline]
    pub fn uses(&self, link: &Link) -> bool {
        self.link.as_deref().is_some_and(|own| std::ptr::eq(own, link))
    }
}

impl Live {
    /// Whether to leave a message in the ring for now, because the application has used up its
    /// receives only by not running. With a NIC it would not have shared its core with the sender.
    #[inline]
    pub fn holds_back(&mut self, incoming: &Incoming) -> bool {
        if !incoming.takes_receive() {
            return false;
        }
        if self.qp.receives_exhausted_by().is_none_or(|unpolled| unpolled < BEHIND) {
            self.behind_since = None;
            return false;
        }
        self.behind_since.get_or_insert_with(Instant::now).elapsed() < TIME_TO_CATCH_UP
    }

    /// Returns false if the request is not for this QP as it is, and is left unanswered.
    #[inline(always)]
    pub fn on_request(
        &mut self,
        engine: &Engine,
        link: &Link,
        receiver: &mut Receiver,
        incoming: &Incoming,
    ) -> bool {
        let Some(from) = incoming.envelope() else {
            self.on_local_datagram(engine, incoming);
            return true;
        };
        let Route::Local(route) = &mut self.route else { return false };
        let expected = (route.envelope.destination, route.return_path, route.envelope.reliable);
        let is_served =
            from.xrc == route.envelope.xrc && self.qp.config().qp_type != QpType::XrcSend;
        let is_ready = self.qp.state().receives() && is_served;
        if (from.source, from.path, from.reliable) != expected || !is_ready || !route.uses(link) {
            return false;
        }
        route.first_request.take_if(|first| !receiver.position().precedes(*first));
        if route.first_request.is_some() {
            return false;
        }
        let (qp, back) = (&mut self.qp, &mut receiver.responses(link, &from));
        let (request, payload) = incoming.request(from.mtu);
        if !route.responder.on_request(qp, &request, &payload, back, engine) {
            route.responder.acknowledge(back);
            return true;
        }
        route.responder.waive_acknowledgement();
        // Only now is it certain that the two ends agree on addresses and PSNs.
        let is_granted = route.granted.is_some_and(|(epoch, _)| epoch == from.epoch);
        let is_alike = route.own_sends.is_some() && from.mtu == route.envelope.mtu;
        if !is_granted && is_alike && !engine.is_delaying() {
            let grant = Grant { requester: from.source, epoch: from.epoch, rights: qp.rights() };
            engine.endpoint.grants.grant(qp.qpn(), grant);
            route.granted = Some((from.epoch, Mould::new(&from)));
        }
        true
    }

    /// Why it has been left, for the requester to tell its user.
    #[cold]
    pub fn excuse(&self, from: &Envelope) -> String {
        let (state, qp_type) = (self.qp.state(), self.qp.config().qp_type);
        let (peer, source) = (self.qp.attributes().destination, self.qp.attributes().vector);
        let same_kind = qp_type == if from.xrc { QpType::XrcRecv } else { QpType::Rc };
        match &self.route {
            _ if !same_kind => format!("is of type {qp_type}; check dest_qp_num"),
            _ if state == QpState::Err => "is in ERR; its own first error has the cause".into(),
            _ if !state.receives() => format!("is in {state}; let it reach RTR before sending"),
            _ if !self.port_up => "is on a port that is down".into(),
            _ if peer != from.source => format!("is connected to qp {peer}; check its dest_qp_num"),
            Route::Local(route) if route.link.is_none() => "has no link to this process".into(),
            Route::Local(route) if route.return_path == from.path => {
                "had not reached RTR when the request was sent".into()
            }
            _ => format!(
                "uses other GIDs (its sgid_index is {}, and its dgid {}); each end's dgid must be \
                 the GID at the other's sgid_index",
                source.source_index, source.destination
            ),
        }
    }

    #[inline(never)]
    fn on_local_datagram(&mut self, engine: &Engine, incoming: &Incoming) {
        let (Postmark { interface, qkey, mut origin, ending, grh }, payload) = incoming.datagram();
        if engine.settings.profile == DeviceProfile::Infiniband
            && let Some(Grh { source, hop_limit, .. }) = Grh::decode(&grh)
        {
            let lid = engine.host().owner(source).map_or(0, Interface::lid);
            origin.network = Network::Infiniband { lid, has_grh: hop_limit != 0 };
        }
        if interface == self.interface && self.port_up {
            self.qp.receive_datagram(&grh, &payload, qkey, origin, ending, engine);
        }
    }

    #[inline(never)]
    pub fn on_outcome(&mut self, engine: &Engine, link: &Link, outcome: &Outcome) {
        if let Route::Local(route) = &mut self.route
            && route.envelope.epoch == outcome.epoch
            && route.uses(link)
        {
            if matches!(outcome.response.reply, Reply::Dropped | Reply::Nak(_))
                && outcome.payload.size() > 0
            {
                route.peer_says = Some(outcome.payload.text());
            }
            route.requester.on_response(
                &mut self.qp,
                outcome.response,
                &outcome.payload,
                engine,
                engine,
            );
            match route.requester.has_unsent(&self.qp) {
                true => self.advance(engine),
                false => self.settle(engine),
            }
        }
    }

    /// The QP's turn has come on a link that had no room.
    pub fn on_room(&mut self, engine: &Engine) {
        self.waiting = None;
        self.advance(engine);
    }

    /// The process at the other end of `link` is gone, and all that it sent has been handled.
    pub fn on_link_closed(&mut self, engine: &Engine, link: &Link) {
        if let Route::Local(route) = &mut self.route
            && route.uses(link)
        {
            route.revoke(engine);
            (route.link, route.peer_has_ended) = (None, true);
            route.requester.expect_silence(&self.qp, engine);
            self.on_room(engine);
        } else if self.waiting == Some(link.peer_slot()) {
            self.on_room(engine);
        }
    }
}

/// The link to a process that does not exist.
struct Nowhere;

impl RequestLink for Nowhere {
    fn fragment_limit(&self) -> u32 {
        1 << 20
    }

    fn send(&mut self, _: &Request, payload: &impl Outbound) -> Result<(), Unsent> {
        // A bad lkey is found before the absence of the peer is.
        payload.pieces(|_| Ok(()))?;
        Err(Unsent::Unreachable)
    }
}
