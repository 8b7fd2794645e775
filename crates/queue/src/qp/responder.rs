//! The peer's requests. A message is begun, placed fragment by fragment, and finished.

use std::sync::Arc;

use wire::Grh;

use super::Receives;
use crate::{
    Access, Completion, Event, Failure, Fault, ImmOrInv, Inbound, Key, Memory, NakReason, Note,
    Opcode, Origin, Placement, Purpose, QpState, QpType, QueuePair, Remote, ResponderError, Sge,
    Status, Stretch, WindowError, limits,
};

/// Why a request was not carried out. Except for `NoReceive`, a reliable QP is then in the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    NoReceive,
    InvalidRequest,
    Access,
    Operation,
}

/// What the last fragment of a message says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LastPacket {
    pub imm_or_inv: ImmOrInv,
    pub solicited: bool,
}

/// The message that is arriving.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arrival {
    None,
    Send { placed: u32 },
    Write { remote: Remote, len: u32, placed: u32 },
}

impl QueuePair {
    /// Notes that a packet of the connected peer has arrived.
    #[inline]
    pub fn hear_from_peer(&mut self) {
        if !std::mem::replace(&mut self.heard_from_peer, true) && self.state() == QpState::Rtr {
            self.events.push(Event::CommunicationEstablished);
        }
    }

    /// Whether a SEND (`Some(false)`) or a WRITE (`Some(true)`) is partly placed.
    #[inline]
    pub fn arriving_write(&self) -> Option<bool> {
        (self.arrival != Arrival::None).then_some(matches!(self.arrival, Arrival::Write { .. }))
    }

    /// The buffer that a partly placed SEND is filling, if that is one entry in the QP's own PD.
    pub fn arriving_receive(&self) -> Option<Sge> {
        let buffer = self.claim.buffer();
        let is_own = self.arriving_write() == Some(false) && buffer.pd == self.config.pd;
        <[Sge; 1]>::try_from(buffer.sges).ok().filter(|_| is_own).map(|[sge]| sge)
    }

    /// The requester has itself placed the next `len` bytes of the message.
    #[cold]
    pub fn pass_copied(&mut self, len: u32) {
        match &mut self.arrival {
            Arrival::None => {}
            Arrival::Send { placed } => *placed = placed.saturating_add(len),
            Arrival::Write { len: total, placed, .. } => {
                *placed = placed.saturating_add(len).min(*total)
            }
        }
    }

    /// Gives up a partly placed message. Its receive is kept for the next one.
    pub fn abandon_message(&mut self) {
        self.arrival = Arrival::None;
    }

    /// Has an XRC target serve the SRQ with this number until [`Self::release_srq`]. Each fragment
    /// is checked, since the SRQ may be destroyed in the middle of a message.
    pub fn select_srq(&mut self, number: u32) -> Result<(), Refusal> {
        if let Receives::Domain(domain, selected) = &mut self.receives {
            let continues = |srq: &_| selected.as_ref().is_none_or(|held| Arc::ptr_eq(held, srq));
            let Some(srq) = domain.find(number).filter(continues) else {
                return Err(self.refuse(NakReason::NoSrq(number)));
            };
            self.config.pd = selected.insert(srq).pd();
        }
        Ok(())
    }

    /// Does `work` in the PD of an XRC request's SRQ, even while a message for another is arriving.
    #[inline]
    pub fn as_if_for<T>(
        &mut self,
        srq: Option<u32>,
        work: impl FnOnce(&mut Self) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let before = self.config.pd;
        if let (Some(number), Receives::Domain(domain, _)) = (srq, &self.receives) {
            let found = domain.find(number).ok_or_else(|| self.refuse(NakReason::NoSrq(number)));
            self.config.pd = found?.pd();
        }
        let done = work(self);
        self.config.pd = before;
        done
    }

    /// Lets go of the selected SRQ, unless a message for it is still arriving.
    pub fn release_srq(&mut self) {
        if let (Receives::Domain(_, selected), Arrival::None) = (&mut self.receives, self.arrival) {
            *selected = None;
        }
    }

    #[inline(always)]
    pub fn begin_send(&mut self) -> Result<(), Refusal> {
        if !self.claim_receive() {
            return Err(Refusal::NoReceive);
        }
        self.arrival = Arrival::Send { placed: 0 };
        Ok(())
    }

    #[inline]
    pub fn begin_write(&mut self, remote: Remote, len: u32) {
        self.arrival = Arrival::Write { remote, len, placed: 0 };
    }

    /// Places the next fragment, and finishes the message if it has a `last_packet`.
    /// After `NoReceive` nothing has changed, and the same fragment may come again.
    #[inline(always)]
    pub fn place(
        &mut self,
        payload: &(impl Inbound + ?Sized),
        last_packet: Option<LastPacket>,
        memory: &impl Memory,
    ) -> Result<(), Refusal> {
        match self.arrival {
            Arrival::None => Err(self.refuse_malformed()),
            Arrival::Send { placed } => {
                let purpose = match (placed, last_packet) {
                    (0, Some(_)) => Purpose::WholeReceive(self.claim.wr_id),
                    _ => Purpose::PartOfReceive,
                };
                let placed = self.fill_receive(purpose, placed, payload, memory)?;
                self.arrival = Arrival::Send { placed };
                if let Some(last_packet) = last_packet {
                    if let ImmOrInv::Invalidate(key) = last_packet.imm_or_inv {
                        self.invalidate(Key(key), memory)?;
                    }
                    self.finish(Opcode::Receive, placed, last_packet, None);
                }
                Ok(())
            }
            Arrival::Write { remote, len, placed } => {
                self.place_write(remote, len, placed, payload, last_packet, memory)
            }
        }
    }

    #[cold]
    fn invalidate(&mut self, key: Key, memory: &impl Memory) -> Result<(), Refusal> {
        let done = memory.with_window(key, |it| it.invalidate(key, self.config.pd, self.qpn));
        done.unwrap_or(Err(WindowError::Unknown))
            .map_err(|error| self.refuse(NakReason::Invalidate(key, error)))
    }

    /// Returns how much of the receive is filled afterwards.
    #[inline(always)]
    fn fill_receive(
        &mut self,
        purpose: Purpose,
        offset: u32,
        payload: &(impl Inbound + ?Sized),
        memory: &impl Memory,
    ) -> Result<u32, Refusal> {
        let end = u64::from(offset) + u64::from(payload.size());
        if end > self.claim.capacity.min(limits::MAX_MESSAGE.into()) {
            let capacity = self.claim.capacity;
            return Err(self.refuse(NakReason::ShortReceive { len: end, capacity }));
        }
        match self.claim.buffer().scatter((self.qpn, purpose), offset, payload, memory) {
            Ok(()) => Ok(end as u32),
            Err(Fault) => {
                Err(self.refuse(NakReason::Receive(self.claim.buffer().diagnose(memory))))
            }
        }
    }

    #[inline(always)]
    fn place_write(
        &mut self,
        remote: Remote,
        len: u32,
        placed: u32,
        payload: &(impl Inbound + ?Sized),
        last_packet: Option<LastPacket>,
        memory: &impl Memory,
    ) -> Result<(), Refusal> {
        let (size, left) = (payload.size(), len - placed);
        if size > left || last_packet.is_some() != (size == left) {
            return Err(self.refuse_malformed());
        }
        let notice = last_packet.filter(|last_packet| last_packet.imm_or_inv.is_some());
        let (rest, needed) = (remote.advanced(placed), Access::REMOTE_WRITE);
        let to = self.resolve(rest, needed, left, memory);
        // Only the last packet says that a receive is needed, and an earlier one is refused first.
        let notice = notice.filter(|_| to.is_some() || size <= self.attributes.mtu.bytes());
        if notice.is_some() && !self.claim_receive() {
            if placed == 0 {
                self.abandon_message();
            }
            return Err(Refusal::NoReceive);
        }
        let placed_all = match to {
            Some(to) => {
                let to = Stretch { key: remote.key, bytes: to.first(size) };
                memory
                    .place(Placement { qpn: self.qpn, purpose: Purpose::Write, to }, payload, 0)
                    .is_ok()
            }
            None => false,
        };
        if !placed_all {
            let fails_receive = notice.is_some() && self.config.qp_type.is_reliable();
            let reason = self.diagnose(remote, needed, len, memory);
            return Err(self.refuse_with(reason, fails_receive.then_some(Status::LocalAccess)));
        }
        match (last_packet, notice) {
            (None, _) => self.arrival = Arrival::Write { remote, len, placed: placed + size },
            (Some(_), None) => self.arrival = Arrival::None,
            (_, Some(notice)) => self.finish(Opcode::ReceiveWriteImmediate, len, notice, None),
        }
        Ok(())
    }

    #[inline(always)]
    fn finish(
        &mut self,
        opcode: Opcode,
        len: u32,
        last_packet: LastPacket,
        origin: Option<Origin>,
    ) {
        let bare = Completion::bare(self.claim.wr_id, self.qpn, Status::Success, opcode);
        let completion = Completion { len, imm_or_inv: last_packet.imm_or_inv, origin, ..bare };
        self.arrival = Arrival::None;
        self.complete_receive(completion, last_packet.solicited);
    }

    /// Places a datagram after its network header, or drops it. Returns whether it was placed.
    pub fn receive_datagram(
        &mut self,
        header: &[u8; Grh::LEN],
        payload: &(impl Inbound + ?Sized),
        qkey: u32,
        origin: Origin,
        last_packet: LastPacket,
        memory: &impl Memory,
    ) -> bool {
        let len = (Grh::LEN as u32).saturating_add(payload.size());
        if self.config.qp_type != QpType::Ud || !self.state().receives() {
            return false;
        }
        memory.before_request(self.qpn, origin.qpn, false);
        let reason = match () {
            () if qkey != self.attributes.qkey => {
                Some(NakReason::Qkey { theirs: qkey, ours: self.attributes.qkey })
            }
            () if !self.claim_receive() => return false,
            () if self.claim.capacity < len.into() => Some(NakReason::ShortForDatagram {
                len: payload.size(),
                capacity: self.claim.capacity,
            }),
            () => None,
        };
        let placed = reason.map(|reason| self.refuse(reason)).is_none()
            && self.fill_receive(Purpose::PartOfReceive, 0, header.as_slice(), memory).is_ok()
            && self.fill_receive(Purpose::PartOfReceive, Grh::LEN as u32, payload, memory).is_ok();
        if placed {
            let (from, opcode) = (origin.qpn, Opcode::Send);
            self.note(|qp| Note::Served { from, psn: None, opcode, iova: qp.receive_iova(), len });
            self.finish(Opcode::Receive, len, last_packet, Some(origin));
        }
        placed
    }

    /// A reliable connection ends; an unreliable one loses the message, unless its own receive is
    /// at fault.
    #[cold]
    pub fn refuse(&mut self, reason: NakReason) -> Refusal {
        self.refuse_with(reason, reason.receive_status())
    }

    /// The claimed receive fails with `status`, if there is one.
    #[cold]
    fn refuse_with(&mut self, reason: NakReason, status: Option<Status>) -> Refusal {
        let (refusal, reliable) = (reason.refusal(), self.config.qp_type.is_reliable());
        self.errors.refused += 1;
        self.abandon_message();
        // An unreliable QP meets the rest of a message whose start was lost in the ordinary way.
        if reliable || !matches!(reason, NakReason::Malformed(_)) {
            let (responder_error, wr_id) =
                (ResponderError { qpn: self.qpn, reason }, self.claim.wr_id);
            self.failures
                .push(Failure::Request { responder_error, receive: status.zip(Some(wr_id)) });
        }
        status.into_iter().for_each(|status| self.fail_receive(status));
        // Where the receive is at fault, its completion says so and no event is needed.
        if reason.receive_status().is_some() {
            self.fail();
        } else if reliable {
            self.events.push(match refusal {
                Refusal::Access => Event::AccessViolation,
                _ => Event::InvalidRequest,
            });
            self.fail();
        }
        refusal
    }

    /// Refuses a fragment that does not continue the message, or was cut by another path MTU.
    #[cold]
    pub fn refuse_malformed(&mut self) -> Refusal {
        self.refuse(NakReason::Malformed(self.attributes.mtu))
    }

    /// Why the latest request was refused, until the owner has taken the failures.
    pub fn responder_error(&self) -> Option<&ResponderError> {
        self.failures.iter().rev().find_map(|failure| match failure {
            Failure::Request { responder_error, .. } => Some(responder_error),
            _ => None,
        })
    }
}
