//! Whole requests and their acknowledgements in the fewest steps, while all is going well.

use queue::{Cqe, QpState, QueuePair};
use wire::{Mtu, Psn};

use super::transmit::MOST_IN_FLIGHT;
use super::{Requester, Timer};

impl Requester {
    /// Whether all that was posted has left, and only acknowledgements are awaited.
    #[inline(always)]
    fn is_steady(&self, qp: &QueuePair) -> bool {
        qp.state() == QpState::Rts
            && self.next.index == qp.next_send()
            && matches!(self.timer, Timer::Off)
            && self.rd_atomic_ends.is_empty()
    }

    /// The PSN of a request that is about to be posted on an RC QP, if nothing would hold it back.
    #[inline(always)]
    pub fn express_psn(&self, qp: &QueuePair) -> Option<Psn> {
        (self.is_steady(qp) && self.in_flight() < MOST_IN_FLIGHT).then_some(self.next.psn)
    }

    /// That request has left, in one fragment.
    #[inline(always)]
    pub fn sent_express(&mut self, len: u32, mtu: Mtu) {
        let next = self.next.after_message(len, mtu);
        (self.next, self.max_sent) = (next, next);
    }

    /// Retires the whole requests before `end`, and returns whether that acknowledges all packets
    /// before it. If not, hand the acknowledgement to [`Self::on_response`].
    #[inline(always)]
    pub fn acknowledge_express(
        &mut self,
        qp: &mut QueuePair,
        end: Psn,
        mut complete: impl FnMut(&QueuePair, &Cqe),
    ) -> bool {
        let (mut unacked, mtu) = (self.unacked, qp.attributes().mtu);
        if !self.is_steady(qp) || unacked.offset != 0 || end - unacked.psn > self.in_flight() {
            return false;
        }
        while unacked.psn != end {
            let Some(len) = qp.send(unacked.index).map(|send| send.len) else { break };
            if mtu.packets(len) > end - unacked.psn {
                break;
            }
            unacked = unacked.after_message(len, mtu);
            if let Some(cqe) = qp.finish_send_express() {
                complete(qp, &cqe);
            }
            self.on_progress();
        }
        self.unacked = unacked;
        unacked.psn == end
    }
}
