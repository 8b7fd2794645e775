//! Cutting posted requests into fragments.

use queue::{
    LastPacket, Local, Memory, Note, Operation, QpState, QpType, QueuePair, SendFlags, SendWqe,
    WqeError,
};
use wire::Psn;

use super::{Requester, Timer};
use crate::link::Fragment;
use crate::{Clock, Place, Request, RequestLink, RequestOp, Shortcut, Unsent};

/// Leaves room below [`Psn::WINDOW`] for the fragment that crosses it.
pub(super) const MOST_IN_FLIGHT: u32 = Psn::WINDOW / 2;

/// Why the next request was not sent.
enum Stop {
    Wait,
    WqeError(WqeError),
    Fault,
    /// It sends nothing.
    Local(Local),
}

impl From<Unsent> for Stop {
    fn from(unsent: Unsent) -> Self {
        if unsent == Unsent::Fault { Self::Fault } else { Self::Wait }
    }
}

impl Requester {
    /// Sends all that may be sent now.
    #[inline]
    pub fn transmit(
        &mut self,
        qp: &mut QueuePair,
        link: &mut impl RequestLink,
        memory: &impl Memory,
        clock: &impl Clock,
    ) {
        if !qp.state().sends() || matches!(self.timer, Timer::Pause(_)) {
            return;
        }
        if qp.config().qp_type == QpType::Uc && self.next.index < qp.oldest_send() {
            // Requests that were posted in SQE have been flushed without us.
            self.next.index = qp.oldest_send();
        }
        while self.has_unsent(qp) {
            if let Err(stop) = self.send_next(qp, link, memory, clock) {
                // Requests finish in order, so any other is tried again when it is the oldest.
                let is_due = !matches!(stop, Stop::Wait) && self.next.index == qp.oldest_send();
                if !(is_due && self.finish_unsent(qp, stop, memory)) {
                    break;
                }
            }
        }
    }

    /// Finishes the oldest request without sending it, and returns whether it has succeeded.
    #[cold]
    fn finish_unsent(&mut self, qp: &mut QueuePair, stop: Stop, memory: &impl Memory) -> bool {
        let outcome = match stop {
            Stop::Wait => return false,
            Stop::WqeError(WqeError::Lost) => Ok(()),
            Stop::WqeError(wqe_error) => Err(qp.explain(wqe_error)),
            Stop::Fault => Err(qp.explain_fault(memory)),
            Stop::Local(local) => qp.run_local(local, memory),
        };
        match outcome {
            Ok(()) => self.finish_without_packets(qp),
            Err(cause) => self.fail(qp, cause),
        }
        outcome.is_ok()
    }

    /// The request has used no PSNs, since the responder never saw it.
    #[inline]
    fn finish_without_packets(&mut self, qp: &mut QueuePair) {
        qp.finish_send();
        self.next.index = self.next.index.next();
        (self.unacked, self.max_sent) = (self.next, self.next);
    }

    #[inline]
    fn must_wait(&self, qp: &QueuePair, send: &SendWqe, link: &impl RequestLink) -> bool {
        if self.in_flight() == 0 {
            return false;
        }
        let fenced = send.flags.contains(SendFlags::FENCE)
            && self.next.offset == 0
            && self.rd_atomic_ends.front().is_some_and(|&end| !self.next.psn.precedes(end));
        let is_new = self.next.psn == self.max_sent.psn;
        let depth = usize::from(qp.attributes().max_rd_atomic.max(1));
        // The rest would be dropped again if the peer is still not ready.
        let is_probing = self.has_met_rnr && self.next.psn != self.unacked.psn;
        fenced
            || is_probing
            || is_new
                && (self.in_flight() >= MOST_IN_FLIGHT
                    || send.operation.is_rd_atomic() && self.rd_atomic_ends.len() >= depth
                    || self.next.offset == link.shortcut_start(send) && link.awaits_shortcut(send))
    }

    /// `None` if the request must be sent as packets.
    #[inline]
    fn try_shortcut(
        &mut self,
        qp: &mut QueuePair,
        send: &SendWqe,
        link: &mut impl RequestLink,
    ) -> Option<Result<(), Stop>> {
        let start = link.shortcut_start(send);
        if qp.config().qp_type != QpType::Rc || self.in_flight() > 0 || self.next.offset != start {
            return None;
        }
        let before = std::mem::take(&mut self.copied);
        match link.take_shortcut(qp, Place { offset: start + before, psn: self.next.psn }) {
            Shortcut::None => return None,
            Shortcut::Later => {
                self.copied = before;
                return Some(Err(Stop::Wait));
            }
            Shortcut::End => {
                self.ends_in_packet = Some((self.next.index, before));
                self.next.offset += before;
                (self.unacked, self.max_sent) = (self.next, self.next);
                return None;
            }
            Shortcut::Copied(len) if before + len == send.len => self.finish_without_packets(qp),
            Shortcut::Copied(len) => self.copied = before + len,
        }
        Some(Ok(()))
    }

    #[inline]
    fn send_next(
        &mut self,
        qp: &mut QueuePair,
        link: &mut impl RequestLink,
        memory: &impl Memory,
        clock: &impl Clock,
    ) -> Result<(), Stop> {
        let send = *qp.send(self.next.index).ok_or(Stop::Wait)?;
        let is_unbegun =
            self.next.offset == 0 && self.copied == 0 && self.next.psn == self.max_sent.psn;
        match send.wqe_error {
            _ if qp.state() == QpState::Sqd && is_unbegun => Err(Stop::Wait),
            Some(WqeError::Held) => Err(Stop::Wait),
            Some(wqe_error) => Err(Stop::WqeError(wqe_error)),
            None if self.must_wait(qp, &send, link) => Err(Stop::Wait),
            None => match self.try_shortcut(qp, &send, link) {
                Some(outcome) => outcome,
                None => self.send_fragment(qp, &send, link, memory, clock),
            },
        }
    }

    #[inline(always)]
    fn send_fragment(
        &mut self,
        qp: &mut QueuePair,
        send: &SendWqe,
        link: &mut impl RequestLink,
        memory: &impl Memory,
        clock: &impl Clock,
    ) -> Result<(), Stop> {
        let (at, mtu) = (self.next, qp.attributes().mtu);
        let is_rd_atomic = send.operation.is_rd_atomic();
        // A READ that is asked for again must end where it ended before.
        let earlier_end = is_rd_atomic
            .then(|| self.rd_atomic_ends.iter().find(|&&end| at.psn.precedes(end)))
            .flatten();
        let most = if is_rd_atomic { link.read_limit() } else { link.fragment_limit() };
        let limit = earlier_end.map_or(most, |&end| (end - at.psn) * mtu.bytes());
        let len = limit.min(send.len - at.offset);

        let copied =
            self.ends_in_packet.filter(|(index, _)| *index == at.index).map_or(0, |it| it.1);
        let (op, srq) = (op(send, at.offset, len, copied)?, qp.srq_of(at.index));
        let in_flight = send.in_flight.min(qp.attributes().max_rd_atomic);
        let request =
            Request { psn: at.psn, packets: mtu.packets(len), op, srq, in_flight, copied };
        let payload_len = if is_rd_atomic { 0 } else { len };
        let payload = Fragment { qp, index: at.index, offset: at.offset, len: payload_len, memory };
        let heard = match link.send(&request, &payload) {
            Err(Unsent::Unreachable) => false,
            sent => sent.map(|()| true)?,
        };

        let is_new_rd_atomic = is_rd_atomic && earlier_end.is_none();
        // Moved on in registers, since reading it back would wait for the stores to the link.
        let mut next = at;
        let ended = next.advance(len, send.len, mtu);
        self.next = next;
        if self.max_sent.psn.precedes(next.psn) {
            self.max_sent = next;
            if at.offset == 0 {
                qp.note(|_| Note::Sent { index: at.index, psn: at.psn });
            }
        }
        if is_new_rd_atomic {
            self.rd_atomic_ends.push_back(self.next.psn);
        }
        if qp.config().qp_type == QpType::Uc {
            self.unacked = self.next;
            if ended {
                qp.finish_send();
            }
        } else if !heard {
            self.start_ack_timer(qp, clock);
        }
        Ok(())
    }
}

#[inline(always)]
fn op(send: &SendWqe, offset: u32, len: u32, copied: u32) -> Result<RequestOp, Stop> {
    let first = offset == copied;
    let solicited = send.flags.contains(SendFlags::SOLICITED);
    let last_packet =
        |imm_or_inv| (offset + len == send.len).then_some(LastPacket { imm_or_inv, solicited });
    Ok(match send.operation {
        Operation::Send { imm_or_inv } => {
            RequestOp::Send { first, last_packet: last_packet(imm_or_inv) }
        }
        Operation::Write { remote, immediate } => RequestOp::Write {
            target: first.then_some((remote, send.len)),
            last_packet: last_packet(immediate.into()),
        },
        Operation::Read { remote } => {
            RequestOp::Read { remote: remote.advanced(offset), len, extent: send.len - offset }
        }
        Operation::Atomic { remote, atomic } => RequestOp::Atomic { remote, atomic },
        Operation::Command { remote, command } => RequestOp::Command { remote, command },
        Operation::Local(local) => return Err(Stop::Local(local)),
    })
}
