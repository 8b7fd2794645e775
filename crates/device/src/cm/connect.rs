//! Connecting and disconnecting, with the id's QP kept in step.

use std::time::Instant;

use cm::{ConnectionState, EventKind, IdState, Membership, PeerOffer, Proposal, QpType};
use control::LinkChoice;
use queue::limits::{MAX_RD_ATOMIC, STATED_RD_ATOMIC};
use queue::{Attributes, Mask, QpState};
use wire::Qpn;
use wire::cm::{Ece, Offer, RejectReason};

use super::{Id, ManagedQp, Refusal};
use crate::{Error, Result};

/// What the application says when it connects or accepts.
#[derive(Clone, Copy, Debug)]
pub struct Parameters<'a> {
    pub private_data: &'a [u8],
    /// `None` means the most that the device allows, and on accept that the request asks for.
    pub responder_resources: Option<u8>,
    pub initiator_depth: Option<u8>,
    pub flow_control: bool,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    /// The number of the application's own QP and whether it has an SRQ, for an id without one.
    pub own_qp: Option<(Qpn, bool)>,
}

impl Default for Parameters<'_> {
    fn default() -> Self {
        Self {
            private_data: &[],
            responder_resources: None,
            initiator_depth: None,
            flow_control: false,
            retry_count: 7,
            rnr_retry_count: 7,
            own_qp: None,
        }
    }
}

/// What the application gets for an event, once the id's QP has followed it.
#[derive(Debug)]
pub enum Delivery {
    Event(EventKind),
    /// The peer accepted, and our QP is ready.
    Connected(PeerOffer),
    /// The peer accepted, but our QP could not be made ready.
    ConnectError(Error),
    /// Our QP could not be attached to the group.
    JoinError(Membership, Error),
    /// The application has had its last word on this connection, or has left this group.
    Nothing,
}

impl<'a> Parameters<'a> {
    /// `depths` are the responder resources and the initiator depth to use if these give none.
    fn propose(
        &self,
        qp_type: QpType,
        qp: Option<&dyn ManagedQp>,
        depths: (u8, u8),
    ) -> Result<Proposal<'a>> {
        let named = qp.map(|qp| (qp.number(), qp.has_srq())).or(self.own_qp);
        let (qpn, srq) =
            named.or((qp_type == QpType::Ud).then(Default::default)).ok_or(Refusal::NoQp)?;
        let most = crate::inject::faults::tightest(crate::Limit::Reads, MAX_RD_ATOMIC.into()) as u8;
        let depth = |name, given: Option<u8>, default: u8| match given {
            Some(depth) if depth > most && qp_type == QpType::Rc => {
                Err(Refusal::TooDeep { name, depth, most })
            }
            _ => Ok(given.unwrap_or(default.min(most))),
        };
        let offer = Offer {
            qpn,
            responder_resources: depth("responder_resources", self.responder_resources, depths.0)?,
            initiator_depth: depth("initiator_depth", self.initiator_depth, depths.1)?,
            rnr_retry_count: self.rnr_retry_count,
            flow_control: self.flow_control,
            srq,
            ece: Ece::default(),
        };
        Ok(Proposal { offer, retry_count: self.retry_count, private_data: self.private_data })
    }
}

impl Id {
    pub fn connect(&self, parameters: Parameters<'_>, qp: Option<&dyn ManagedQp>) -> Result<()> {
        let peer = self.inspect(|id| {
            id.require("connect", &[IdState::RouteResolved])?;
            Ok(id.peer.ok_or(Refusal::Unbound)?.ip())
        })?;
        let engine = self.service.engine()?;
        if engine.services.settings.link == LinkChoice::Udp
            || engine.services.host.get().owner(peer.into()).is_none()
        {
            engine
                .links
                .udp
                .open_port()
                .map_err(|cause| Refusal::NoWire { peer, cause: cause.into() })?;
        }
        self.service.with(|state| {
            let qp_type = state.manager.id(self.key)?.qp_type;
            let proposal = parameters.propose(qp_type, qp, (STATED_RD_ATOMIC, STATED_RD_ATOMIC))?;
            Ok(state.manager.connect(self.key, proposal, Instant::now())?)
        })
    }

    /// The QP is in RTS before the reply leaves.
    pub fn accept(&self, parameters: Parameters<'_>, qp: Option<&dyn ManagedQp>) -> Result<()> {
        let _local = self.lock()?;
        let (qp_type, asked) = self.service.with(|state| {
            let unanswered = [ConnectionState::ReqReceived, ConnectionState::SidrReqReceived];
            let terms = state.manager.terms_in(self.key, "accept", &unanswered)?;
            Ok((state.manager.id(self.key)?.qp_type, terms))
        })?;
        let proposal =
            parameters.propose(qp_type, qp, (asked.responder_resources, asked.initiator_depth))?;
        let qp = qp.filter(|_| qp_type == QpType::Rc);
        if let Some(qp) = qp {
            for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
                let (mask, attributes) = self.qp_attributes(state)?;
                let max_dest_rd_atomic = proposal.offer.responder_resources;
                let max_rd_atomic = proposal.offer.initiator_depth;
                qp.modify(mask, &Attributes { max_dest_rd_atomic, max_rd_atomic, ..attributes })?;
            }
        }
        let accepted = self
            .service
            .with(|state| Ok(state.manager.accept(self.key, proposal, Instant::now())?));
        accepted.inspect_err(|_| break_qp(qp))
    }

    pub fn reject(&self, reason: RejectReason, private_data: &[u8]) -> Result<()> {
        let _local = self.lock()?;
        self.service.with(|state| {
            Ok(state.manager.reject(self.key, reason, private_data, Instant::now())?)
        })
    }

    /// Sets what the next request or reply offers for the application's own QP.
    pub fn set_ece(&self, ece: Ece) -> Result<()> {
        self.service.with(|state| Ok(state.manager.set_ece(self.key, ece)?))
    }

    /// What the peer's request or reply has offered, if anything.
    pub fn peer_ece(&self) -> Result<Ece> {
        let connection = self.service.with(|state| Ok(state.manager.connection(self.key)))?;
        Ok(connection.map(|(_, terms)| terms.peer_ece).unwrap_or_default())
    }

    fn check_ece(&self, Ece { vendor, .. }: Ece) -> Result<()> {
        let offered = self.inspect(|id| Ok(id.ece.vendor))?;
        if vendor == 0 || vendor == offered {
            Ok(())
        } else {
            Err(Refusal::ForeignEce(vendor).into())
        }
    }

    /// The application has made its own QP ready.
    pub fn establish(&self) -> Result<()> {
        self.service.with(|state| Ok(state.manager.establish(self.key)?))
    }

    /// The QP has had its first packet.
    pub fn notify(&self) -> Result<()> {
        self.service.with(|state| Ok(state.manager.notify(self.key, Instant::now())?))
    }

    pub fn disconnect(&self, qp: Option<&dyn ManagedQp>) -> Result<()> {
        let _local = self.lock()?;
        self.service.with(|state| {
            state.manager.id(self.key)?;
            Ok(state.manager.connection(self.key).ok_or(Refusal::NotConnected)?)
        })?;
        // Delayed ACKs go first, or the peer would flush sends that have arrived.
        self.service.engine()?.catch_up();
        break_qp(qp);
        self.service.with(|state| Ok(state.manager.disconnect(self.key, Instant::now())?))
    }

    /// Does to the QP what a fetched event calls for.
    pub fn deliver(&self, event: EventKind, qp: Option<&dyn ManagedQp>) -> Result<Delivery> {
        let mut local = self.lock()?;
        Ok(match (event, qp) {
            (EventKind::Rejected(_) | EventKind::Disconnected { .. }, _) if local.failed => {
                Delivery::Nothing
            }
            (EventKind::Rejected(_), _) => {
                break_qp(qp);
                Delivery::Event(event)
            }
            (EventKind::ConnectResponse(offer), Some(ready)) => {
                let states = [QpState::Init, QpState::Rtr, QpState::Rts];
                let moved =
                    self.check_ece(offer.offer.ece).and_then(|()| self.move_qp(ready, &states));
                match moved.and_then(|()| self.establish()) {
                    Ok(()) => Delivery::Connected(offer),
                    Err(error) => {
                        local.failed = true;
                        break_qp(qp);
                        Delivery::ConnectError(error)
                    }
                }
            }
            (EventKind::Joined(membership), _) => self.deliver_join(membership, qp),
            _ => Delivery::Event(event),
        })
    }
}

/// Flushes the QP. That is refused only in RESET, where there is nothing to flush.
fn break_qp(qp: Option<&dyn ManagedQp>) {
    if let Some(qp) = qp {
        let _ =
            qp.modify(Mask::STATE, &Attributes { state: QpState::Err, ..Attributes::default() });
    }
}
