//! Taking a peer's records off a link, and answering them.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use queue::{Fault, Piece};
use transport::{Outbound, Response, ResponseLink};
use wire::Qpn;

use crate::link::FRAGMENT;
use crate::ring::{Corrupt, Position, Producer, Record};
use crate::{Arrival, Envelope, Epoch, Incoming, Link, record};

/// A request causes at most an acknowledgement of those before it, and a response of its own.
const RESPONSES_PER_REQUEST: u32 = 2;

/// The receiving end of one [`Link`], which each call is given. One thread uses it at a time, and
/// calls [`Self::finish`] after each batch.
#[derive(Default)]
pub struct Receiver {
    requests: Position,
    responses: Position,
    answers: Producer,
    consumed: bool,
    answered: bool,
}

impl Receiver {
    /// Whether a record can be handled, or a QP that waited for room can go on.
    #[inline]
    pub fn has_work(&self, link: &Link) -> bool {
        let answers = link.ours().responses();
        self.has_response(link)
            || link.theirs().requests().has_record(self.requests)
                && (!answers.producer_waits() || answers.has_new_room())
            || self.has_new_room(link)
    }

    #[inline]
    pub fn has_response(&self, link: &Link) -> bool {
        link.theirs().responses().has_record(self.responses)
    }

    /// Whether it is time for [`Link::next_waiting`].
    #[inline]
    pub fn has_new_room(&self, link: &Link) -> bool {
        link.ours().requests().has_new_room()
    }

    /// The next request or datagram, if there is room to answer it.
    #[inline]
    pub fn request<'a>(&mut self, link: &'a Link) -> Option<Incoming<'a, Arrival>> {
        let request =
            checked(link, link.theirs().requests().peek(self.requests), record::parse_request)?;
        os::memory::prefetch(link.theirs().requests().later_slot(self.requests, 1));
        let answers = link.ours().responses();
        if answers.producer_waits() {
            answers.stop_waiting();
        }
        // A peer that has gone needs no answers, but what it sent before is still delivered.
        (answers.has_room(&mut self.answers, RESPONSES_PER_REQUEST, FRAGMENT) || link.is_closed())
            .then_some(request)
    }

    #[inline]
    pub fn consume_request(&mut self, link: &Link, request: &Incoming<Arrival>) {
        link.theirs().requests().consume(&mut self.requests, &request.record);
        self.consumed = true;
    }

    #[inline]
    pub fn response<'a>(&self, link: &'a Link) -> Option<Incoming<'a, (Epoch, Response)>> {
        checked(link, link.theirs().responses().peek(self.responses), record::parse_response)
    }

    #[inline]
    pub fn consume_response(&mut self, link: &Link, response: &Incoming<(Epoch, Response)>) {
        link.theirs().responses().consume(&mut self.responses, &response.record);
        self.consumed = true;
    }

    /// The way back to the sender of a request.
    #[inline]
    pub fn responses<'a>(&'a mut self, link: &'a Link, to: &Envelope) -> Responses<'a> {
        Responses { receiver: self, link, requester: to.source, epoch: to.epoch }
    }

    /// Tells the peer of our answers, and of room that it waits for.
    #[inline]
    pub fn finish(&mut self, link: &Link) {
        let made_room = || {
            fence(SeqCst);
            link.theirs().requests().producer_waits() || link.theirs().responses().producer_waits()
        };
        if self.answered || self.consumed && made_room() {
            link.ring_bell();
        }
        (self.answered, self.consumed) = (false, false);
    }
}

/// A record that makes no sense ends the link.
#[inline]
fn checked<'a, T>(
    link: &Link,
    record: Result<Option<Record<'a>>, Corrupt>,
    parse: impl FnOnce(Record<'a>) -> Result<T, Corrupt>,
) -> Option<T> {
    record.transpose()?.and_then(parse).map_err(|Corrupt| link.close()).ok()
}

pub struct Responses<'a> {
    receiver: &'a mut Receiver,
    link: &'a Link,
    requester: Qpn,
    epoch: Epoch,
}

impl ResponseLink for Responses<'_> {
    #[inline]
    fn read_limit(&self) -> u32 {
        FRAGMENT
    }

    #[inline]
    fn respond(&mut self, response: Response, payload: Piece) -> Result<(), Fault> {
        let (ring, producer) = (self.link.ours().responses(), &mut self.receiver.answers);
        // Room was checked before the request was handed over, unless the peer has gone.
        let Some(vacancy) = ring.reserve(producer, payload.size()) else { return Ok(()) };
        if payload.size() > 0 {
            record::fill(vacancy.payload, &payload)?;
        }
        vacancy.publish(producer, record::response_header(self.requester, self.epoch, response));
        self.receiver.answered = true;
        Ok(())
    }
}
