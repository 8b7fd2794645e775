//! The peer's requests. A message is begun, placed fragment by fragment, and finished.

use wire::Grh;

use crate::{
    Access, Address, Atomic, Completion, Event, Fault, Inbound, Memory, Opcode, Origin, PdId,
    Piece, QpState, QpType, QueuePair, Region, Remote, Status, limits,
};

/// Why a request was not carried out. Except for `NoReceive`, an RC QP is then in the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    NoReceive,
    InvalidRequest,
    Access,
    Operation,
}

/// What the last fragment of a message says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ending {
    pub immediate: Option<u32>,
    pub solicited: bool,
}

/// What a QP lets its peer do to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rights {
    pub pd: PdId,
    pub access: Access,
}

impl Rights {
    /// Where `len` bytes at `iova` of `region` are, if the peer may use them as `needed`.
    #[inline]
    pub fn resolve(
        self,
        region: Option<Region>,
        needed: Access,
        iova: u64,
        len: u32,
    ) -> Result<Address, Refusal> {
        if !self.access.contains(needed) || len > limits::MAX_MESSAGE {
            return Err(Refusal::InvalidRequest);
        }
        if len == 0 {
            // No memory is named, so no key is checked.
            return Ok(Address::default());
        }
        region.and_then(|region| region.resolve(self.pd, needed, iova, len)).ok_or(Refusal::Access)
    }
}

/// The message that is arriving.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arrival {
    None,
    Send { placed: u32 },
    Write { remote: Remote, len: u32, placed: u32 },
}

impl QueuePair {
    #[inline]
    pub fn rights(&self) -> Rights {
        let mut access = self.attributes.access;
        if self.attributes.max_dest_rd_atomic == 0 {
            access -= Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        }
        Rights { pd: self.config.pd, access }
    }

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

    /// Gives up a partly placed message. Its receive is kept for the next one.
    pub fn abandon_message(&mut self) {
        self.arrival = Arrival::None;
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

    /// Places the next fragment, and finishes the message if it has an `ending`.
    /// After `NoReceive` nothing has changed, and the same fragment may come again.
    #[inline(always)]
    pub fn place(
        &mut self,
        payload: &(impl Inbound + ?Sized),
        ending: Option<Ending>,
        memory: &impl Memory,
    ) -> Result<(), Refusal> {
        match self.arrival {
            Arrival::None => Err(self.refuse(Refusal::InvalidRequest)),
            Arrival::Send { placed } => {
                let placed = self.fill_receive(placed, payload, memory)?;
                self.arrival = Arrival::Send { placed };
                if let Some(ending) = ending {
                    self.finish(Opcode::Receive, placed, ending, None);
                }
                Ok(())
            }
            Arrival::Write { remote, len, placed } => {
                self.place_write(remote, len, placed, payload, ending, memory)
            }
        }
    }

    /// Returns how much of the receive is filled afterwards.
    #[inline(always)]
    fn fill_receive(
        &mut self,
        offset: u32,
        payload: &(impl Inbound + ?Sized),
        memory: &impl Memory,
    ) -> Result<u32, Refusal> {
        let end = u64::from(offset) + u64::from(payload.size());
        if end > self.claim.capacity.min(limits::MAX_MESSAGE.into()) {
            return Err(self.spoil_receive(Status::LocalLength, Refusal::InvalidRequest));
        }
        match self.claim.buffer().scatter(offset, payload, memory) {
            Ok(()) => Ok(end as u32),
            Err(Fault) => Err(self.spoil_receive(Status::LocalProtection, Refusal::Operation)),
        }
    }

    #[inline]
    fn place_write(
        &mut self,
        remote: Remote,
        len: u32,
        placed: u32,
        payload: &(impl Inbound + ?Sized),
        ending: Option<Ending>,
        memory: &impl Memory,
    ) -> Result<(), Refusal> {
        let (size, left) = (payload.size(), len - placed);
        if size > left || ending.is_some() != (size == left) {
            return Err(self.refuse(Refusal::InvalidRequest));
        }
        let notice = ending.filter(|ending| ending.immediate.is_some());
        if notice.is_some() && !self.claim_receive() {
            if placed == 0 {
                self.abandon_message();
            }
            return Err(Refusal::NoReceive);
        }
        let written = self
            .resolve(remote.advanced(placed), Access::REMOTE_WRITE, left, memory)
            .and_then(|to| payload.copy_to(0, size, to, memory).map_err(|Fault| Refusal::Access));
        if let Err(refusal) = written {
            if notice.is_some() && self.config.qp_type == QpType::Rc {
                self.fail_receive(Status::LocalAccess);
            }
            return Err(self.refuse(refusal));
        }
        match (ending, notice) {
            (None, _) => self.arrival = Arrival::Write { remote, len, placed: placed + size },
            (Some(_), None) => self.arrival = Arrival::None,
            (_, Some(notice)) => self.finish(Opcode::ReceiveWriteImmediate, len, notice, None),
        }
        Ok(())
    }

    #[inline(always)]
    fn finish(&mut self, opcode: Opcode, len: u32, ending: Ending, origin: Option<Origin>) {
        let bare = Completion::bare(self.claim.wr_id, self.qpn, Status::Success, opcode);
        let completion = Completion { len, immediate: ending.immediate, origin, ..bare };
        self.arrival = Arrival::None;
        self.complete_receive(completion, ending.solicited);
    }

    /// Places a datagram after its network header, or drops it. Returns whether it was placed.
    pub fn receive_datagram(
        &mut self,
        header: &[u8; Grh::LEN],
        payload: &(impl Inbound + ?Sized),
        qkey: u32,
        origin: Origin,
        ending: Ending,
        memory: &impl Memory,
    ) -> bool {
        let len = (Grh::LEN as u32).saturating_add(payload.size());
        let placed = self.config.qp_type == QpType::Ud
            && self.state().receives()
            && qkey == self.attributes.qkey
            && self.claim_receive()
            && self.claim.capacity >= len.into()
            && self.fill_receive(0, header.as_slice(), memory).is_ok()
            && self.fill_receive(Grh::LEN as u32, payload, memory).is_ok();
        if placed {
            self.finish(Opcode::Receive, len, ending, Some(origin));
        }
        placed
    }

    /// The first `len` bytes of a READ of `extent` bytes. If they then cannot be read, the caller
    /// refuses the request with [`Refusal::Access`].
    pub fn begin_read(
        &mut self,
        remote: Remote,
        len: u32,
        extent: u32,
        memory: &impl Memory,
    ) -> Result<Piece<'static>, Refusal> {
        self.resolve(remote, Access::REMOTE_READ, extent.max(len), memory)
            .map(|address| Piece::Memory { address, len })
            .map_err(|refusal| self.refuse(refusal))
    }

    /// Returns the previous value.
    pub fn run_atomic(
        &mut self,
        remote: Remote,
        atomic: Atomic,
        memory: &impl Memory,
    ) -> Result<u64, Refusal> {
        if !remote.iova.is_multiple_of(Atomic::LEN.into()) {
            return Err(self.refuse(Refusal::InvalidRequest));
        }
        self.resolve(remote, Access::REMOTE_ATOMIC, Atomic::LEN, memory)
            .and_then(|at| memory.atomic(at, atomic).map_err(|Fault| Refusal::Access))
            .map_err(|refusal| self.refuse(refusal))
    }

    #[inline]
    fn resolve(
        &self,
        remote: Remote,
        needed: Access,
        len: u32,
        memory: &impl Memory,
    ) -> Result<Address, Refusal> {
        self.rights().resolve(memory.region(remote.key), needed, remote.iova, len)
    }

    /// The requester is at fault. An RC connection ends; an unreliable one loses the message.
    #[cold]
    pub fn refuse(&mut self, refusal: Refusal) -> Refusal {
        self.troubles.refused += 1;
        self.abandon_message();
        if self.config.qp_type == QpType::Rc {
            self.events.push(match refusal {
                Refusal::Access => Event::AccessViolation,
                _ => Event::InvalidRequest,
            });
            self.fail();
        }
        refusal
    }

    /// The receive is at fault. Its completion says so, and no event is needed.
    #[cold]
    fn spoil_receive(&mut self, status: Status, refusal: Refusal) -> Refusal {
        self.fail_receive(status);
        self.fail();
        refusal
    }
}
