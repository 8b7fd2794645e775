//! What each message does to the end that it is for. One that fits no rule is dropped.

use std::time::Instant;

use wire::cm::{
    CommId, Datagram, Drep, Dreq, LookupStatus, Mad, Message, Mra, Rej, RejectReason, Rep, Rtu,
    SidrRep, Subject, TimeCode,
};

use super::{Connection, State, Step, ack_timeout};
use crate::{EventKind, PeerOffer, UnreachableCause};

/// What an MRA asks for: about a minute for each retry that the peer has left.
const SERVICE_TIME: TimeCode = TimeCode::new(24);

impl Connection {
    /// Whether `datagram` comes from this end's peer, and not from whoever had or guessed its id.
    pub(super) fn is_from_peer(&self, datagram: &Datagram) -> bool {
        let sender = match &datagram.mad.message {
            Message::Req(_) | Message::SidrReq(_) | Message::SidrRep(_) => None,
            Message::Mra(Mra { ids, .. })
            | Message::Rej(Rej { ids, .. })
            | Message::Rep(Rep { ids, .. }) => {
                Some(ids.sender).filter(|_| self.ids.receiver != CommId::UNKNOWN)
            }
            Message::Rtu(Rtu { ids }) | Message::Drep(Drep { ids }) => Some(ids.sender),
            Message::Dreq(dreq) => Some(dreq.ids.sender),
        };
        datagram.source == self.peer_address && sender.is_none_or(|id| id == self.ids.receiver)
    }

    pub fn receive(&mut self, datagram: &Datagram, now: Instant) -> Step {
        match (&datagram.mad.message, self.state) {
            (Message::Rep(rep), State::ReqSent) => self.take_reply(rep),
            (Message::Rtu(_), State::RepSent) => self.confirm(now),
            (Message::Rej(rej), _) => self.take_rejection(rej, now),
            (Message::SidrRep(result), State::SidrReqSent) => self.take_lookup_result(result),

            // The peer asks again: either the application is slow, or our answer was lost.
            (Message::Req(_), State::ReqReceived) => self.ask_for_time(Subject::Req),
            (Message::Rep(_), State::RepReceived) => self.ask_for_time(Subject::Rep),
            (Message::Rep(_), State::Established) => self.send(Rtu { ids: self.ids }),
            (Message::Mra(mra @ Mra { subject: Subject::Req, .. }), State::ReqSent)
            | (Message::Mra(mra @ Mra { subject: Subject::Rep, .. }), State::RepSent) => {
                self.grant_time(mra, now)
            }

            (Message::Dreq(dreq), State::RepSent | State::Established | State::DreqSent)
                if dreq.receiver_qpn == self.qpn =>
            {
                self.state = State::DreqReceived;
                self.timer = None;
                self.transaction = datagram.mad.transaction;
                Step::event(EventKind::Disconnected { timed_out: false }, &[])
            }
            (Message::Dreq(dreq), State::Timewait | State::Idle) => {
                let ids = dreq.ids.reversed();
                Step { send: Some(datagram.answer(Drep { ids })), ..Step::default() }
            }
            (Message::Drep(_), State::DreqSent | State::DreqReceived) => {
                self.enter_timewait(now);
                Step::event(EventKind::Disconnected { timed_out: false }, &[])
            }
            _ => Step::default(),
        }
    }

    /// Remembers an end whose reply was rejected as stale. Each sending of the request makes at most
    /// one end reply, which bounds the list.
    pub fn spurn(&mut self, replier: CommId) {
        if self.spurned.len() <= self.max_retries.into() {
            self.spurned.push(replier);
        }
    }

    pub fn has_spurned(&self, replier: CommId) -> bool {
        self.spurned.contains(&replier)
    }

    /// The peer has died without a farewell, so this acts as if it had sent one.
    pub fn lose_peer(&mut self, now: Instant) -> Step {
        let ids = self.ids.reversed();
        let message = match self.state {
            State::Established | State::DreqSent => Dreq { ids, receiver_qpn: self.qpn }.into(),
            _ => Rej { ids, reason: RejectReason::CONSUMER, ..Rej::default() }.into(),
        };
        let mad = Mad { transaction: self.transaction, message };
        let (source, destination) = (self.peer_address, self.address);
        self.receive(&Datagram { source, destination, scope: self.scope, mad }, now)
    }

    fn take_reply(&mut self, rep: &Rep) -> Step {
        self.state = State::RepReceived;
        self.timer = None;
        self.ids.receiver = rep.ids.sender;
        self.peer_guid = Some(rep.guid);
        self.terms.take_offer(rep.offer, rep.psn);
        self.terms.ack_timeout = ack_timeout(self.terms.ack_timeout, rep.ack_delay);
        let offer = PeerOffer { offer: rep.offer, retry_count: 0 };
        Step::event(EventKind::ConnectResponse(offer), &rep.private_data.0)
    }

    fn take_rejection(&mut self, rej: &Rej, now: Instant) -> Step {
        match self.state {
            State::ReqSent | State::ReqReceived | State::RepSent
                if rej.reason != RejectReason::STALE_CONNECTION =>
            {
                self.close();
            }
            State::ReqSent
            | State::ReqReceived
            | State::RepSent
            | State::RepReceived
            | State::Established
            | State::DreqSent => self.enter_timewait(now),
            _ => return Step::default(),
        }
        Step::event(EventKind::Rejected(rej.reason), &rej.private_data.0)
    }

    fn take_lookup_result(&mut self, result: &SidrRep) -> Step {
        self.close();
        let event = match result.status {
            LookupStatus::SUCCESS => EventKind::Found { qpn: result.qpn, qkey: result.qkey },
            status => EventKind::Unreachable(UnreachableCause::Lookup(status)),
        };
        Step::event(event, &result.private_data.0)
    }

    fn ask_for_time(&self, subject: Subject) -> Step {
        self.send(Mra { ids: self.ids, subject, service_time: SERVICE_TIME })
    }

    /// Only the first MRA restarts the timer, so that a stream of them cannot hold us for ever.
    fn grant_time(&mut self, mra: &Mra, now: Instant) -> Step {
        let interval = mra.service_time.duration() + self.terms.ack_timeout.duration();
        if let Some(timer) = self.timer.as_mut().filter(|timer| timer.interval < interval) {
            timer.interval = interval;
            timer.due = now + interval;
        }
        Step::default()
    }
}
