//! The receiving half of an RC or UC connection.

use std::collections::VecDeque;

use queue::{
    Atomic, Cqe, Fault, Inbound, LastPacket, Memory, Note, Opcode, Operation, QueuePair, Refusal,
    Remote, limits,
};
use wire::Psn;

use crate::link::NO_PAYLOAD;
use crate::{Nak, Reply, Request, RequestOp, Response, ResponseLink};

#[derive(Debug, Default)]
pub struct Responder {
    expected: Psn,
    /// The latest packet that was refused or came after a gap. One NAK is enough for those that
    /// follow it, until the requester goes back.
    latest_refused: Option<Psn>,
    ack_due: bool,
    /// What the latest atomics returned, since a repeated one must not run twice.
    atomics: VecDeque<(Psn, u64)>,
}

impl Responder {
    /// For a QP that has just entered RTR.
    pub fn new(qp: &QueuePair) -> Self {
        Self { expected: qp.attributes().rq_psn, ..Self::default() }
    }

    pub fn expected_psn(&self) -> Psn {
        self.expected
    }

    pub fn owes_acknowledgement(&self) -> bool {
        self.ack_due
    }

    /// Handles a request from the QP's peer, and returns whether it was new and carried out.
    /// Call [`Self::acknowledge`] before the QP's completions become visible.
    #[inline(always)]
    pub fn on_request(
        &mut self,
        qp: &mut QueuePair,
        request: &Request,
        payload: &(impl Inbound + ?Sized),
        link: &mut impl ResponseLink,
        memory: &impl Memory,
    ) -> bool {
        let reliable = qp.config().qp_type.is_reliable();
        if !qp.state().receives() {
            if reliable {
                self.reply(link, request.psn, Reply::Dropped);
            }
            return false;
        }
        qp.hear_from_peer();
        let is_write = matches!(request.op, RequestOp::Write { .. });
        memory.before_request(qp.qpn(), qp.attributes().destination, is_write);
        if !reliable {
            return self.on_unreliable(qp, request, payload, memory);
        }
        if request.psn != self.expected {
            self.on_out_of_order(qp, request, link, memory);
            return false;
        }
        let selected = request.srq.map_or(Ok(()), |number| qp.select_srq(number));
        let outcome = selected.and_then(|()| self.execute(qp, request, payload, link, memory));
        if request.srq.is_some() {
            qp.release_srq();
        }
        match outcome {
            Ok(()) => {
                (self.expected, self.latest_refused) = (request.psn + request.packets, None);
                qp.note(|qp| served(qp, request, payload.size()));
            }
            Err(refusal) => {
                memory.finish_writes();
                self.refuse(qp, link, request.psn, refusal);
            }
        }
        outcome.is_ok()
    }

    /// Like [`Self::on_request`] for a whole RC SEND that needs no acknowledgement, but it can
    /// only succeed: it changes nothing unless it returns the completion.
    #[inline(always)]
    pub fn on_express(
        &mut self,
        qp: &mut QueuePair,
        psn: Psn,
        last_packet: LastPacket,
        payload: &impl Inbound,
        memory: &impl Memory,
    ) -> Option<Cqe> {
        if psn != self.expected {
            return None;
        }
        let cqe = qp.receive_express(payload, last_packet, memory)?;
        self.expected = psn + qp.attributes().mtu.packets(payload.size());
        self.latest_refused = None;
        Some(cqe)
    }

    /// Asks for the rest of a message again, unless that has been done.
    pub(crate) fn report_gap(&mut self, link: &mut impl ResponseLink) {
        if self.latest_refused.is_none() {
            self.latest_refused = Some(self.expected);
            self.reply(link, self.expected, Reply::Nak(Nak::Sequence));
        }
    }

    /// For a link on which a request that gets no response counts as acknowledged.
    #[inline]
    pub fn waive_acknowledgement(&mut self) {
        self.ack_due = false;
    }

    /// Sends one acknowledgement for all requests so far, if any lacks one.
    #[inline]
    pub fn acknowledge(&mut self, link: &mut impl ResponseLink) {
        if std::mem::take(&mut self.ack_due) {
            let ack = Response { psn: self.expected.previous(), reply: Reply::Ack };
            let _ = link.respond(ack, NO_PAYLOAD);
        }
    }

    #[inline(always)]
    fn execute(
        &mut self,
        qp: &mut QueuePair,
        request: &Request,
        payload: &(impl Inbound + ?Sized),
        link: &mut impl ResponseLink,
        memory: &impl Memory,
    ) -> Result<(), Refusal> {
        if !is_well_formed(qp, request, payload.size()) {
            return Err(qp.refuse_malformed());
        }
        qp.check_depth(request.in_flight)?;
        match request.op {
            RequestOp::Read { remote, len, extent } => {
                self.acknowledge(link);
                read(qp, request.psn, remote, len, extent, link, memory)
            }
            RequestOp::Atomic { remote, atomic } => {
                let previous = qp.run_atomic(remote, atomic, memory)?;
                if self.atomics.len() >= limits::MAX_RD_ATOMIC.into() {
                    self.atomics.pop_front();
                }
                self.atomics.push_back((request.psn, previous));
                self.reply(link, request.psn, Reply::Atomic { previous });
                Ok(())
            }
            RequestOp::Command { remote, command } => {
                qp.run_command(remote, command, memory)?;
                self.reply(link, request.psn, Reply::Done);
                Ok(())
            }
            _ => place(qp, request, payload, memory).map(|()| self.ack_due = true),
        }
    }

    #[cold]
    fn on_out_of_order(
        &mut self,
        qp: &mut QueuePair,
        request: &Request,
        link: &mut impl ResponseLink,
        memory: &impl Memory,
    ) {
        let psn = request.psn;
        memory.finish_writes();
        if !psn.precedes(self.expected) {
            return match self.latest_refused.replace(psn) {
                Some(latest) if !psn.precedes(latest) => self.reply(link, psn, Reply::Dropped),
                _ => self.reply(link, self.expected, Reply::Nak(Nak::Sequence)),
            };
        }
        match request.op {
            RequestOp::Send { .. } | RequestOp::Write { .. } => self.ack_due = true,
            RequestOp::Read { remote, len, .. } => {
                let data = qp.repeat_read(request.srq, remote, len, memory);
                let data = data.filter(|_| len <= link.read_limit());
                let response = Response { psn, reply: Reply::Data };
                if data.is_none_or(|data| link.respond(response, &data).is_err()) {
                    self.reply(link, psn, Reply::Dropped);
                }
            }
            RequestOp::Command { .. } => self.reply(link, psn, Reply::Done),
            RequestOp::Atomic { .. } => {
                let earlier = self.atomics.iter().rfind(|(done, _)| *done == psn);
                let reply = earlier.map(|&(_, previous)| Reply::Atomic { previous });
                self.reply(link, psn, reply.unwrap_or(Reply::Dropped));
            }
        }
    }

    /// UC follows the sender's PSNs, and loses the whole of a message that has a gap.
    fn on_unreliable(
        &mut self,
        qp: &mut QueuePair,
        request: &Request,
        payload: &(impl Inbound + ?Sized),
        memory: &impl Memory,
    ) -> bool {
        let first = matches!(
            request.op,
            RequestOp::Send { first: true, .. } | RequestOp::Write { target: Some(_), .. }
        );
        if first || request.psn != self.expected {
            qp.abandon_message();
        }
        self.expected = request.psn + request.packets;
        let placed = is_well_formed(qp, request, payload.size())
            && place(qp, request, payload, memory).is_ok();
        if placed {
            qp.note(|qp| served(qp, request, payload.size()));
        } else {
            qp.abandon_message();
        }
        placed
    }

    #[cold]
    fn refuse(&mut self, qp: &QueuePair, link: &mut impl ResponseLink, psn: Psn, why: Refusal) {
        let reply = match why {
            Refusal::NoReceive => Reply::RnrNak { timer: qp.attributes().min_rnr_timer },
            Refusal::InvalidRequest => Reply::Nak(Nak::InvalidRequest),
            Refusal::Access => Reply::Nak(Nak::Access),
            Refusal::Operation => Reply::Nak(Nak::Operation),
        };
        self.latest_refused = Some(psn);
        self.acknowledge(link);
        match qp.responder_error().filter(|_| why != Refusal::NoReceive) {
            Some(responder_error) => link.refuse(Response { psn, reply }, responder_error),
            None => self.reply(link, psn, reply),
        }
    }

    fn reply(&mut self, link: &mut impl ResponseLink, psn: Psn, reply: Reply) {
        self.acknowledge(link);
        let _ = link.respond(Response { psn, reply }, NO_PAYLOAD);
    }
}

#[cold]
fn served(qp: &QueuePair, request: &Request, size: u32) -> Note {
    let (opcode, iova, len) = match request.op {
        RequestOp::Send { first: false, .. } | RequestOp::Write { target: None, .. } => {
            return Note::Continued { len: size };
        }
        RequestOp::Send { .. } => (Opcode::Send, qp.receive_iova(), size),
        RequestOp::Write { target: Some((remote, _)), .. } => (Opcode::Write, remote.iova, size),
        RequestOp::Read { remote, len, .. } => (Opcode::Read, remote.iova, len),
        RequestOp::Atomic { remote, atomic } => {
            (Operation::Atomic { remote, atomic }.opcode(), remote.iova, Atomic::LEN)
        }
        RequestOp::Command { remote, command } => {
            (Operation::Command { remote, command }.opcode(), remote.iova, 0)
        }
    };
    Note::Served { from: qp.attributes().destination, psn: Some(request.psn), opcode, iova, len }
}

/// Whether a fragment continues what came before it, and was cut by this QP's path MTU.
#[inline(always)]
fn is_well_formed(qp: &QueuePair, request: &Request, size: u32) -> bool {
    let mtu = qp.attributes().mtu;
    let (continues_write, last, len) = match request.op {
        RequestOp::Send { first, last_packet } => {
            ((!first).then_some(false), last_packet.is_some(), size)
        }
        RequestOp::Write { target, last_packet } => {
            (target.is_none().then_some(true), last_packet.is_some(), size)
        }
        _ if size != 0 => return false,
        RequestOp::Read { len, .. } => (None, true, len),
        RequestOp::Atomic { .. } | RequestOp::Command { .. } => (None, true, 0),
    };
    continues_write == qp.arriving_write()
        && request.packets == mtu.packets(len)
        && (last || len == request.packets * mtu.bytes())
}

#[inline(always)]
fn place(
    qp: &mut QueuePair,
    request: &Request,
    payload: &(impl Inbound + ?Sized),
    memory: &impl Memory,
) -> Result<(), Refusal> {
    let last_packet = match request.op {
        RequestOp::Send { first, last_packet } => {
            if first {
                qp.begin_send()?;
            }
            last_packet
        }
        RequestOp::Write { target, last_packet } => {
            if let Some((remote, len)) = target {
                qp.begin_write(remote, len);
            }
            last_packet
        }
        _ => return Err(qp.refuse_malformed()),
    };
    if request.copied > 0 {
        qp.pass_copied(request.copied);
    }
    let placed = qp.place(payload, last_packet, memory);
    // After an RNR NAK, a copied WRITE comes again as the first fragment of its message.
    if placed.is_err() && request.copied > 0 {
        qp.abandon_message();
    }
    placed
}

fn read(
    qp: &mut QueuePair,
    psn: Psn,
    remote: Remote,
    len: u32,
    extent: u32,
    link: &mut impl ResponseLink,
    memory: &impl Memory,
) -> Result<(), Refusal> {
    if len > link.read_limit() {
        return Err(qp.refuse_malformed());
    }
    let data = qp.begin_read(remote, len, extent, memory)?;
    link.respond(Response { psn, reply: Reply::Data }, &data)
        .map_err(|Fault| qp.refuse_read(remote, len, memory))
}
