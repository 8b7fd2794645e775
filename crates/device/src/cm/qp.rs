//! The attributes that an id's QP needs for each state.

use cm::{ConnectionState, QpType, Route, Terms, UD_QKEY};
use queue::limits::PORT;
use queue::{Access, AddressVector, Attributes, Mask, QpState};
use wire::{Gid, Qpn};

use super::{Id, Location, Refusal};
use crate::Result;

/// The QP of an id. The application can swap it at any time, so each call is given the current one.
pub trait ManagedQp {
    fn number(&self) -> Qpn;
    fn has_srq(&self) -> bool;
    /// It may wait for the background thread, so the manager must not be locked.
    fn modify(&self, mask: Mask, attributes: &Attributes) -> Result<()>;
    /// As for `modify`.
    fn attach(&self, group: Gid) -> Result<()>;
    fn detach(&self, group: Gid) -> Result<()>;
}

impl Id {
    /// Takes a new QP as far as it can go without a peer: RC to INIT, and UD to RTS.
    pub fn prepare_qp(&self, qp: &dyn ManagedQp) -> Result<()> {
        match self.inspect(|id| Ok(id.qp_type))? {
            QpType::Rc => self.move_qp(qp, &[QpState::Init]),
            QpType::Ud => self.move_qp(qp, &[QpState::Init, QpState::Rtr, QpState::Rts]),
        }
    }

    /// What takes the id's QP to `state`. Before a connection begins, an RC id has only those for
    /// INIT, whatever is asked for.
    pub fn qp_attributes(&self, state: QpState) -> Result<(Mask, Attributes)> {
        self.service.with(|cm| {
            let id = cm.manager.id(self.key)?;
            let location = &id.port.as_ref().ok_or(Refusal::Unbound)?.device;
            let blank = Attributes { state, port: PORT, ..Attributes::default() };
            let found = match (id.qp_type, cm.manager.connection(self.key).zip(id.route)) {
                (QpType::Ud, _) => for_datagrams(blank),
                (QpType::Rc, None) => Some((INIT | Mask::ACCESS_FLAGS, blank)),
                (QpType::Rc, Some(((progress, terms), route))) => {
                    for_connection(blank, progress, terms, route, location)
                }
            };
            Ok(found.ok_or(Refusal::NoAttributes(state))?)
        })
    }

    /// The way to the peer, for an address handle.
    pub fn address_vector(&self) -> Result<AddressVector> {
        self.inspect(|id| {
            let (port, route) = id.port.as_ref().zip(id.route).ok_or(Refusal::Unbound)?;
            Ok(vector(route, &port.device))
        })
    }

    pub(super) fn move_qp(&self, qp: &dyn ManagedQp, states: &[QpState]) -> Result<()> {
        states.iter().try_for_each(|state| {
            let (mask, attributes) = self.qp_attributes(*state)?;
            qp.modify(mask, &attributes)
        })
    }
}

const INIT: Mask = Mask::STATE.union(Mask::PKEY_INDEX).union(Mask::PORT);

fn for_datagrams(blank: Attributes) -> Option<(Mask, Attributes)> {
    match blank.state {
        QpState::Init => Some((INIT | Mask::QKEY, Attributes { qkey: UD_QKEY, ..blank })),
        QpState::Rtr => Some((Mask::STATE, blank)),
        QpState::Rts => Some((Mask::STATE | Mask::SQ_PSN, blank)),
        _ => None,
    }
}

fn for_connection(
    blank: Attributes,
    progress: ConnectionState,
    terms: Terms,
    route: Route,
    location: &Location,
) -> Option<(Mask, Attributes)> {
    use ConnectionState::{Established, RepReceived, RepSent, ReqReceived, ReqSent};

    let knows_peer = matches!(progress, ReqReceived | RepSent | RepReceived | Established);
    match blank.state {
        QpState::Init if knows_peer || progress == ReqSent => {
            let mut access = Access::REMOTE_WRITE;
            access.set(Access::REMOTE_READ | Access::REMOTE_ATOMIC, terms.responder_resources > 0);
            Some((INIT | Mask::ACCESS_FLAGS, Attributes { access, ..blank }))
        }
        QpState::Rtr if knows_peer => Some((
            Mask::STATE
                | Mask::AV
                | Mask::PATH_MTU
                | Mask::DEST_QPN
                | Mask::RQ_PSN
                | Mask::MAX_DEST_RD_ATOMIC
                | Mask::MIN_RNR_TIMER,
            Attributes {
                vector: vector(route, location),
                mtu: route.mtu,
                destination: terms.peer_qpn,
                rq_psn: terms.receive_psn,
                max_dest_rd_atomic: terms.responder_resources,
                ..blank
            },
        )),
        QpState::Rts if knows_peer => Some((
            Mask::STATE
                | Mask::SQ_PSN
                | Mask::TIMEOUT
                | Mask::RETRY_CNT
                | Mask::RNR_RETRY
                | Mask::MAX_QP_RD_ATOMIC,
            Attributes {
                sq_psn: terms.send_psn,
                timeout: terms.ack_timeout.get(),
                retry_count: terms.retry_count,
                rnr_retry: terms.rnr_retry_count,
                max_rd_atomic: terms.initiator_depth,
                ..blank
            },
        )),
        _ => None,
    }
}

fn vector(Route { path, .. }: Route, location: &Location) -> AddressVector {
    AddressVector {
        lid: 0,
        port: PORT,
        is_global: true,
        destination: path.destination,
        source_index: location.gid_index,
        flow_label: path.flow_label,
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        service_level: 0,
    }
}
