//! Sending a QP's requests and datagrams over a link.

use queue::{Fault, Memory, Piece, Posted, QueuePair};
use transport::{Datagram, Outbound, Request, RequestLink, Unsent};
use wire::{Grh, Qpn, Slot};

use crate::link::FRAGMENT;
use crate::ring::{Header, Producer, Vacancy};
use crate::{Envelope, Link, record};

/// From this length on, a direct copy is worth waiting for until earlier requests have finished.
const WORTH_WAITING: u32 = 16 << 10;
/// In a stream, a WRITE up to this long is quicker through the ring.
const SHORT_WRITE: u32 = 1 << 10;
/// How many slots ahead the producer claims cache lines.
const PREFETCH: u32 = 6;

/// One QP's use of a link. Dropping it rings the peer's bell, if anything was sent.
pub struct Sender<'a, M> {
    link: &'a Link,
    envelope: &'a Envelope,
    memory: &'a M,
    /// The link on which the QP is among those that wait for room.
    waiting: &'a mut Option<Slot>,
    unannounced: bool,
    pub may_copy_directly: bool,
    /// Whether more requests are likely to follow at once.
    pub is_streaming: bool,
}

impl Link {
    #[inline]
    pub fn sender<'a, M>(
        &'a self,
        envelope: &'a Envelope,
        waiting: &'a mut Option<Slot>,
        memory: &'a M,
    ) -> Sender<'a, M> {
        Sender {
            link: self,
            envelope,
            memory,
            waiting,
            unannounced: false,
            may_copy_directly: true,
            is_streaming: false,
        }
    }

    /// A peer that has read nothing for [`Self::PATIENCE`] loses the datagrams that find no room,
    /// or it would hold up those for everybody else. After `Full`, try again by then.
    pub fn send_datagram(
        &self,
        datagram: &Datagram,
        payload: &impl Outbound,
        waiting: &mut Option<Slot>,
    ) -> Result<(), Unsent> {
        let path = &datagram.destination.path;
        let grh = Grh {
            source: path.source,
            destination: path.vector.destination,
            traffic_class: path.vector.traffic_class,
            flow_label: path.vector.flow_label,
            hop_limit: path.vector.hop_limit,
            payload_len: Grh::datagram_len(payload.size(), datagram.ending.rider.is_some()),
        };
        let payload = Prefixed(&grh.encode(), payload);
        match self.push(datagram.source, waiting, record::datagram_header(datagram), &payload) {
            Err(Unsent::Full) if self.is_stuck() => return Err(Unsent::Unreachable),
            pushed => pushed?,
        }
        self.ring_bell();
        Ok(())
    }

    #[inline(always)]
    fn push(
        &self,
        qpn: Qpn,
        waiting: &mut Option<Slot>,
        header: Header,
        payload: &impl Outbound,
    ) -> Result<(), Unsent> {
        let (ring, outbox) = (self.ours().requests(), &mut *self.outbox.lock());
        if self.is_closed() {
            return Err(Unsent::Unreachable);
        }
        let Some(vacancy) = ring.reserve(&mut outbox.producer, payload.size()) else {
            if waiting.replace(self.peer_slot()) != Some(self.peer_slot()) {
                outbox.waiting.push_back(qpn);
            }
            return Err(Unsent::Full);
        };
        record::fill(vacancy.payload, payload)?;
        self.publish(vacancy, &mut outbox.producer, header);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn publish(&self, vacancy: Vacancy, producer: &mut Producer, header: Header) {
        let ring = self.ours().requests();
        vacancy.publish(producer, header);
        ring.mark_written(producer);
        if let Some(slot) = ring.free_slot(producer, PREFETCH) {
            os::memory::prefetch_for_write(slot);
        }
    }
}

impl<M: Memory> RequestLink for Sender<'_, M> {
    #[inline]
    fn fragment_limit(&self) -> u32 {
        FRAGMENT
    }

    #[inline(always)]
    fn send(&mut self, request: &Request, payload: &impl Outbound) -> Result<(), Unsent> {
        let (qpn, header) = (
            self.envelope.source,
            record::request_header(
                self.envelope,
                request,
                self.link.theirs().requests().read_count(),
            ),
        );
        if let Some(operands) = record::operands(&request.ask) {
            self.link.push(qpn, self.waiting, header, &Piece::Bytes(&operands))?;
        } else {
            self.link.push(qpn, self.waiting, header, payload)?;
        }
        // The peer should begin on a long message while we go on copying.
        self.unannounced = payload.size() < FRAGMENT;
        if !self.unannounced {
            self.link.ring_bell();
        }
        Ok(())
    }

    #[inline]
    fn awaits_shortcut(&self, send: &Posted) -> bool {
        send.len >= WORTH_WAITING
            && self.may_copy_directly
            && !self.envelope.xrc
            && self.link.copier.as_ref().is_some_and(|copier| copier.serves(send).is_some())
    }

    #[inline]
    fn take_shortcut(&mut self, qp: &QueuePair) -> bool {
        let Some(copier) = &self.link.copier else { return false };
        let is_short_write = |send: &Posted| send.len <= SHORT_WRITE && !send.operation.fetches();
        self.may_copy_directly
            && !(self.is_streaming && qp.send(qp.oldest_send()).is_some_and(is_short_write))
            && !self.link.is_closed()
            && copier.copy(self.link.own_desk(), qp, self.envelope, self.memory)
    }
}

impl<M> Drop for Sender<'_, M> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.unannounced {
            self.link.ring_bell();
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
