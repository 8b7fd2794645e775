//! One end of a connection on the wire (IBTA volume 1, §12.9): what each call and timer does.
//!
//! `inbound` has what each message does, and `table` finds the end that a message is for.

mod inbound;
mod table;
#[cfg(test)]
mod tests;

use std::fmt;
use std::time::{Duration, Instant};

use wire::cm::{
    CommId, Datagram, Drep, Dreq, Ece, EndKey, Ids, LookupStatus, Mad, Message, Offer, PrivateData,
    Rej, RejectReason, Rep, Req, Role, Rtu, ServiceId, SidrRep, Subject, TimeCode,
};
use wire::{Gid, Psn, Qpn};

pub(crate) use self::table::{Connections, PeerQp};
use crate::{Error, EventKind, IdKey, Result, UD_QKEY, UnreachableCause};

/// How long we give a peer to answer, and how often we ask again: 16 tries of about 4 s.
pub(crate) const RESPONSE_TIME: TimeCode = TimeCode::new(20);
pub(crate) const MAX_RETRIES: u8 = 15;
/// How long our devices may take to acknowledge a packet.
pub(crate) const ACK_DELAY: TimeCode = TimeCode::new(15);

/// The specification's states, less those for an MRA, which here only lengthens the timer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionState {
    ReqSent,
    ReqReceived,
    RepSent,
    RepReceived,
    Established,
    DreqSent,
    DreqReceived,
    Timewait,
    SidrReqSent,
    SidrReqReceived,
    /// It is over.
    Idle,
}

use ConnectionState as State;

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ReqSent => "REQ_SENT",
            Self::ReqReceived => "REQ_RCVD",
            Self::RepSent => "REP_SENT",
            Self::RepReceived => "REP_RCVD",
            Self::Established => "ESTABLISHED",
            Self::DreqSent => "DREQ_SENT",
            Self::DreqReceived => "DREQ_RCVD",
            Self::Timewait => "TIMEWAIT",
            Self::SidrReqSent => "SIDR_REQ_SENT",
            Self::SidrReqReceived => "SIDR_REQ_RCVD",
            Self::Idle => "IDLE",
        })
    }
}

/// What the messages so far have settled for this end's QP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub peer_qpn: Qpn,
    pub receive_psn: Psn,
    pub send_psn: Psn,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub ack_timeout: TimeCode,
    pub peer_ece: Ece,
}

impl Terms {
    /// What the peer issues, we serve, and the other way round.
    fn take_offer(&mut self, offer: Offer, psn: Psn) {
        self.peer_qpn = offer.qpn;
        self.send_psn = psn;
        self.responder_resources = offer.initiator_depth;
        self.initiator_depth = offer.responder_resources;
        self.rnr_retry_count = offer.rnr_retry_count;
        self.peer_ece = offer.ece;
    }
}

/// What one input leads to.
#[derive(Debug, Default)]
pub(crate) struct Step {
    pub send: Option<Datagram>,
    pub event: Option<EventKind>,
    pub private_data: Vec<u8>,
}

impl Step {
    fn event(event: EventKind, private_data: &[u8]) -> Self {
        Self { send: None, event: Some(event), private_data: private_data.to_vec() }
    }
}

#[derive(Clone, Debug)]
struct Timer {
    due: Instant,
    interval: Duration,
    retries_left: u8,
    /// What to send again. Timewait has nothing.
    message: Option<Box<Message>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Connection {
    /// `None` once the id has been destroyed.
    pub owner: Option<IdKey>,
    pub terms: Terms,
    state: State,
    key: EndKey,
    /// As this end sends them.
    ids: Ids,
    address: Gid,
    peer_address: Gid,
    scope: u32,
    guid: u64,
    /// Known once the peer has made its offer.
    peer_guid: Option<u64>,
    qpn: Qpn,
    service: ServiceId,
    transaction: u64,
    retry_interval: Duration,
    max_retries: u8,
    timer: Option<Timer>,
    /// The application asked to disconnect while the RTU was on its way.
    disconnect_when_established: bool,
    /// The ends whose replies were rejected as stale, while this one went on asking.
    spurned: Vec<CommId>,
}

impl Connection {
    fn new(key: EndKey, state: State, ids: Ids, guid: u64, outbound: &Datagram) -> Self {
        Self {
            owner: None,
            terms: Terms::default(),
            state,
            key,
            ids,
            address: outbound.source,
            peer_address: outbound.destination,
            scope: outbound.scope,
            guid,
            peer_guid: None,
            qpn: Qpn::default(),
            service: outbound.request().map(|(service, _)| service).unwrap_or_default(),
            transaction: outbound.mad.transaction,
            retry_interval: RESPONSE_TIME.duration(),
            max_retries: MAX_RETRIES,
            timer: None,
            disconnect_when_established: false,
            spurned: Vec::new(),
        }
    }

    /// The end that sends `request`, which is a REQ or a SIDR_REQ from `id`.
    pub fn active(id: CommId, guid: u64, request: &Datagram, now: Instant) -> (Self, Step) {
        let key = EndKey { role: Role::Active, requester: request.source, request: id };
        let ids = Ids { sender: id, receiver: CommId::UNKNOWN };
        let mut end = Self::new(key, State::SidrReqSent, ids, guid, request);
        if let Message::Req(req) = &request.mad.message {
            end.state = State::ReqSent;
            end.qpn = req.offer.qpn;
            end.retry_interval += req.path.ack_timeout.duration();
            end.terms = Terms {
                receive_psn: req.psn,
                responder_resources: req.offer.responder_resources,
                initiator_depth: req.offer.initiator_depth,
                retry_count: req.retry_count,
                ack_timeout: req.path.ack_timeout,
                ..Terms::default()
            };
        }
        let step = end.send_until_answered(request.mad.message.clone(), now);
        (end, step)
    }

    /// The end that has received `request`, and will expect packets from `psn` on.
    pub fn passive(id: CommId, key: EndKey, guid: u64, request: &Datagram, psn: Psn) -> Self {
        let ids = Ids { sender: id, receiver: key.request };
        let outbound = request.answer(request.mad.message.clone());
        let mut end = Self::new(key, State::SidrReqReceived, ids, guid, &outbound);
        if let Message::Req(req) = &request.mad.message {
            let Req { retry_count, path, .. } = *req;
            end.state = State::ReqReceived;
            end.peer_guid = Some(req.guid);
            end.retry_interval = req.sender_response_time.duration();
            end.max_retries = req.max_cm_retries;
            end.terms =
                Terms { receive_psn: psn, retry_count, ack_timeout: path.ack_timeout, ..end.terms };
            end.terms.take_offer(req.offer, req.psn);
        }
        end
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn accept(&mut self, offer: Offer, private_data: &[u8], now: Instant) -> Result<Step> {
        match self.state {
            State::ReqReceived => {
                // The options of a reply are in the terms of the requester's vendor.
                let ece = Ece { vendor: self.terms.peer_ece.vendor, ..offer.ece };
                let rep = Rep {
                    ids: self.ids,
                    guid: self.guid,
                    offer: Offer { ece, ..offer },
                    psn: self.terms.receive_psn,
                    ack_delay: ACK_DELAY,
                    private_data: padded(private_data)?,
                };
                self.qpn = offer.qpn;
                self.terms.responder_resources = offer.responder_resources;
                self.terms.initiator_depth = offer.initiator_depth;
                self.state = State::RepSent;
                Ok(self.send_until_answered(rep.into(), now))
            }
            State::SidrReqReceived => {
                let found = self.lookup_result(LookupStatus::SUCCESS, padded(private_data)?);
                self.close();
                Ok(self.send(SidrRep { qpn: offer.qpn, qkey: UD_QKEY, ..found }))
            }
            _ => Err(self.refuse("accept")),
        }
    }

    pub fn reject(
        &mut self,
        reason: RejectReason,
        private_data: &[u8],
        now: Instant,
    ) -> Result<Step> {
        let step = match self.state {
            State::ReqReceived | State::RepReceived | State::RepSent => {
                self.send(Rej { reason, private_data: padded(private_data)?, ..self.rejection() })
            }
            State::SidrReqReceived => {
                self.send(self.lookup_result(LookupStatus::REJECTED, padded(private_data)?))
            }
            _ => return Err(self.refuse("reject")),
        };
        self.finish(now);
        Ok(step)
    }

    /// The active end's QP is ready.
    pub fn establish(&mut self) -> Result<Step> {
        if self.state != State::RepReceived {
            return Err(self.refuse("establish"));
        }
        self.state = State::Established;
        Ok(self.send(Rtu { ids: self.ids }))
    }

    /// The passive end's QP has had a packet, which is as good as an RTU.
    pub fn notify(&mut self, now: Instant) -> Result<Step> {
        match self.state {
            State::RepSent => Ok(self.confirm(now)),
            State::Established => Err(Error::AlreadyEstablished),
            _ => Err(self.refuse("confirm")),
        }
    }

    pub fn disconnect(&mut self, now: Instant) -> Step {
        match self.state {
            State::Established => {
                self.state = State::DreqSent;
                self.send_until_answered(self.disconnection().into(), now)
            }
            State::DreqReceived => {
                self.enter_timewait(now);
                self.send(Drep { ids: self.ids })
            }
            // Data overtakes an RTU easily here, so the application may be done before it comes.
            State::RepSent => {
                self.disconnect_when_established = true;
                Step::default()
            }
            _ => Step::default(),
        }
    }

    /// What the peer is told if this end vanishes now, with its id or its process. For the latter
    /// the broker keeps a copy, the on-exit message.
    pub fn farewell(&self) -> Option<Datagram> {
        let message: Message = match self.state {
            State::ReqSent => {
                let guid = self.guid.to_be_bytes();
                let info = PrivateData::padded(&guid)?;
                Rej {
                    reason: RejectReason::TIMEOUT,
                    info,
                    info_len: guid.len() as u8,
                    ..self.rejection()
                }
                .into()
            }
            State::ReqReceived | State::RepSent | State::RepReceived => self.rejection().into(),
            State::Established => self.disconnection().into(),
            State::DreqReceived => Drep { ids: self.ids }.into(),
            State::SidrReqReceived => {
                self.lookup_result(LookupStatus::REJECTED, PrivateData::default()).into()
            }
            State::DreqSent | State::Timewait | State::SidrReqSent | State::Idle => return None,
        };
        self.send(message).send
    }

    /// The id has gone. The farewell is sent once, and nothing waits for an answer.
    pub fn abandon(&mut self, now: Instant) -> Step {
        let send = self.farewell();
        self.owner = None;
        self.finish(now);
        Step { send, ..Step::default() }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timer.as_ref().map(|timer| timer.due)
    }

    /// The deadline has passed.
    pub fn expire(&mut self, now: Instant) -> Step {
        let Some(timer) = &mut self.timer else { return Step::default() };
        if let (Some(message), 1..) = (timer.message.clone(), timer.retries_left) {
            timer.retries_left -= 1;
            timer.due = now + timer.interval;
            return self.send(*message);
        }
        let event = match self.state {
            State::DreqSent => {
                self.enter_timewait(now);
                return Step::event(EventKind::Disconnected { timed_out: true }, &[]);
            }
            State::Timewait => EventKind::TimewaitExit,
            _ => EventKind::Unreachable(UnreachableCause::TimedOut),
        };
        self.close();
        Step::event(event, &[])
    }

    fn confirm(&mut self, now: Instant) -> Step {
        self.state = State::Established;
        self.timer = None;
        let step =
            if self.disconnect_when_established { self.disconnect(now) } else { Step::default() };
        Step { event: Some(EventKind::Established), ..step }
    }

    /// Ends the connection, through timewait if the peer's QP may have sent packets.
    fn finish(&mut self, now: Instant) {
        match self.state {
            State::RepSent | State::Established | State::DreqSent | State::DreqReceived => {
                self.enter_timewait(now)
            }
            State::Timewait => {}
            _ => self.close(),
        }
    }

    fn enter_timewait(&mut self, now: Instant) {
        let interval = self.terms.ack_timeout.duration();
        self.state = State::Timewait;
        self.timer = Some(Timer { due: now + interval, interval, retries_left: 0, message: None });
    }

    fn close(&mut self) {
        self.state = State::Idle;
        self.timer = None;
    }

    fn send(&self, message: impl Into<Message>) -> Step {
        let mad = Mad { transaction: self.transaction, message: message.into() };
        let datagram = Datagram {
            source: self.address,
            destination: self.peer_address,
            scope: self.scope,
            mad,
        };
        Step { send: Some(datagram), ..Step::default() }
    }

    fn send_until_answered(&mut self, message: Message, now: Instant) -> Step {
        self.timer = Some(Timer {
            due: now + self.retry_interval,
            interval: self.retry_interval,
            retries_left: self.max_retries,
            message: Some(Box::new(message.clone())),
        });
        self.send(message)
    }

    fn rejection(&self) -> Rej {
        let subject = match self.state {
            State::ReqReceived => Subject::Req,
            State::RepReceived => Subject::Rep,
            _ => Subject::Other,
        };
        Rej { ids: self.ids, subject, reason: RejectReason::CONSUMER, ..Rej::default() }
    }

    fn disconnection(&self) -> Dreq {
        Dreq { ids: self.ids, receiver_qpn: self.terms.peer_qpn }
    }

    fn lookup_result(&self, status: LookupStatus, private_data: PrivateData<136>) -> SidrRep {
        let (receiver, service) = (self.ids.receiver, self.service);
        SidrRep { receiver, status, service, private_data, ..SidrRep::default() }
    }

    fn refuse(&self, action: &'static str) -> Error {
        Error::ConnectionState { action, state: self.state }
    }
}

pub(crate) fn padded<const N: usize>(bytes: &[u8]) -> Result<PrivateData<N>> {
    PrivateData::padded(bytes).ok_or(Error::PrivateData { len: bytes.len(), limit: N })
}

/// The ACK timeout that covers a round trip and a device's delay: their sum, as a power of two.
pub(crate) fn ack_timeout(round_trip: TimeCode, delay: TimeCode) -> TimeCode {
    let (shorter, longer) = (round_trip.min(delay).get(), round_trip.max(delay).get());
    TimeCode::new(longer + u8::from(longer - shorter <= 1))
}
