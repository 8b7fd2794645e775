//! Handing what a peer has sent to the QPs that it is for.

use queue::Piece;
use shm::{Arrival, Incoming, Link, Receiver};
use transport::{Reply, Response, ResponseLink};

use super::Engine;
use super::peers::Inlet;

/// How much one drain may take from one peer.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    /// Requests, and responses apart from those.
    pub records: u32,
    /// Receive completions. Running further ahead than the application consumes would use up its
    /// posted receives, and stall a fast sender with RNR.
    pub receives: usize,
}

impl Budget {
    /// All that a ring can hold.
    pub const BACKLOG: Self = Self { records: shm::RING_SLOTS, receives: usize::MAX };

    fn is_spent(&self) -> bool {
        self.records == 0 || self.receives == 0
    }
}

impl Engine {
    /// Returns whether there was anything to do.
    #[inline]
    pub(super) fn drain(&self, inlet: &mut Inlet, budget: Budget) -> bool {
        let has_work = inlet.receiver.has_work(&inlet.link);
        if has_work {
            self.work_through(&inlet.link, &mut inlet.receiver, budget);
            inlet.stirred = true;
        }
        has_work
    }

    fn work_through(&self, link: &Link, receiver: &mut Receiver, mut budget: Budget) {
        loop {
            let request = if budget.is_spent() { None } else { receiver.request(link) };
            // What the peer answered before it sent this request must complete before it.
            self.take_responses(link, receiver);
            let Some(request) = request else { break };
            self.take_requests(link, receiver, request, &mut budget);
        }
        if receiver.has_new_room(link) {
            while let Some(qpn) = link.next_waiting()
                && self.qps.with(qpn, |live| live.on_room(self)) != Some(false)
            {}
        }
        receiver.finish(link);
    }

    #[inline]
    fn take_responses(&self, link: &Link, receiver: &mut Receiver) {
        for _ in 0..shm::RING_SLOTS {
            let Some(response) = receiver.response(link) else { break };
            self.qps.with(response.destination, |live| {
                live.on_response(self, link, &response);
                live.advance(self);
            });
            receiver.consume_response(link, &response);
        }
    }

    /// Takes `request` and those that follow it on the same connection, under one lock and with
    /// one acknowledgement.
    #[inline]
    fn take_requests<'a>(
        &self,
        link: &'a Link,
        receiver: &mut Receiver,
        mut request: Incoming<'a, Arrival>,
        budget: &mut Budget,
    ) {
        let found = self.qps.with(request.destination, |live| {
            loop {
                let completions = live.qp.outcomes.len();
                if !live.on_request(self, link, receiver, &request) {
                    drop_request(link, receiver, &request.content);
                }
                receiver.consume_request(link, &request);
                budget.records -= 1;
                let received = live.qp.outcomes.len() - completions;
                budget.receives = budget.receives.saturating_sub(received);
                // The sender of long fragments is waiting to hear of each.
                if budget.is_spent() || request.is_long() {
                    break;
                }
                match receiver.request(link) {
                    Some(next) if next.continues(&request) && !receiver.has_response(link) => {
                        request = next;
                    }
                    _ => break,
                }
            }
            live.finish_requests(self, link, receiver, &request.content);
        });
        if found.is_none() {
            drop_request(link, receiver, &request.content);
            receiver.consume_request(link, &request);
            budget.records -= 1;
        }
    }
}

#[cold]
fn drop_request(link: &Link, receiver: &mut Receiver, arrival: &Arrival) {
    if let Arrival::Request(from, request) = arrival
        && from.reliable
    {
        let notice = Response { psn: request.psn, reply: Reply::Dropped };
        let _ = receiver.responses(link, from).respond(notice, Piece::Bytes(&[]));
    }
}
