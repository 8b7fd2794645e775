//! Handing what a peer has sent to the QPs that it is for.

use std::time::Instant;

use shm::{Incoming, Link, Receiver, Urgency, WholeSend};

use super::Engine;
use super::peers::Inlet;
use crate::qp::Live;

/// How much one drain may take from one peer.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    pub records: u32,
    /// Receive completions. Running further ahead than the application consumes would use up its
    /// posted receives, and stall a fast sender with RNR.
    pub receives: usize,
    pub urgency: Urgency,
}

impl Budget {
    /// All that a ring can hold.
    pub const BACKLOG: Self =
        Self { records: shm::RING_SLOTS, receives: usize::MAX, urgency: Urgency::Now };

    fn is_spent(&self) -> bool {
        self.records == 0 || self.receives == 0
    }
}

struct Step {
    budget: Budget,
    /// False if a QP holds a request back.
    flowing: bool,
    /// Whether outcomes were taken.
    settled: bool,
}

impl Engine {
    /// Returns whether there was anything to do.
    #[inline(always)]
    pub(super) fn drain(&self, inlet: &mut Inlet, budget: Budget) -> bool {
        let has_work = inlet.receiver.has_work(&inlet.link, budget.urgency);
        if has_work {
            inlet.held_back = match self.is_delaying() {
                false => !self.work_through(&inlet.link, &mut inlet.receiver, budget),
                true => !self.work_through_due(inlet),
            };
            inlet.stirred = true;
        }
        has_work && !inlet.held_back
    }

    /// Takes what we first saw a delay ago. Returns false if there is no such thing.
    #[cold]
    fn work_through_due(&self, Inlet { link, receiver, due, .. }: &mut Inlet) -> bool {
        let (now, (written, passed)) = (Instant::now(), receiver.request_counts(link));
        if due.back().is_none_or(|(_, count)| *count != written) {
            due.push_back((now + self.delay(), written));
        }
        // Nobody looks at a closed link again.
        let is_due = |(time, _): &mut (Instant, u32)| *time <= now || link.is_closed();
        let Some((_, end)) = std::iter::from_fn(|| due.pop_front_if(is_due)).last() else {
            return false;
        };
        let records = (end.wrapping_sub(passed) as i32).clamp(0, shm::RING_SLOTS as i32) as u32;
        receiver.has_work(link, Urgency::Now);
        self.work_through(link, receiver, Budget { records, ..Budget::BACKLOG })
    }

    /// Returns false if a QP holds a request back.
    #[inline(never)]
    fn work_through(&self, link: &Link, receiver: &mut Receiver, mut budget: Budget) -> bool {
        let (mut settled, mut flowing) = (false, true);
        loop {
            let next = if budget.is_spent() { None } else { receiver.whole_send(link) };
            settled |= self.take_outcomes(link, receiver);
            let Some(whole_send) = next else { break };
            let receive = |send: WholeSend| {
                self.qps
                    .with(send.destination(), |it| it.receive_express(self, link, receiver, &send))
            };
            if whole_send.and_then(receive) == Some(true) {
                (budget.records, budget.receives) = (budget.records - 1, budget.receives - 1);
                continue;
            }
            let Some(step) = self.take_any(link, receiver, budget) else { break };
            (budget, flowing, settled) = (step.budget, step.flowing, settled | step.settled);
            if !flowing {
                break;
            }
        }
        receiver.finish(link);
        if link.has_new_room(settled) {
            self.use_room(link);
        }
        flowing
    }

    #[cold]
    fn use_room(&self, link: &Link) {
        while let Some(qpn) = link.next_waiting() {
            self.qps.with(qpn, |live| live.on_room(self));
            if link.is_full_again() {
                break;
            }
        }
    }

    /// Takes at least all that were known at the start, since each settles a slot of the ring.
    /// Returns whether there were any.
    #[inline(always)]
    fn take_outcomes(&self, link: &Link, receiver: &mut Receiver) -> bool {
        let mut taken = 0;
        while taken < shm::RING_SLOTS {
            if receiver.has_response(link) {
                let Some(()) = self.take_response(link, receiver) else { break };
            } else {
                let Some(run) = receiver.take_acknowledged(link) else { break };
                if let Some(run) = run {
                    self.qps.with(
                        run.qpn,
                        #[inline(always)]
                        |live| live.on_acknowledged(self, link, run),
                    );
                }
            }
            taken += 1;
        }
        taken > 0
    }

    #[inline(never)]
    fn take_response(&self, link: &Link, receiver: &mut Receiver) -> Option<()> {
        receiver.take_response(link, |outcome| {
            self.qps.with(outcome.qpn, |live| live.on_outcome(self, link, outcome));
        })
    }

    /// Takes requests of any kind, if there is room to answer them.
    #[inline(never)]
    fn take_any(&self, link: &Link, receiver: &mut Receiver, mut budget: Budget) -> Option<Step> {
        let request = receiver.request(link)?;
        let settled = self.take_outcomes(link, receiver);
        let flowing = self.take_requests(link, receiver, request, &mut budget);
        Some(Step { budget, flowing, settled })
    }

    /// Takes `request` and those that follow it to the same QP, under one lock and with
    /// one acknowledgement. Returns false if the QP holds one back.
    #[inline]
    fn take_requests<'a>(
        &self,
        link: &'a Link,
        receiver: &mut Receiver,
        mut request: Incoming<'a>,
        budget: &mut Budget,
    ) -> bool {
        let (destination, mut held_back) = (request.destination(), false);
        let found = self.qps.with(destination, |live| {
            loop {
                held_back = !link.is_closed() && live.holds_back(&request);
                if held_back {
                    break;
                }
                let completions = live.qp.outcomes.len();
                if !live.on_request(self, link, receiver, &request) {
                    drop_request(link, receiver, &request, Some(live));
                }
                receiver.pass_request(&request);
                budget.records -= 1;
                let received = live.qp.outcomes.len() - completions;
                budget.receives = budget.receives.saturating_sub(received);
                // The sender of long fragments is waiting to hear of each.
                if budget.is_spent() || request.is_long() {
                    break;
                }
                match receiver.request(link) {
                    Some(next)
                        if next.destination() == destination && !receiver.has_outcome(link) =>
                    {
                        request = next;
                    }
                    _ => break,
                }
            }
            // The peer hears of its requests before our application does.
            receiver.acknowledge(link);
            live.settle(self);
        });
        if found.is_none() {
            self.on_local_multicast(link, receiver, &request);
            drop_request(link, receiver, &request, None);
            receiver.pass_request(&request);
            receiver.acknowledge(link);
            budget.records -= 1;
        }
        !held_back
    }
}

#[cold]
fn drop_request(link: &Link, receiver: &mut Receiver, incoming: &Incoming, qp: Option<&Live>) {
    if let Some(from) = incoming.envelope().filter(|from| from.reliable) {
        let absent = || "does not exist; it has been destroyed, or dest_qp_num is wrong".into();
        let (excuse, pid) = (qp.map_or_else(absent, |qp| qp.excuse(&from)), std::process::id());
        let why = format_args!("the peer, qp {} of pid {pid}, {excuse}", from.destination);
        receiver.responses(link, &from).drop_request(&incoming.request(from.mtu).0, why);
    }
}
