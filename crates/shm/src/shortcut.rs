//! A requester's direct copies: which requests take them, and in what chunks.
//!
//! A WRITE or READ needs no record. A request that takes a receive sends its last word through the
//! ring, and a SEND its first fragment too, in answer to which the peer grants the receive's buffer.

use memory::{LocalBuffer, WORD, tail_len};
use os::thread::Direction;
use progress::tuning::{
    BYTES_PER_TURN, FRAGMENT, HEAD_START, LONG_SEND, SHARED_IF_RELAXED, SHARED_IN_STREAM,
    SHARED_SINGLY,
};
use queue::{Access, Address, Memory, Operation, QueuePair, Remote, Rights, SendWqe};
use transport::{Place, Shortcut};

use crate::direct::{Copier, PeerRange};
use crate::offer::{Offer, Transfer};
use crate::sharing::Offered;
use crate::{ConnHeader, Link};

const CHUNK: u64 = BYTES_PER_TURN as u64;
const PAGE: u64 = 4096;

impl Transfer {
    /// `None` for a kind of request that always takes the ring.
    #[inline]
    pub(crate) fn of(send: &SendWqe) -> Option<Self> {
        let is_long = LONG_SEND.contains(&send.len);
        let (transfer, remote) = match send.operation {
            Operation::Write { remote, immediate } if is_long || immediate.is_none() => {
                (Self::Write, remote)
            }
            Operation::Read { remote } => (Self::Read, remote),
            Operation::Send { .. } if is_long => return Some(Self::Send),
            _ => return None,
        };
        (send.len > 0 && remote.key.window().is_none()).then_some(transfer)
    }

    /// The rights that it needs in the requester's region and in the responder's.
    pub(crate) fn needs(self) -> (Access, Access) {
        match self {
            Self::Write => (Access::empty(), Access::REMOTE_WRITE),
            Self::Read => (Access::LOCAL_WRITE, Access::REMOTE_READ),
            Self::Send => (Access::empty(), Access::LOCAL_WRITE),
        }
    }
}

/// Where the direct copies of a request begin.
#[inline]
pub(crate) fn start_of(send: &SendWqe) -> u32 {
    if matches!(send.operation, Operation::Send { .. }) { FRAGMENT } else { 0 }
}

#[inline]
pub(crate) fn takes_receive(send: &SendWqe) -> bool {
    !matches!(send.operation, Operation::Read { .. } | Operation::Write { immediate: None, .. })
}

/// Which chunks the peer is offered half of.
#[derive(Clone, Copy)]
pub(crate) enum Offering {
    Never,
    /// The peer's program may be spinning for this request, on the core that its help would take.
    Singly,
    InStream,
}

/// What is left of a QP's oldest request.
pub(crate) struct Job<'a, M> {
    pub link: &'a Link,
    pub copier: &'a Copier,
    pub conn_header: &'a ConnHeader,
    pub memory: &'a M,
    pub qp: &'a QueuePair,
    pub send: &'a SendWqe,
    pub transfer: Transfer,
    pub place: Place,
}

impl<M: Memory> Job<'_, M> {
    /// Copies a chunk. After a failure some of the request may have been copied, but never its last
    /// byte, so that it can be sent through the ring as if nothing had happened.
    #[inline]
    pub fn advance(&self, offering: Offering, offered: &mut Option<Offered>) -> Shortcut {
        let Some((remote, target)) = self.granted() else { return Shortcut::None };
        let (left, offset) = (self.left(), self.place.offset);
        let tail = tail_len(target.0, left.into()) as u32;
        let is_tail_apart = takes_receive(self.send) || !os::memory::STORES_IN_ORDER;
        if left == tail && takes_receive(self.send) {
            return if offset > start_of(self.send) { Shortcut::End } else { Shortcut::None };
        }
        // A chunk never ends inside an aligned word.
        let most = (CHUNK - target.0 % WORD) as u32;
        let (whole, body) = (most.min(left), most.min(left - tail));
        let is_offered = match offering {
            Offering::Never => false,
            Offering::Singly => whole >= SHARED_SINGLY,
            Offering::InStream => {
                whole >= SHARED_IN_STREAM
                    || whole >= SHARED_IF_RELAXED && self.has_relaxed_order(remote)
            }
        };
        if is_offered {
            let own =
                ((target.0 + u64::from(body / 2 + HEAD_START)) / PAGE * PAGE - target.0) as u32;
            let takes_tail = (target.0 + u64::from(whole)).is_multiple_of(WORD)
                && self.has_relaxed_order(remote);
            *offered = self.offer(remote, own, if takes_tail { whole } else { body } - own);
            if let Some(offered) = offered {
                return match self.copy(remote, target, own) {
                    true => Shortcut::Copied(own),
                    false => offered.abandon(),
                };
            }
        }
        // Where stores may overtake each other, only the fence between two chunks keeps the tail last.
        let len = if is_tail_apart && body > 0 { body } else { whole };
        if self.copy(remote, target, len) { Shortcut::Copied(len) } else { Shortcut::None }
    }

    fn left(&self) -> u32 {
        self.send.len - self.place.offset
    }

    /// Whether the program has said that its last byte need not be the last to land. That spares
    /// a third system call, after both halves.
    fn has_relaxed_order(&self, remote: Remote) -> bool {
        let access = match self.transfer {
            _ if takes_receive(self.send) => None,
            Transfer::Read => {
                let local = self.qp.buffer_at(self.send.len - 1, 1);
                local.and_then(|it| self.memory.region(it.key)).map(|region| region.access)
            }
            _ => self.copier.regions.access(remote.key),
        };
        access.is_some_and(|access| access.contains(Access::RELAXED_ORDERING))
    }

    /// Offers the peer `len` bytes, from `skip` bytes ahead on.
    fn offer(&self, remote: Remote, skip: u32, len: u32) -> Option<Offered> {
        // A bad key must stop the request before any of it has left.
        self.qp
            .visit(self.qp.oldest_send(), self.place.offset, skip, self.memory, |_| Ok(()))
            .ok()?;
        let local = self.qp.buffer_at(self.place.offset + skip, len)?;
        self.link.offer(&Offer {
            transfer: self.transfer,
            requester: self.conn_header.source,
            epoch: self.conn_header.epoch.0,
            pd: self.qp.config().pd,
            local,
            responder: self.conn_header.destination,
            remote: remote.advanced(skip),
            len,
        })
    }

    #[inline]
    fn copy(&self, remote: Remote, start: Address, len: u32) -> bool {
        let Some(mut copying) = self.copier.begin(self.send.len) else { return false };
        let _local_keys_stay = os::memory::Access::begin();
        let direction =
            if self.transfer == Transfer::Read { Direction::Read } else { Direction::Write };
        let range = PeerRange { start, len, qpn: self.conn_header.destination, key: remote.key };
        LocalBuffer::empty(direction)
            .fill(self.qp, (self.place.offset, len), start, self.memory)
            .is_some_and(|it| copying.copy(it, range, || self.granted() == Some((remote, start))))
    }

    /// Where the rest of the request lies in the peer's memory, if the peer allows all of it.
    #[inline]
    fn granted(&self) -> Option<(Remote, Address)> {
        let (grants, to) = (&self.copier.grants, self.conn_header);
        let grant = grants.granted(to.destination);
        if (grant.requester, grant.epoch) != (to.source, to.epoch) {
            return None;
        }
        let (remote, rights) = match self.send.operation {
            // Copies are never in flight together, which would hide that the peer takes too few.
            Operation::Read { .. } if self.qp.attributes().max_rd_atomic > grant.depth => {
                return None;
            }
            Operation::Read { remote } | Operation::Write { remote, .. } => (remote, grant.rights),
            _ => {
                let receive = grants.granted_receive(to.destination, self.place.psn)?;
                let rights = Rights { access: Access::LOCAL_WRITE, ..grant.rights };
                (receive.part(0, self.send.len)?, rights)
            }
        };
        let (remote, (_, needed)) = (remote.advanced(self.place.offset), self.transfer.needs());
        Some((remote, self.copier.regions.resolve(rights, needed, remote, self.left())?))
    }
}
