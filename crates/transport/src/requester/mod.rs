//! The sending half of an RC or UC connection.

mod responses;
mod transmit;

use std::collections::VecDeque;
use std::time::Instant;

use queue::{QpState, QueuePair, Status, Ticket};
use wire::{Mtu, Psn};

use crate::{Clock, timing};

/// A place in the stream of requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Cursor {
    ticket: Ticket,
    offset: u32,
    psn: Psn,
}

impl Cursor {
    /// Moves over `len` bytes of a message of `total`, and returns whether that ends it.
    #[inline]
    fn advance(&mut self, len: u32, total: u32, mtu: Mtu) -> bool {
        self.psn += mtu.packets(len);
        self.offset += len;
        let ended = self.offset == total;
        if ended {
            (self.ticket, self.offset) = (self.ticket.next(), 0);
        }
        ended
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Timer {
    #[default]
    Off,
    Answer(Instant),
    /// Nothing is sent until then.
    NotReady(Instant),
}

#[derive(Debug, Default)]
pub struct Requester {
    /// The first packet that has not been acknowledged.
    oldest: Cursor,
    /// The next packet to send. A resend moves it back.
    next: Cursor,
    /// The first PSN that has never been sent.
    frontier: Psn,
    /// The PSN after each unanswered READ or atomic request, oldest first.
    fetch_ends: VecDeque<Psn>,
    /// Resends since the last progress.
    retries: u8,
    rnr_retries: u8,
    /// A gap has caused a resend, so more signs of the same gap need none.
    recovering: bool,
    timer: Timer,
}

impl Requester {
    /// For a QP that has just entered RTS from RTR.
    pub fn new(qp: &QueuePair) -> Self {
        let psn = qp.attributes().sq_psn;
        let start = Cursor { ticket: qp.oldest_send(), offset: 0, psn };
        Self { oldest: start, next: start, frontier: psn, ..Self::default() }
    }

    /// The PSN that the next new request gets.
    pub fn next_psn(&self) -> Psn {
        self.frontier
    }

    /// When [`Self::on_timer`] is next due.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        match self.timer {
            Timer::Off => None,
            Timer::Answer(deadline) | Timer::NotReady(deadline) => Some(deadline),
        }
    }

    /// Transmit afterwards.
    pub fn on_timer(&mut self, qp: &mut QueuePair, now: Instant) {
        if self.deadline().is_none_or(|deadline| deadline > now) {
            return;
        }
        let expired = std::mem::take(&mut self.timer);
        if qp.state() == QpState::Rts && matches!(expired, Timer::Answer(_)) {
            self.retry(qp);
        }
    }

    /// No answer will come for what is in flight, so its timeout begins to count.
    pub fn expect_silence(&mut self, qp: &QueuePair, clock: &impl Clock) {
        if self.timer == Timer::Off
            && self.in_flight() > 0
            && let Some(timeout) = timing::ack_timeout(qp.attributes().timeout)
        {
            self.timer = Timer::Answer(clock.now() + timeout);
        }
    }

    /// PSNs that have been sent and not acknowledged.
    #[inline]
    fn in_flight(&self) -> u32 {
        self.frontier - self.oldest.psn
    }

    /// Goes back to the oldest packet, if a retry is left.
    fn retry(&mut self, qp: &mut QueuePair) {
        if self.retries >= qp.attributes().retry_count {
            return self.fail(qp, Status::RetryExceeded);
        }
        self.retries += 1;
        self.next = self.oldest;
        self.timer = Timer::Off;
    }

    #[cold]
    fn fail(&mut self, qp: &mut QueuePair, status: Status) {
        qp.fail_send(status);
        // A UC QP may return to RTS, and then goes on after the flushed requests.
        let end = Cursor { ticket: qp.oldest_send(), offset: 0, psn: self.frontier };
        (self.oldest, self.next, self.timer) = (end, end, Timer::Off);
    }
}
