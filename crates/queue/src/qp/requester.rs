//! A QP's own requests: posting them, reaching their buffers and retiring them.

use crate::region::Buffer;
use crate::{
    Access, Atomic, Cause, Completion, Cqe, Destination, Error, Failure, Fault, ImmOrInv, Inbound,
    Local, Memory, Operation, Piece, Purpose, QpState, QpType, QueuePair, Remote, SendFlags,
    SendRequest, SendWqe, Sge, Side, SqIndex, Status, WindowError, WqeError, limits,
};

impl QueuePair {
    #[inline(always)]
    pub fn post_send(&mut self, request: &SendRequest, memory: &impl Memory) -> Result<(), Error> {
        self.check_started()?;
        if request.operation.is_rd_atomic() && request.flags.contains(SendFlags::INLINE) {
            return Err(Error::InlineResponse);
        }
        let sending = self.state().sends();
        let len = Sge::total(request.sges);
        let wqe_error = self.wqe_error(&request.operation, len);
        let is_datagram = self.config.qp_type == QpType::Ud;
        if is_datagram && sending && wqe_error.is_none() && request.destination.is_none() {
            return Err(Error::NoDestination);
        }
        let destination = request.destination.filter(|_| is_datagram);
        let srq = self.config.qp_type.is_xrc().then_some(request.srq.unwrap_or(0));
        self.sends.post(&SendRequest { destination, srq, ..*request }, len, wqe_error, memory)?;
        if !sending {
            self.flush_sends();
        }
        Ok(())
    }

    #[inline(always)]
    fn check_started(&self) -> Result<(), Error> {
        match self.config.qp_type {
            QpType::XrcRecv => Err(Error::NoSuchQueue(QpType::XrcRecv)),
            _ if !self.reached_rts => Err(Error::SendBeforeRts(self.state())),
            _ => Ok(()),
        }
    }

    /// Whether `count` requests would be accepted, if each is sound in itself.
    pub fn check_room_for(&self, count: u32) -> Result<(), Error> {
        self.check_started()?;
        self.sends.check_room(count)
    }

    /// Makes the request that has just been posted fail with `status` when its turn comes.
    pub fn inject_error(&mut self, status: Status) {
        self.sends.set_error_of_newest(WqeError::Injected(status));
    }

    /// Makes the unreliable message that has just been posted succeed without leaving.
    pub fn lose_newest_send(&mut self) {
        self.sends.set_error_of_newest(WqeError::Lost);
    }

    /// An unfinished READ that the request at `index` is not fenced from.
    pub fn read_to_overtake(&self, index: SqIndex) -> Option<SqIndex> {
        const MOST_BETWEEN: usize = 64;
        let earlier = self.sends.iter().take(MOST_BETWEEN).take_while(|(at, _)| *at <= index);
        let (mut read, mut last) = (None, None);
        for (at, send) in earlier {
            read = read.filter(|_| !send.flags.contains(SendFlags::FENCE));
            read = read.or(matches!(send.operation, Operation::Read { .. }).then_some(at));
            last = Some(at);
        }
        read.filter(|read| last == Some(index) && *read != index)
    }

    /// Has the answer to a READ count as lost, so that it reads again after later requests have run.
    pub fn repeat_read_later(&mut self, index: SqIndex) {
        self.repeated_read = Some(index);
    }

    /// Whether the answer that has just come, for the oldest request, is to count as lost.
    #[inline]
    pub fn take_repeated_read(&mut self) -> bool {
        self.repeated_read.take_if(|index| *index == self.sends.oldest()).is_some()
    }

    /// Keeps a request that has just been posted from beginning, or ends that.
    pub fn hold_send(&mut self, index: SqIndex, held: bool) {
        self.sends.hold(index, held);
    }

    #[inline(always)]
    fn wqe_error(&self, operation: &Operation, len: u64) -> Option<WqeError> {
        let invalidates =
            matches!(operation, Operation::Send { imm_or_inv: ImmOrInv::Invalidate(_) });
        let supported = match self.config.qp_type {
            QpType::Uc => !operation.is_rd_atomic(),
            QpType::Ud => matches!(operation, Operation::Send { .. }) && !invalidates,
            _ => true,
        };
        let fits = match operation {
            Operation::Atomic { .. } => len == Atomic::LEN.into(),
            Operation::Command { .. } => len == 0,
            _ => len <= limits::MAX_MESSAGE.into(),
        };
        match (supported, fits) {
            (false, _) => Some(WqeError::Opcode),
            (_, false) => Some(WqeError::Length),
            _ => None,
        }
    }

    /// What is wrong with the oldest request, which has this error.
    #[cold]
    pub fn explain(&self, wqe_error: WqeError) -> Cause {
        let index = self.sends.oldest();
        match (wqe_error, self.sends.get(index)) {
            (WqeError::Injected(status), _) => Cause::Injected(status),
            (WqeError::Length, Some(send))
                if matches!(send.operation, Operation::Atomic { .. }) =>
            {
                Cause::AtomicLength(send.len)
            }
            (WqeError::Length, Some(send)) => {
                Cause::TooLong(Sge::total(self.sends.sges(index, send)))
            }
            _ => Cause::Opcode(self.config.qp_type),
        }
    }

    /// Why the oldest request's buffer could not be used.
    #[cold]
    pub fn explain_fault(&self, memory: &impl Memory) -> Cause {
        let index = self.sends.oldest();
        let diagnose = |send| self.buffer(index, send).diagnose(memory);
        Cause::Buffer(self.sends.get(index).map(diagnose).unwrap_or_default())
    }

    /// Carries out a request that sends nothing.
    #[cold]
    pub fn run_local(&self, local: Local, memory: &impl Memory) -> Result<(), Cause> {
        let (Local::Bind(crate::Binding { key, .. }) | Local::Invalidate(key)) = local;
        let done = memory.with_window(key, |window| match local {
            Local::Bind(binding) => {
                window.bind(&binding, memory.region(binding.region), self.config.pd, self.qpn)
            }
            Local::Invalidate(key) => window.invalidate(key, self.config.pd, self.qpn),
        });
        done.unwrap_or(Err(WindowError::Unknown)).map_err(|error| Cause::Window(key, error))
    }

    /// The SRQ that an unfinished request of an XRC QP is for.
    #[inline]
    pub fn srq_of(&self, index: SqIndex) -> Option<u32> {
        self.config.qp_type.is_xrc().then(|| self.sends.srq(index))
    }

    /// The oldest unfinished request, or the next to be posted if there is none.
    #[inline]
    pub fn oldest_send(&self) -> SqIndex {
        self.sends.oldest()
    }

    /// The index that the next request will get.
    #[inline]
    pub fn next_send(&self) -> SqIndex {
        self.sends.end()
    }

    /// The requests that are unfinished, or that no polled completion has covered yet.
    #[inline]
    pub fn send_slots_taken(&self) -> u32 {
        self.sends.slots_taken()
    }

    /// See [`crate::Occupancy::has_freed`].
    pub fn newest_slot(&self) -> u32 {
        self.sends.newest_slot()
    }

    pub fn unfinished_signaled_sends(&self) -> u32 {
        self.sends.iter().filter(|(_, send)| send.flags.contains(SendFlags::SIGNALED)).count()
            as u32
    }

    /// The request, if it is posted and unfinished.
    #[inline]
    pub fn send(&self, index: SqIndex) -> Option<&SendWqe> {
        self.sends.get(index)
    }

    /// Where an unfinished UD send without an error goes.
    pub fn destination(&self, index: SqIndex) -> Destination {
        const USE_OWN_QKEY: u32 = 1 << 31;
        let mut destination = *self.sends.destination(index);
        if destination.qkey & USE_OWN_QKEY != 0 {
            destination.qkey = self.attributes.qkey;
        }
        destination
    }

    /// Visits `len` bytes of a request's local buffer, from `offset` on, checking its keys.
    #[inline(always)]
    pub fn visit(
        &self,
        index: SqIndex,
        offset: u32,
        len: u32,
        memory: &impl Memory,
        mut visitor: impl FnMut(Piece) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let send = self.sends.get(index).ok_or(Fault)?;
        if send.flags.contains(SendFlags::INLINE) {
            let data = self.sends.inline_data(index, send);
            return visitor(Piece::Bytes(&data[offset as usize..][..len as usize]));
        }
        let buffer = self.buffer(index, send);
        if offset == 0 && (1..send.len).contains(&len) {
            // A bad key late in the list must stop the message before any of it has left.
            buffer.check(send.len, memory)?;
        }
        buffer.visit(offset, len, memory, |bytes| visitor(Piece::Memory(bytes)))
    }

    /// Where `len` bytes of the oldest request's buffer are, from `offset` on, if one entry has them all.
    pub fn buffer_at(&self, mut offset: u32, len: u32) -> Option<Remote> {
        let index = self.sends.oldest();
        let send = self.sends.get(index).filter(|it| !it.flags.contains(SendFlags::INLINE))?;
        for sge in self.sends.sges(index, send) {
            match offset.checked_sub(sge.len) {
                Some(further) => offset = further,
                None => return sge.part(offset, len),
            }
        }
        None
    }

    /// Places part of the response to the oldest request, a READ or an atomic.
    pub fn place_response(
        &self,
        offset: u32,
        payload: &(impl Inbound + ?Sized),
        memory: &impl Memory,
    ) -> Result<(), Fault> {
        let index = self.sends.oldest();
        let send = self.sends.get(index).ok_or(Fault)?;
        self.buffer(index, send).scatter((self.qpn, Purpose::Result), offset, payload, memory)
    }

    #[inline]
    fn buffer<'a>(&'a self, index: SqIndex, send: &'a SendWqe) -> Buffer<'a> {
        let needed =
            if send.operation.is_rd_atomic() { Access::LOCAL_WRITE } else { Access::empty() };
        Buffer { sges: self.sends.sges(index, send), pd: self.config.pd, needed }
    }

    /// The oldest request succeeded.
    #[inline(always)]
    pub fn finish_send(&mut self) {
        self.complete_send(Status::Success);
    }

    /// The oldest request failed, and so do all after it. An unreliable QP goes on receiving.
    #[cold]
    pub fn fail_send(&mut self, cause: Cause) {
        let index = self.sends.oldest();
        if let Some(&send) = self.sends.get(index) {
            self.failures.push(Failure::Send { index, send, cause });
        }
        self.complete_send(cause.status());
        if self.config.qp_type.is_reliable() {
            self.fail();
        } else {
            (self.attributes.state, self.attributes.draining) = (QpState::Sqe, false);
            self.flush_sends();
        }
    }

    #[cold]
    pub(super) fn flush_sends(&mut self) {
        while self.complete_send(Status::Flushed) {}
    }

    /// Returns false if there is no request.
    #[inline(always)]
    fn complete_send(&mut self, status: Status) -> bool {
        self.retire_send(status).map(|cqe| self.cqes.extend(cqe)).is_some()
    }

    /// Retires the oldest request, if there is one, and returns its completion, if it has one.
    #[inline(always)]
    pub(super) fn retire_send(&mut self, status: Status) -> Option<Option<Cqe>> {
        let send = self.sends.retire()?;
        if status == Status::Success {
            self.send_bytes = self.send_bytes.wrapping_add(send.len.into());
        } else {
            self.errors.count(status);
            self.errors.lost_sends += 1;
        }
        if !send.flags.contains(SendFlags::SIGNALED) && status == Status::Success {
            return Some(None);
        }
        let bare = Completion::bare(send.wr_id, self.qpn, status, send.operation.opcode());
        let completion = Completion { len: send.len, ..bare };
        let frees = self.sends.report();
        Some(Some(Cqe { completion, side: Side::Send, solicited: false, frees }))
    }
}
