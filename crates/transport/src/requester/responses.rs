//! Retiring requests by their responses.

use std::time::{Duration, Instant};

use queue::{Cause, Failure, Inbound, Memory, Note, Operation, QueuePair, Refusal};

use super::{Requester, Timer};
use crate::{Clock, Nak, Reply, Response, timing};

/// A request that has met RNR for this long is worth a warning.
const STALLED: Duration = Duration::from_secs(3);

/// Long enough for the peer's application to act on the requests that have overtaken a READ.
const BEFORE_REPEATED_READ: Duration = Duration::from_millis(2);

impl Requester {
    /// Transmit afterwards.
    #[inline(always)]
    pub fn on_response(
        &mut self,
        qp: &mut QueuePair,
        Response { psn, reply }: Response,
        payload: &(impl Inbound + ?Sized),
        memory: &impl Memory,
        clock: &impl Clock,
    ) {
        if !qp.state().sends() {
            return;
        }
        let before = psn - self.unacked.psn;
        if reply == Reply::Dropped {
            // Later packets are dropped whenever the oldest was refused, and are sent again with it.
            if before == 0 {
                self.start_ack_timer(qp, clock);
            }
            return;
        }
        if before >= self.in_flight() {
            // The peer counts differently, and will never give an answer that we accept.
            self.wanted = Some(psn + u32::from(reply == Reply::Ack));
            return self.start_ack_timer(qp, clock);
        }
        if !self.acknowledge(qp, before + u32::from(reply == Reply::Ack)) {
            return self.on_missing_response();
        }
        match reply {
            Reply::Ack | Reply::Dropped => {}
            Reply::Data if qp.take_repeated_read() => {
                self.recovering = true;
                self.rewind();
                self.timer = Timer::Pause(clock.now() + BEFORE_REPEATED_READ);
            }
            Reply::Data | Reply::Done => self.on_data(qp, false, payload, memory),
            Reply::Atomic { previous } => {
                self.on_data(qp, true, previous.to_ne_bytes().as_slice(), memory);
            }
            Reply::RnrNak { timer } => self.on_rnr_nak(qp, timer, clock),
            Reply::Nak(Nak::Sequence) => {
                qp.errors.sequence_naks += 1;
                self.rewind();
            }
            Reply::Nak(Nak::InvalidRequest) => {
                self.fail(qp, Cause::Refused(Refusal::InvalidRequest))
            }
            Reply::Nak(Nak::Access) => self.fail(qp, Cause::Refused(Refusal::Access)),
            Reply::Nak(Nak::Operation) => self.fail(qp, Cause::Refused(Refusal::Operation)),
        }
    }

    /// Retires the oldest `packets`. Returns false on meeting a request whose data has not come.
    #[inline(always)]
    fn acknowledge(&mut self, qp: &mut QueuePair, mut packets: u32) -> bool {
        let mtu = qp.attributes().mtu;
        while packets > 0 {
            let total = match qp.send(self.unacked.index) {
                Some(send) if !send.operation.is_rd_atomic() => send.len,
                _ => return false,
            };
            let left = total - self.unacked.offset;
            let covered = packets.min(mtu.packets(left));
            packets -= covered;
            self.progress(qp, left.min(covered * mtu.bytes()), total);
        }
        true
    }

    /// `len` more bytes of the oldest request, which has `total`, are done.
    #[inline(always)]
    fn progress(&mut self, qp: &mut QueuePair, len: u32, total: u32) {
        if self.unacked.advance(len, total, qp.attributes().mtu) {
            qp.finish_send();
        }
        if self.next.psn.precedes(self.unacked.psn) {
            self.next = self.unacked;
        }
        self.on_progress();
        self.timer = Timer::Off;
    }

    fn on_data(
        &mut self,
        qp: &mut QueuePair,
        atomic: bool,
        payload: &(impl Inbound + ?Sized),
        memory: &impl Memory,
    ) {
        let (Some(&send), Some(&end)) = (qp.send(self.unacked.index), self.rd_atomic_ends.front())
        else {
            return self.fail(qp, Cause::BadResponse);
        };
        let (mtu, size, left) =
            (qp.attributes().mtu, payload.size(), send.len - self.unacked.offset);
        let whole_packets = size == left || size < left && size == mtu.packets(size) * mtu.bytes();
        let expected = send.operation.is_rd_atomic()
            && atomic == matches!(send.operation, Operation::Atomic { .. })
            && mtu.packets(size) <= end - self.unacked.psn;
        if !(expected && whole_packets) {
            return self.fail(qp, Cause::BadResponse);
        }
        if qp.place_response(self.unacked.offset, payload, memory).is_err() {
            return self.fail(qp, qp.explain_fault(memory));
        }
        if size == left {
            qp.note(|_| Note::Answered { index: self.unacked.index });
        }
        self.progress(qp, size, send.len);
        if self.unacked.psn == end {
            self.rd_atomic_ends.pop_front();
        }
    }

    fn on_rnr_nak(&mut self, qp: &mut QueuePair, timer: u8, clock: &impl Clock) {
        if matches!(self.timer, Timer::Pause(_)) {
            return;
        }
        qp.errors.rnr_naks += 1;
        if !qp.attributes().retries_rnr_for_ever() {
            if self.rnr_retries >= qp.attributes().rnr_retry {
                return self.fail(qp, Cause::Refused(Refusal::NoReceive));
            }
            self.rnr_retries += 1;
        }
        (self.next, self.retries, self.has_met_rnr) = (self.unacked, 0, true);
        let now = clock.now();
        self.timer = Timer::Pause(now + timing::rnr_delay(timer));
        self.watch_stall(qp, now);
    }

    fn watch_stall(&mut self, qp: &mut QueuePair, now: Instant) {
        self.stall.take_if(|(wire_bytes, _)| *wire_bytes != self.unacked.wire_bytes);
        let (_, since) = self.stall.get_or_insert((self.unacked.wire_bytes, Some(now)));
        if let Some(since) = since.take_if(|since| now - *since >= STALLED)
            && let Some(&send) = qp.send(self.unacked.index)
        {
            qp.failures.push(Failure::Stalled { send, seconds: (now - since).as_secs() });
        }
    }

    /// The data for the oldest request did not arrive, although a later response did.
    fn on_missing_response(&mut self) {
        if !std::mem::replace(&mut self.recovering, true) {
            self.rewind();
        }
    }
}
