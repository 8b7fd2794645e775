//! Taking a peer's records off a link, answering them, and learning what became of our own.
//!
//! A SEND or WRITE that succeeds gets no response: reading past it acknowledges it. The reader's
//! position is in a cache line that the requester seldom looks at, and also travels on the reader's
//! own SENDs. So a ping-pong moves one cache line each way.

use std::fmt::{self, Write as _};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use arrayvec::ArrayString;
use os::clock::Ticks;
use progress::tuning::*;
use queue::{Fault, Piece, ResponderError};
use transport::{Outbound, Reply, Request, Response, ResponseLink};
use wire::Qpn;

use crate::link::{RING_SLOTS, Ring};
use crate::ring::{Corrupt, Count, Position, Producer, Record};
use crate::{Acknowledged, ConnHeader, Incoming, Link, Payload, RequestResult, WholeSend, record};

/// How soon acknowledgements are wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// Within a microsecond or two, by a caller that will ask again.
    Soon,
    Now,
}

/// The receiving end of one [`Link`], which each call is given. One thread uses it at a time, and
/// calls [`Self::finish`] after each batch.
#[derive(Default)]
pub struct Receiver {
    requests: Position,
    responses: Position,
    answers: Producer,
    /// The oldest of our own requests whose result we do not know. They stay in their ring until then.
    unacked: Position,
    /// How many of them the peer is known to have read.
    read_by_peer: Count,
    looks: Looks,
    /// While a stream is being read: where this batch ends, and when the next may begin.
    batch: Option<(Count, Ticks)>,
    requests_taken: u32,
    took_responses: bool,
    /// Up to where all the requests that wait are known to be for one QP.
    scanned: Option<(Qpn, Position)>,
}

/// When to look at how far the peer has read.
#[derive(Default)]
struct Looks {
    next: Ticks,
    /// Since the last call.
    has_had_request: bool,
    /// The first call after the latest request.
    answered_at: Ticks,
}

impl Looks {
    #[inline(always)]
    fn is_due(&mut self, urgency: Urgency) -> bool {
        let now = Ticks::now();
        let is_quick = |since: Ticks| since.is_shortly_before(now, TICKS_OF_QUICK_ROUND_TRIP);
        if std::mem::take(&mut self.has_had_request) {
            let was_quick = is_quick(std::mem::replace(&mut self.answered_at, now));
            self.next =
                now.after(if was_quick { TICKS_BETWEEN_QUICK_LOOKS } else { TICKS_AFTER_REQUEST });
        }
        let is_due =
            urgency == Urgency::Now || !now.is_shortly_before(self.next, TICKS_AFTER_REQUEST);
        if is_due {
            self.next = now.after(if is_quick(self.answered_at) {
                TICKS_BETWEEN_QUICK_LOOKS
            } else {
                TICKS_BETWEEN_LOOKS
            });
        }
        is_due
    }
}

impl Receiver {
    /// Whether there is a request or a result, or an offer, or a QP that has waited can go on.
    #[inline(always)]
    pub fn has_work(&mut self, link: &Link, urgency: Urgency) -> bool {
        let (ours, answers) = (link.ours().requests(), link.ours().responses());
        if self.has_request(link.theirs().requests(), urgency)
            && (!answers.producer_waits() || answers.has_new_room() || link.is_closed())
        {
            if urgency == Urgency::Now {
                self.read_by_peer = self.read_by_peer.later(ours.read_count());
            }
            return true;
        }
        if ours.has_record(self.unacked) && self.looks.is_due(urgency) {
            self.read_by_peer = self.read_by_peer.later(ours.read_count());
        }
        self.has_result(link)
            || ours.has_new_room()
            || link.theirs().offer().is_open()
            || link.ours().offer().has_news()
    }

    #[inline]
    fn has_request(&mut self, ring: Ring, urgency: Urgency) -> bool {
        match self.batch {
            Some(_) if urgency == Urgency::Now => self.batch = None,
            Some((end, _)) if self.requests.count().precedes(end) => return true,
            Some((_, next)) => {
                let now = Ticks::now();
                if now.is_shortly_before(next, TICKS_BETWEEN_BATCHES) {
                    return false;
                }
                self.begin_batch(ring, now);
            }
            None => {}
        }
        ring.has_record(self.requests)
    }

    /// Goes on in batches for as long as each has more than one request.
    fn begin_batch(&mut self, ring: Ring, now: Ticks) {
        let (start, end) = (self.requests.count(), ring.written_count());
        self.batch = start.plus(1).precedes(end).then_some((end, now.after(TICKS_BETWEEN_BATCHES)));
        for ahead in (0..READER_PREFETCH).take_while(|&ahead| start.plus(ahead).precedes(end)) {
            os::memory::prefetch(ring.later_slot(self.requests, ahead));
        }
    }

    /// How many requests the peer has ever written, and how many we have passed. Both wrap.
    pub fn request_counts(&self, link: &Link) -> (u32, u32) {
        (link.theirs().requests().written_count().0, self.requests.count().0)
    }

    pub fn has_request_or_result(&self, link: &Link) -> bool {
        link.theirs().requests().has_record(self.requests) || self.has_result(link)
    }

    #[inline]
    pub fn has_result(&self, link: &Link) -> bool {
        self.unacked.count().precedes(self.read_by_peer) || self.has_response(link)
    }

    #[inline(always)]
    fn next_record<'a>(&mut self, link: &'a Link) -> Option<Record<'a>> {
        let ring = link.theirs().requests();
        if let Some((end, _)) = self.batch {
            if !self.requests.count().precedes(end) {
                return None;
            }
            if self.requests.count().plus(READER_PREFETCH).precedes(end) {
                os::memory::prefetch(ring.later_slot(self.requests, READER_PREFETCH));
            }
        }
        let record = checked(link, ring.peek(self.requests))?;
        if record.is_none() {
            self.batch = None;
        }
        record
    }

    /// Whether there is a next request, and then whether it is a whole SEND. If it is, take the
    /// results before handling it, as for [`Self::request`].
    #[inline(always)]
    pub fn whole_send<'a>(&mut self, link: &'a Link) -> Option<Option<WholeSend<'a>>> {
        let record = self.next_record(link)?;
        Some(record::whole_send_read_count(record.header).map(|read| {
            self.read_by_peer = self.read_by_peer.later(read);
            WholeSend(record)
        }))
    }

    /// Passes and acknowledges a SEND that has been received.
    #[inline(always)]
    pub fn pass_express(&mut self, link: &Link, send: &WholeSend) {
        self.requests = send.0.after;
        self.requests_taken += 1;
        self.acknowledge(link);
    }

    /// The next request or datagram, if there is room to answer it. Take the results before
    /// handling it: those that the peer knew of when it sent this must complete first.
    #[inline(always)]
    pub fn request<'a>(&mut self, link: &'a Link) -> Option<Incoming<'a>> {
        let record = self.next_record(link)?;
        let request = checked(link, Incoming::check(record))?;
        let read = request.read_count().unwrap_or_else(|| link.ours().requests().read_count());
        self.read_by_peer = self.read_by_peer.later(read);

        let answers = link.ours().responses();
        if answers.producer_waits() {
            answers.stop_waiting();
        }
        self.answers.bulk_limit = link.bulk_limit();
        // A peer that has gone needs no answers, but what it sent before is still delivered.
        (answers.has_room(&mut self.answers, FRAGMENT) || link.is_closed()).then_some(request)
    }

    /// Whether no request waits that is for another QP than `qpn`.
    pub fn all_are_for(&mut self, link: &Link, qpn: Qpn) -> bool {
        let (ring, start) = (link.theirs().requests(), self.requests);
        let is_ahead = |at: &Position| at.count().0.wrapping_sub(start.count().0) <= RING_SLOTS;
        self.scanned.take_if(|(scanned_for, at)| *scanned_for != qpn || !is_ahead(at));
        let (_, at) = self.scanned.get_or_insert((qpn, start));
        while is_ahead(at)
            && let Ok(Some(record)) = ring.peek(*at)
        {
            if record::destination(record.header) != qpn {
                return false;
            }
            *at = record.after;
        }
        !ring.is_contended()
    }

    /// The number of the request that is being handled, or else of the next.
    #[inline]
    pub fn position(&self) -> Count {
        self.requests.count()
    }

    /// An RC request that has had no response by now counts as carried out.
    #[inline]
    pub fn pass_request(&mut self, request: &Incoming) {
        self.requests = request.0.after;
        self.requests_taken += 1;
    }

    /// Acknowledges the requests that have been passed.
    #[inline]
    pub fn acknowledge(&self, link: &Link) {
        // On a closed link a refusal may have found no room, and silence would mean success.
        if !link.is_closed() {
            link.theirs().requests().mark_read(self.requests);
        }
    }

    /// The way back to the sender of the request that is being handled, for one response.
    #[inline]
    pub fn responses<'a>(&'a mut self, link: &'a Link, to: &'a ConnHeader) -> Responses<'a> {
        Responses { receiver: self, link, to }
    }

    /// Whether [`Self::take_response`] is due. If not, all results are [`Self::take_acknowledged`].
    /// Any response to a request that we know to be read is visible by now.
    #[inline(always)]
    pub fn has_response(&self, link: &Link) -> bool {
        link.theirs().responses().has_record(self.responses)
    }

    /// The next run of requests that have succeeded.
    #[inline(always)]
    pub fn take_acknowledged(&mut self, link: &Link) -> Option<Option<Acknowledged>> {
        self.complete_run(link, self.read_by_peer)
    }

    /// Hands over the next response, or else a run of the requests before the one that it answers.
    pub fn take_response(
        &mut self,
        link: &Link,
        handle: impl FnOnce(&RequestResult),
    ) -> Option<()> {
        let responses = link.theirs().responses();
        let record = checked(link, responses.peek(self.responses))??;
        let (request, result) = checked(link, record::parse_response(&record))?;
        if self.unacked.count().precedes(request) {
            return self
                .complete_run(link, request)
                .map(|run| run.map_or((), |run| handle(&run.into())));
        }
        let answered = self.next_unacked(link)?;
        link.ours().requests().consume(&mut self.unacked, &answered);
        handle(&result);
        responses.consume(&mut self.responses, &record);
        self.took_responses = true;
        Some(())
    }

    #[inline(always)]
    fn next_unacked<'a>(&self, link: &'a Link) -> Option<Record<'a>> {
        // The peer cannot have read what we have not sent.
        checked(link, link.ours().requests().peek(self.unacked).and_then(|it| it.ok_or(Corrupt)))
    }

    /// Completes requests of one connection, up to `end`, if there are any. Only RC has a result.
    #[inline(always)]
    fn complete_run(&mut self, link: &Link, end: Count) -> Option<Option<Acknowledged>> {
        if !self.unacked.count().precedes(end) || link.is_corrupt() {
            return None;
        }
        let ring = link.ours().requests();
        let mut last = self.next_unacked(link)?;
        while last.after.count().precedes(end)
            && let Ok(Some(next)) = ring.peek(last.after)
            && record::same_connection(&last, &next)
        {
            last = next;
        }
        ring.consume(&mut self.unacked, &last);
        Some(record::acknowledgement(&last))
    }

    /// Tells the peer of our answers, and of room that it waits for.
    #[inline]
    pub fn finish(&mut self, link: &Link, took_results: bool) {
        let requests = std::mem::take(&mut self.requests_taken);
        if requests == 1 && took_results {
            self.prepare_for_reply(link);
        }
        if requests > 0 {
            if requests > 1 {
                self.batch.get_or_insert_with(|| {
                    (self.requests.count(), Ticks::now().after(TICKS_BETWEEN_BATCHES))
                });
            }
            self.looks.has_had_request = true;
            link.ring_doorbell();
        } else if self.took_responses {
            fence(SeqCst);
            if link.theirs().responses().producer_waits() {
                link.ring_doorbell();
            }
        }
        self.took_responses = false;
    }

    /// A request that has brought the result of our last one is probably part of a ping-pong. The
    /// peer polls the slot of our reply, so its cache line is best fetched while the application works.
    #[inline(always)]
    fn prepare_for_reply(&self, link: &Link) {
        let ours = link.ours().requests();
        if ours.written_count() == self.unacked.count() {
            os::memory::prefetch_for_write(ours.later_slot(self.unacked, 0));
        }
    }
}

/// A record that makes no sense ends the link.
#[inline(always)]
fn checked<T>(link: &Link, result: Result<T, Corrupt>) -> Option<T> {
    if result.is_err() {
        link.mark_corrupt();
    }
    result.ok()
}

pub struct Responses<'a> {
    receiver: &'a mut Receiver,
    link: &'a Link,
    to: &'a ConnHeader,
}

impl Responses<'_> {
    /// Answers a request that no QP will take.
    pub fn drop_request(mut self, request: &Request, why: fmt::Arguments) {
        self.explain(Response { psn: request.psn, reply: Reply::Dropped }, why);
    }

    #[cold]
    fn explain(&mut self, response: Response, why: fmt::Arguments) {
        let mut text = ArrayString::<{ Payload::LONGEST_TEXT }>::new();
        let _ = text.write_fmt(why);
        let _ = self.respond(response, &Piece::Bytes(text.as_bytes()));
    }
}

impl ResponseLink for Responses<'_> {
    #[inline]
    fn read_limit(&self) -> u32 {
        FRAGMENT
    }

    #[inline]
    fn respond(&mut self, response: Response, payload: &impl Outbound) -> Result<(), Fault> {
        let (ring, receiver) = (self.link.ours().responses(), &mut *self.receiver);
        // Room was checked before the request was handed over, unless the peer has gone.
        let Some(reservation) = ring.reserve_promised(&receiver.answers, payload.size()) else {
            return Ok(());
        };
        record::fill(reservation.payload, payload)?;
        let header = record::response_header(self.to, receiver.requests.count(), response);
        reservation.publish(&mut receiver.answers, header);
        Ok(())
    }

    fn refuse(&mut self, response: Response, why: &ResponderError) {
        let (rule, pid, advice) = (why.reason.rule().id(), std::process::id(), why.advice());
        self.explain(response, format_args!("{rule} {why} of pid {pid}; {advice}"));
    }
}
