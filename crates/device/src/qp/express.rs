//! The express lane of the local link: whole RC SENDs, and acknowledgements, while all is going well.
//!
//! Like a direct copy, it is a shortcut that can only succeed. Each call returns false on any doubt,
//! and the general way then decides.

use queue::{Ending, Rider, SendFlags, Sge, Side};
use shm::{Acknowledged, Link, Receiver, WholeSend};

use super::Live;
use super::live::Route;
use crate::engine::Engine;

impl Live {
    /// Returns whether the SEND was posted.
    #[inline(always)]
    pub(super) fn post_express(
        &mut self,
        engine: &Engine,
        wr_id: u64,
        flags: SendFlags,
        sge: Sge,
    ) -> bool {
        let (Route::Local(route), qp) = (&mut self.route, &mut self.qp) else { return false };
        let (Some(link), Some(mould)) = (&route.link, &route.own_sends) else { return false };
        let Some(psn) = route.requester.express_psn(qp) else { return false };
        if !qp.takes_express(sge, flags) {
            return false;
        }
        // The queue's own copy is made while the message is on its way.
        let ending = Ending { rider: Rider::None, solicited: flags.contains(SendFlags::SOLICITED) };
        let message = (psn, sge.len, ending);
        let sent = link.send_express(
            mould,
            message,
            #[inline(always)]
            |room| qp.read_express(sge, flags, engine, |from| room.copy_from(from)),
        );
        if sent {
            qp.post_express(wr_id, sge, flags, engine);
            route.requester.sent_express(sge.len, qp.attributes().mtu);
        }
        sent
    }

    /// Returns whether the SEND was received and passed.
    #[inline(always)]
    pub fn receive_express(
        &mut self,
        engine: &Engine,
        link: &Link,
        receiver: &mut Receiver,
        send: &WholeSend,
    ) -> bool {
        let Route::Local(route) = &mut self.route else { return false };
        let Some((_, mould)) = route.granted.as_ref().filter(|_| route.uses(link)) else {
            return false;
        };
        let Some(outlet) = &self.outlets[Side::Receive as usize] else { return false };
        let Some((psn, ending, payload)) = send.open(mould) else { return false };
        let Some(outcome) = route.responder.on_express(&mut self.qp, psn, ending, &payload, engine)
        else {
            return false;
        };
        self.behind_since = None;
        self.counts.note_receives(&self.qp);
        // The peer hears of its request before our application does.
        receiver.pass_express(link, send);
        if !outlet.deliver_one(&outcome) {
            self.on_broken_cq(engine);
        }
        true
    }

    #[inline(always)]
    pub fn on_acknowledged(&mut self, engine: &Engine, link: &Link, run: Acknowledged) {
        let Route::Local(route) = &mut self.route else { return };
        if route.envelope.epoch != run.epoch || !route.uses(link) {
            return;
        }
        let (Some(outlet), mut delivered) = (&self.outlets[Side::Send as usize], true) else {
            return;
        };
        let done = route.requester.acknowledge_express(
            &mut self.qp,
            run.end,
            #[inline(always)]
            |qp, outcome| {
                self.counts.note_sends(qp);
                delivered &= outlet.deliver_one(outcome);
            },
        );
        // The last requests may have been unsignaled.
        self.counts.note_sends(&self.qp);
        if !delivered {
            self.on_broken_cq(engine);
        } else if !done {
            self.on_outcome(engine, link, &run.into());
        }
    }
}
