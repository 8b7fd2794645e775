//! The sending half of an RC or UC connection.

mod express;
mod responses;
mod transmit;

use std::collections::VecDeque;
use std::time::Instant;

use queue::{AckTimeout, Cause, QueuePair, SqIndex};
use wire::{Mtu, Psn};

use crate::{Clock, timing};

/// What `len` bytes of a message weigh on the way and in the receiver's socket buffer, where even
/// an empty packet takes room.
#[inline]
pub fn wire_bytes(len: u32, mtu: Mtu) -> u64 {
    const PER_PACKET: u64 = 256;
    u64::from(len) + PER_PACKET * u64::from(mtu.packets(len))
}

/// A place in the stream of requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Cursor {
    index: SqIndex,
    offset: u32,
    psn: Psn,
    /// The [`wire_bytes`] of all before it.
    wire_bytes: u64,
}

impl Cursor {
    /// Moves over `len` bytes of a message of `total`, and returns whether that ends it.
    #[inline]
    fn advance(&mut self, len: u32, total: u32, mtu: Mtu) -> bool {
        self.psn += mtu.packets(len);
        self.wire_bytes += wire_bytes(len, mtu);
        self.offset += len;
        let ended = self.offset == total;
        if ended {
            (self.index, self.offset) = (self.index.next(), 0);
        }
        ended
    }

    /// From the start of a message to the start of the next.
    #[inline(always)]
    fn after_message(mut self, len: u32, mtu: Mtu) -> Self {
        self.offset = 0;
        self.advance(len, len, mtu);
        self
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Timer {
    #[default]
    Off,
    Answer(Instant),
    /// Nothing is sent until then, as after an RNR NAK.
    Pause(Instant),
}

#[derive(Debug, Default)]
pub struct Requester {
    /// The first packet that has not been acknowledged.
    unacked: Cursor,
    /// The next packet to send. A resend moves it back.
    next: Cursor,
    /// The first packet that has never been sent.
    max_sent: Cursor,
    /// The PSN after each unanswered READ or atomic request, oldest first.
    rd_atomic_ends: VecDeque<Psn>,
    /// How much of the oldest request has gone by a shortcut.
    copied: u32,
    /// The latest request whose shortcut has ended in a packet, and how much it had copied.
    ends_in_packet: Option<(SqIndex, u32)>,
    /// Timeouts and RNR NAKs since the last progress.
    retries: u8,
    rnr_retries: u8,
    has_met_rnr: bool,
    /// A missing response has caused a resend, so those that follow it need none.
    recovering: bool,
    timer: Timer,
    /// The PSN that the peer has asked for, if that is none of ours.
    wanted: Option<Psn>,
    /// The wire bytes before a request that has met RNR, and since when. `None` once that was reported.
    stall: Option<(u64, Option<Instant>)>,
}

impl Requester {
    /// For a QP that has just entered RTS from RTR.
    pub fn new(qp: &QueuePair) -> Self {
        let start =
            Cursor { index: qp.oldest_send(), psn: qp.attributes().sq_psn, ..Cursor::default() };
        Self { unacked: start, next: start, max_sent: start, ..Self::default() }
    }

    /// The PSN that the next new request gets.
    pub fn next_psn(&self) -> Psn {
        self.max_sent.psn
    }

    #[inline]
    pub fn has_unsent(&self, qp: &QueuePair) -> bool {
        qp.send(self.next.index).is_some()
    }

    /// How many requests are not wholly sent, and the length of the first.
    #[inline]
    pub(crate) fn unsent(&self, qp: &QueuePair) -> Option<(u64, u32)> {
        qp.send(self.next.index).map(|send| (qp.next_send().since(self.next.index), send.len))
    }

    /// When [`Self::on_timer`] is next due.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        match self.timer {
            Timer::Off => None,
            Timer::Answer(deadline) | Timer::Pause(deadline) => Some(deadline),
        }
    }

    /// Transmit afterwards.
    pub fn on_timer(&mut self, qp: &mut QueuePair, now: Instant) {
        if self.deadline().is_none_or(|deadline| deadline > now) {
            return;
        }
        let expired = std::mem::take(&mut self.timer);
        if !qp.state().sends() || !matches!(expired, Timer::Answer(_)) {
            return;
        }
        if self.retries >= qp.attributes().retry_count {
            return self.fail(qp, Cause::AckTimeout(self.ack_timeout(qp)));
        }
        self.retries += 1;
        qp.errors.timeouts += 1;
        self.rewind();
    }

    fn ack_timeout(&self, qp: &QueuePair) -> AckTimeout {
        // Once the two ends have agreed, a PSN that is not ours only marks a late answer.
        let answered_before = self.unacked.wire_bytes > 0;
        AckTimeout {
            tries: self.retries + 1,
            timeout: timing::ack_timeout(qp.attributes().timeout).unwrap_or_default(),
            answered_before,
            psns: self.wanted.filter(|_| !answered_before).map(|theirs| (self.unacked.psn, theirs)),
        }
    }

    /// Whether every request that has begun has finished.
    pub fn is_idle(&self) -> bool {
        self.in_flight() == 0 && self.max_sent.offset == 0 && self.copied == 0
    }

    /// No answer will come for what is in flight, so its timeout begins to count.
    pub fn start_ack_timer(&mut self, qp: &QueuePair, clock: &impl Clock) {
        if self.timer == Timer::Off
            && qp.state().sends()
            && self.in_flight() > 0
            && let Some(timeout) = timing::ack_timeout(qp.attributes().timeout)
        {
            self.timer = Timer::Answer(clock.now() + timeout);
        }
    }

    /// PSNs that have been sent and not acknowledged.
    #[inline]
    pub(crate) fn in_flight(&self) -> u32 {
        self.max_sent.psn - self.unacked.psn
    }

    /// The wire bytes up to the oldest packet, up to the next, and up to the first that is new.
    #[inline]
    pub(crate) fn marks(&self) -> [u64; 3] {
        [self.unacked.wire_bytes, self.next.wire_bytes, self.max_sent.wire_bytes]
    }

    pub fn awaits_receive(&self) -> bool {
        matches!(self.timer, Timer::Pause(_))
    }

    /// Goes back to the oldest packet. Only timeouts count as retries, so that a network that
    /// loses packets does not change when a QP gives up.
    pub(crate) fn rewind(&mut self) {
        self.next = self.unacked;
    }

    /// For when it is the link that keeps us from sending. The next packet starts the timeout again.
    pub(crate) fn suspend_timeout(&mut self) {
        if matches!(self.timer, Timer::Answer(_)) {
            self.timer = Timer::Off;
        }
    }

    #[inline(always)]
    fn on_progress(&mut self) {
        (self.retries, self.rnr_retries, self.has_met_rnr, self.recovering) = (0, 0, false, false);
    }

    /// Takes back a rewind that has turned out to be needless.
    pub(crate) fn skip_to_new(&mut self) {
        self.next = self.max_sent;
    }

    #[cold]
    fn fail(&mut self, qp: &mut QueuePair, cause: Cause) {
        qp.fail_send(cause);
        self.copied = 0;
        // A UC QP may return to RTS, and then goes on after the flushed requests.
        let end = Cursor { index: qp.oldest_send(), offset: 0, ..self.max_sent };
        (self.unacked, self.next, self.max_sent, self.timer) = (end, end, end, Timer::Off);
    }
}
