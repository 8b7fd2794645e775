//! Sending a QP's requests and datagrams over a link.

use memory::WORD;
use progress::tuning::{FRAGMENT, LONG_DIRECT_COPY, SHORT_WRITE, WRITER_PREFETCH};
use progress::{CopyWay, Work};
use queue::{Fault, Memory, Piece, QueuePair, SendWqe};
use transport::{Datagram, Outbound, Place, Request, RequestLink, RequestOp, Shortcut, Unsent};
use wire::{Grh, Qpn};

use crate::Offered;
use crate::direct::Copier;
use crate::offer::Transfer;
use crate::ring::{Header, Producer, Reservation};
use crate::shortcut::{self, Job, Offering};
use crate::{ConnHeader, Link, record};

/// One QP's use of a link. Dropping it rings the peer's doorbell, if anything was sent.
pub struct Sender<'a, M> {
    link: &'a Link,
    conn_header: &'a ConnHeader,
    memory: &'a M,
    offered: &'a mut Option<Offered>,
    work: Work,
    /// The bytes that it has moved of the middle of long requests, and how.
    moved: Option<(CopyWay, u32)>,
    was_cut_short: bool,
    unannounced: bool,
    pub may_copy_directly: bool,
    /// Whether more requests are likely to follow at once, and whether many are.
    pub is_stream: bool,
    pub is_long_stream: bool,
}

impl Link {
    #[inline]
    pub fn sender<'a, M>(
        &'a self,
        conn_header: &'a ConnHeader,
        memory: &'a M,
        offered: &'a mut Option<Offered>,
    ) -> Sender<'a, M> {
        Sender {
            link: self,
            conn_header,
            memory,
            offered,
            work: Work::NONE,
            moved: None,
            was_cut_short: false,
            unannounced: false,
            may_copy_directly: true,
            is_stream: false,
            is_long_stream: false,
        }
    }

    /// A peer that has read nothing for [`Self::DATAGRAM_TIMEOUT`] loses the datagrams that find no room,
    /// or it would hold up those for everybody else. After `Full`, try again by then.
    pub fn send_datagram(
        &self,
        datagram: &Datagram,
        payload: &impl Outbound,
    ) -> Result<(), Unsent> {
        let path = &datagram.destination.path;
        let grh = Grh {
            source: path.source,
            destination: path.vector.destination,
            traffic_class: path.vector.traffic_class,
            flow_label: path.vector.flow_label,
            hop_limit: path.vector.hop_limit,
            payload_len: Grh::datagram_len(
                payload.size(),
                datagram.last_packet.imm_or_inv.is_some(),
            ),
        };
        let payload = Prefixed(&grh.encode(), payload);
        match self.push(
            datagram.source,
            datagram.destination.qpn,
            record::datagram_header(datagram),
            &payload,
        ) {
            Err(Unsent::Full) if self.is_stuck() => return Err(Unsent::Unreachable),
            pushed => pushed?,
        }
        self.ring_doorbell();
        Ok(())
    }

    #[inline(always)]
    fn push(
        &self,
        qpn: Qpn,
        to: Qpn,
        header: Header,
        payload: &impl Outbound,
    ) -> Result<(), Unsent> {
        let (ring, tx) = (self.ours().requests(), &mut *self.tx.lock());
        if self.is_closed() {
            return Err(Unsent::Unreachable);
        }
        let turn = tx.turn.take_if(|(holder, _)| *holder == qpn);
        // Nobody overtakes those who wait, or a QP with a long message would refill the
        // ring with each acknowledgement.
        let is_first = tx.waiting.is_empty() || turn.is_some();
        let reservation = is_first.then(|| ring.reserve(&mut tx.producer, payload.size()));
        let Some(reservation) = reservation.flatten() else {
            match turn {
                Some((_, false)) => tx.waiting.push_front(qpn),
                _ => tx.waiting.push(qpn),
            }
            // Messages may wait in the ring for a receive, but only if no other QP does too.
            let holds_up_others = to != tx.last_destination || tx.waiting.len() > 1;
            if holds_up_others && ring.producer_waits() {
                ring.mark_contended();
            }
            return Err(Unsent::Full);
        };
        if turn.is_some() {
            tx.turn = Some((qpn, true));
        }
        tx.last_destination = to;
        record::fill(reservation.payload, payload)?;
        self.publish(reservation, &mut tx.producer, header);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn publish(
        &self,
        reservation: Reservation,
        producer: &mut Producer,
        header: Header,
    ) {
        let ring = self.ours().requests();
        reservation.publish(producer, header);
        ring.mark_written(producer);
        if let Some(slot) = ring.free_slot(producer, WRITER_PREFETCH) {
            os::memory::prefetch_for_write(slot);
        }
    }
}

impl<'a, M> Sender<'a, M> {
    /// Ends the QP's turn.
    #[inline]
    pub fn finish(self, qp: &QueuePair) -> Work {
        let is_long_send = |it| Transfer::of(it).is_some() && shortcut::takes_receive(it);
        if let Some((way, bytes)) = self.moved
            && qp.send(qp.oldest_send()).is_some_and(is_long_send)
        {
            self.link.long_sends.lock().count(way, bytes, os::clock::uptime);
        }
        self.work
    }

    #[inline]
    fn count_moved(&mut self, way: CopyWay, bytes: u32) {
        self.moved = Some((way, bytes + self.moved.map_or(0, |(_, before)| before)));
    }

    /// For a request that could be copied directly, and has not begun to be.
    #[inline]
    fn prefers_ring(&self, send: &SendWqe) -> bool {
        match shortcut::takes_receive(send) {
            true => self.link.long_sends.lock().way() == CopyWay::Ring,
            false => {
                self.is_long_stream && send.len <= SHORT_WRITE && !send.operation.is_rd_atomic()
            }
        }
    }

    /// Whether the QP's turn has ended before its requests did. The caller must give it another.
    #[inline]
    pub fn was_cut_short(&self) -> bool {
        self.was_cut_short
    }

    #[inline]
    fn copier_for(&self, send: &SendWqe) -> Option<(&'a Copier, Transfer)> {
        let is_open =
            |it: &&Copier| self.may_copy_directly && !it.is_refused() && !self.link.is_closed();
        Transfer::of(send).and_then(|it| Some((self.link.copier.as_ref().filter(is_open)?, it)))
    }

    #[inline]
    fn ends_turn(&mut self) -> bool {
        self.was_cut_short = self.work >= Work::TURN;
        self.was_cut_short
    }
}

impl<M: Memory> RequestLink for Sender<'_, M> {
    #[inline]
    fn fragment_limit(&self) -> u32 {
        FRAGMENT
    }

    #[inline(always)]
    fn send(&mut self, request: &Request, payload: &impl Outbound) -> Result<(), Unsent> {
        if self.ends_turn() {
            return Err(Unsent::Full);
        }
        let to = self.conn_header.destination;
        let (qpn, header) = (
            self.conn_header.source,
            record::request_header(
                self.conn_header,
                request,
                self.link.theirs().requests().read_count(),
            ),
        );
        if let Some(operands) = record::operands(&request.op) {
            self.link.push(qpn, to, header, &Piece::Bytes(&operands))?;
        } else {
            self.link.push(qpn, to, header, payload)?;
        }
        self.work += Work::REQUEST + Work::copy(payload.size());
        if let RequestOp::Send { first: false, last_packet: None }
        | RequestOp::Write { target: None, last_packet: None } = request.op
        {
            self.count_moved(CopyWay::Ring, payload.size());
        }
        // The peer should begin on a long message while we go on copying.
        self.unannounced = payload.size() < FRAGMENT;
        if !self.unannounced {
            self.link.ring_doorbell();
        }
        Ok(())
    }

    #[inline]
    fn shortcut_start(&self, send: &SendWqe) -> u32 {
        shortcut::start_of(send)
    }

    #[inline]
    fn awaits_shortcut(&self, send: &SendWqe) -> bool {
        send.len >= LONG_DIRECT_COPY
            && !self.conn_header.xrc
            && self.copier_for(send).is_some()
            && !self.prefers_ring(send)
    }

    #[inline]
    fn take_shortcut(&mut self, qp: &QueuePair, place: Place) -> Shortcut {
        let shortcut = self.copy_directly(qp, place);
        if let Shortcut::Copied(len) = shortcut {
            self.count_moved(CopyWay::Direct, len);
        }
        shortcut
    }
}

impl<M: Memory> Sender<'_, M> {
    #[inline]
    fn copy_directly(&mut self, qp: &QueuePair, place: Place) -> Shortcut {
        let (link, conn_header, memory) = (self.link, self.conn_header, self.memory);
        let was_offered = self.offered.is_some();
        if was_offered && let Some(settled) = link.settle(self.offered) {
            return settled;
        }
        let Some(send) = qp.send(qp.oldest_send()) else { return Shortcut::None };
        let has_begun = place.offset > shortcut::start_of(send);
        let Some((copier, transfer)) =
            self.copier_for(send).filter(|_| has_begun || !self.prefers_ring(send))
        else {
            return Shortcut::None;
        };
        let left = send.len - place.offset;
        // The last word is not worth another turn.
        if (left == send.len || left > WORD as u32) && self.ends_turn() {
            return Shortcut::Later;
        }
        let has_more = qp.next_send().since(qp.oldest_send()) > 1;
        let job = Job { link, copier, conn_header, memory, qp, send, transfer, place };
        // A half that has come back is not offered again.
        let offers = match was_offered {
            true => Offering::Never,
            false if self.is_stream || has_more => Offering::InStream,
            false => Offering::Singly,
        };
        let advanced = job.advance(offers, self.offered);
        if let Shortcut::Copied(len) = advanced {
            self.work += Work::SYSTEM_CALL + Work::copy(len);
        }
        advanced
    }
}

impl<M> Drop for Sender<'_, M> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.unannounced {
            self.link.ring_doorbell();
        }
    }
}

struct Prefixed<'a, T>(&'a [u8], &'a T);

impl<T: Outbound> Outbound for Prefixed<'_, T> {
    fn size(&self) -> u32 {
        self.0.len() as u32 + self.1.size()
    }

    fn pieces(&self, mut visitor: impl FnMut(Piece) -> Result<(), Fault>) -> Result<(), Fault> {
        visitor(Piece::Bytes(self.0))?;
        self.1.pieces(visitor)
    }
}
