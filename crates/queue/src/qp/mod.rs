//! A queue pair: its state, what may be posted, and flushing.

mod express;
mod notes;
mod remote;
mod requester;
mod responder;
mod stats;

use std::sync::Arc;

pub use notes::Note;
pub use remote::{ReadSource, Rights};
pub use responder::{LastPacket, Refusal};
pub use stats::{ErrorCounters, QueueDepths, Traffic};
use wire::Qpn;

use self::responder::Arrival;
use crate::send_queue::SendQueue;
use crate::{
    Attributes, Capacity, Completion, Cqe, Error, Event, Failure, Mask, Occupancy, Opcode, PdId,
    QpState, QpType, ReceiveQueue, RecvWqe, Sge, SharedReceives, Side, SqIndex, SrqDomain, Status,
    limits, transition,
};

/// What is fixed when a QP is created.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub qp_type: QpType,
    pub pd: PdId,
    pub capacity: Capacity,
    pub signal_all: bool,
}

enum Receives {
    Own(ReceiveQueue),
    Shared(Arc<dyn SharedReceives>),
    /// An XRC target's SRQs, and the one that the arriving message is for.
    Domain(Arc<dyn SrqDomain>, Option<Arc<dyn SharedReceives>>),
}

impl Receives {
    #[inline]
    fn srq(&self) -> Option<&Arc<dyn SharedReceives>> {
        match self {
            Self::Own(_) => None,
            Self::Shared(srq) => Some(srq),
            Self::Domain(_, srq) => srq.as_ref(),
        }
    }
}

pub struct QueuePair {
    qpn: Qpn,
    config: Config,
    attributes: Attributes,
    reached_rts: bool,
    heard_from_peer: bool,
    sends: SendQueue,
    receives: Receives,
    claim: RecvWqe,
    /// Whether `claim` holds a receive. It outlasts a message that is dropped.
    claimed: bool,
    arrival: Arrival,
    /// The READ whose answer is to count as lost.
    repeated_read: Option<SqIndex>,
    /// Completions and events in the order they happened, for the owner to take and deliver.
    pub cqes: Vec<Cqe>,
    pub events: Vec<Event>,
    /// What the user should be told.
    pub failures: Vec<Failure>,
    /// `None` unless the owner wants them.
    pub notes: Option<Vec<Note>>,
    /// On an XRC target, the SRQ of each CQE, whose CQ it goes to.
    pub served: Vec<Arc<dyn SharedReceives>>,
    pub errors: ErrorCounters,
    /// Of the requests that have succeeded.
    send_bytes: u64,
    receive_bytes: u64,
    /// The receives taken from an SRQ.
    shared_claims: u64,
}

impl QueuePair {
    pub fn new(
        qpn: Qpn,
        mut config: Config,
        srq: Option<Arc<dyn SharedReceives>>,
    ) -> Result<Self, Error> {
        let capacity = &mut config.capacity;
        if srq.is_some() || config.qp_type.is_xrc() {
            (capacity.recv_wr, capacity.recv_sge) = (0, 0);
        }
        Error::check_limit("max_send_wr", capacity.send_wr, 0, limits::MAX_WR)?;
        Error::check_limit("max_recv_wr", capacity.recv_wr, 0, limits::MAX_WR)?;
        Error::check_limit("max_send_sge", capacity.send_sge, 0, limits::MAX_SGE)?;
        Error::check_limit("max_recv_sge", capacity.recv_sge, 0, limits::MAX_SGE)?;
        Error::check_limit("max_inline_data", capacity.inline, 0, limits::MAX_INLINE)?;
        // The smallest WQE of a NIC has room for one entry.
        capacity.send_sge = capacity.send_sge.max(1);
        let receives = match srq {
            Some(srq) => Receives::Shared(srq),
            None => {
                capacity.recv_sge = capacity.recv_sge.max(1);
                Receives::Own(ReceiveQueue::new(
                    config.pd,
                    capacity.recv_wr,
                    capacity.recv_sge,
                    false,
                )?)
            }
        };
        Ok(Self {
            qpn,
            config,
            attributes: Attributes::default(),
            reached_rts: false,
            heard_from_peer: false,
            sends: SendQueue::new(config)?,
            receives,
            claim: RecvWqe::default(),
            claimed: false,
            arrival: Arrival::None,
            cqes: Vec::new(),
            events: Vec::new(),
            errors: ErrorCounters::default(),
            send_bytes: 0,
            receive_bytes: 0,
            shared_claims: 0,
            failures: Vec::new(),
            notes: None,
            repeated_read: None,
            served: Vec::new(),
        })
    }

    /// An XRC target, which takes its PD and its receive from the SRQ that each request names.
    pub fn target(qpn: Qpn, domain: Arc<dyn SrqDomain>) -> Result<Self, Error> {
        let (pd, capacity) = Default::default();
        let config = Config { qp_type: QpType::XrcRecv, pd, capacity, signal_all: false };
        Ok(Self { receives: Receives::Domain(domain, None), ..Self::new(qpn, config, None)? })
    }

    #[inline]
    pub fn qpn(&self) -> Qpn {
        self.qpn
    }

    /// The configuration, with the capacities that the QP really has.
    #[inline]
    pub fn config(&self) -> &Config {
        &self.config
    }

    #[inline]
    pub fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    #[inline]
    pub fn state(&self) -> QpState {
        self.attributes.state
    }

    pub fn occupancy(&self, side: Side) -> Arc<Occupancy> {
        match (side, &self.receives) {
            (Side::Send, _) => self.sends.occupancy(),
            (Side::Receive, Receives::Own(queue)) => queue.occupancy(),
            (Side::Receive, other) => other.srq().map(|srq| srq.occupancy()).unwrap_or_default(),
        }
    }

    /// The attributes that [`Self::modify`] would leave.
    pub fn check_modify(&self, mask: Mask, change: &Attributes) -> Result<Attributes, Error> {
        let from = self.state();
        let to = if mask.contains(Mask::STATE) { change.state } else { from };
        transition::check(self.config.qp_type, from, to, mask)?;
        if mask.contains(Mask::CUR_STATE) && change.current_state != from {
            return Err(Error::WrongCurrentState { claimed: change.current_state, actual: from });
        }
        if to == QpState::Sqd && self.attributes.draining {
            return Err(Error::StillDraining);
        }
        let mut attributes = self.attributes.with(mask, change)?;
        attributes.draining = (from, to) == (QpState::Rts, QpState::Sqd);
        attributes.notify_drained &= mask.contains(Mask::EN_SQD_ASYNC_NOTIFY);
        Ok(attributes)
    }

    /// Changes everything that `mask` names, or nothing. After a RESET the owner purges the CQs.
    pub fn modify(&mut self, mask: Mask, change: &Attributes) -> Result<(), Error> {
        let attributes = self.check_modify(mask, change)?;
        match attributes.state {
            QpState::Reset => self.reset(),
            QpState::Err => self.fail(),
            state => {
                self.reached_rts |= state == QpState::Rts;
                self.attributes = attributes;
            }
        }
        Ok(())
    }

    /// No request is under way. That ends the draining of a QP in SQD.
    pub fn note_idle(&mut self) {
        if std::mem::take(&mut self.attributes.draining) && self.attributes.notify_drained {
            self.events.push(Event::SendQueueDrained);
        }
    }

    /// Discards all requests, without completions.
    pub fn reset(&mut self) {
        self.errors.lost_sends += u64::from(self.sends.unfinished());
        self.sends.discard();
        let claimed = std::mem::take(&mut self.claimed);
        self.errors.lost_receives += u64::from(claimed);
        match &mut self.receives {
            Receives::Own(queue) => {
                self.errors.lost_receives += u64::from(queue.posted());
                queue.discard(claimed);
            }
            other => other.srq().into_iter().for_each(|srq| srq.occupancy().free(claimed.into())),
        }
        self.attributes = Attributes::default();
        (self.reached_rts, self.heard_from_peer, self.arrival) = (false, false, Arrival::None);
        self.release_srq();
    }

    /// Enters the error state for a reason that no completion can report.
    pub fn fail_fatally(&mut self) {
        if self.state() != QpState::Err {
            self.events.push(Event::Fatal);
            self.fail();
        }
    }

    /// Enters the error state, and flushes both queues.
    #[cold]
    fn fail(&mut self) {
        if std::mem::replace(&mut self.attributes.state, QpState::Err) == QpState::Err {
            return;
        }
        self.flush_sends();
        (self.arrival, self.attributes.draining) = (Arrival::None, false);
        self.flush_receives();
        self.release_srq();
        if matches!(self.receives, Receives::Shared(_)) {
            self.events.push(Event::LastReceiveReached);
        }
    }

    #[inline]
    pub fn post_receive(&mut self, wr_id: u64, sges: &[Sge]) -> Result<(), Error> {
        if self.config.qp_type.is_xrc() {
            return Err(Error::NoSuchQueue(self.config.qp_type));
        }
        let Receives::Own(queue) = &mut self.receives else { return Err(Error::ReceiveOnSharedQp) };
        if self.attributes.state == QpState::Reset {
            return Err(Error::ReceiveInReset);
        }
        queue.post(wr_id, sges)?;
        if self.attributes.state == QpState::Err {
            self.flush_receives();
        }
        Ok(())
    }

    /// If a new message would find no receive, how many have been used and not yet polled.
    #[inline]
    pub fn receives_exhausted_by(&self) -> Option<u32> {
        match &self.receives {
            _ if self.claimed || !self.state().receives() => None,
            Receives::Own(queue) => queue.exhausted_by(),
            other => other.srq()?.exhausted_by(),
        }
    }

    /// An SRQ's receives are left to its other QPs, except one that this QP had begun to fill.
    #[cold]
    fn flush_receives(&mut self) {
        while self.claimed || (matches!(self.receives, Receives::Own(_)) && self.claim_receive()) {
            self.fail_receive(Status::Flushed);
        }
    }

    #[inline(always)]
    fn claim_receive(&mut self) -> bool {
        self.claimed = self.claimed
            || match &mut self.receives {
                Receives::Own(queue) => queue.claim(&mut self.claim),
                other => {
                    let claimed = other.srq().is_some_and(|srq| srq.claim(&mut self.claim));
                    self.shared_claims += u64::from(claimed);
                    claimed
                }
            };
        self.claimed
    }

    fn fail_receive(&mut self, status: Status) {
        self.errors.count(status);
        self.errors.lost_receives += 1;
        let completion = Completion::bare(self.claim.wr_id, self.qpn, status, Opcode::Receive);
        self.complete_receive(completion, false);
    }

    #[inline]
    fn complete_receive(&mut self, completion: Completion, solicited: bool) {
        self.claimed = false;
        self.receive_bytes = self.receive_bytes.wrapping_add(completion.len.into());
        self.cqes.push(Cqe { completion, side: Side::Receive, solicited, frees: 1 });
        if let Receives::Domain(_, Some(srq)) = &self.receives {
            self.served.push(srq.clone());
        }
    }
}
