//! The send queue: one FIFO with one cursor, which success, error and flush all move.

use std::sync::Arc;

use crate::storage::{Cells, Rows, Slots};
use crate::{
    Address, Config, Destination, Error, ExpressRequest, Memory, Occupancy, Operation, SendFlags,
    SendRequest, Sge, Side, Status,
};

/// A request's place in the order of posting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SqIndex(u64);

impl SqIndex {
    #[inline]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    #[inline]
    pub fn since(self, earlier: Self) -> u64 {
        self.0 - earlier.0
    }

    pub fn get(self) -> u64 {
        self.0
    }
}

/// Why a request that was accepted will fail when its turn comes, as it would on a NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WqeError {
    Opcode,
    Length,
    /// The user asked for this fault.
    Injected(Status),
    /// It does not fail, but must not begin yet.
    Held,
    /// It succeeds without leaving, as an unreliable message does that the network drops.
    Lost,
}

/// A posted request.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendWqe {
    pub wr_id: u64,
    pub operation: Operation,
    pub len: u32,
    pub flags: SendFlags,
    pub wqe_error: Option<WqeError>,
    /// For a READ or an atomic, how many of those a NIC could have in flight with it, itself included.
    pub in_flight: u8,
    sge_count: u8,
    /// The list, if it has one entry.
    only: Sge,
}

pub(crate) struct SendQueue {
    sends: Cells<SendWqe>,
    /// The longer lists.
    sges: Rows<Sge>,
    inline: Rows<u8>,
    destinations: Rows<Destination>,
    srqs: Rows<u32>,
    slots: Slots,
    max_sge: u32,
    max_inline: u32,
    /// Flags that every request gets.
    always: SendFlags,
    /// The unfinished requests are `oldest..end`.
    oldest: SqIndex,
    end: SqIndex,
    /// Finished requests whose slots no completion has taken charge of yet.
    unreported: u32,
}

impl SendQueue {
    pub fn new(Config { capacity, signal_all, .. }: Config) -> Result<Self, Error> {
        let rows = capacity.send_wr;
        Ok(Self {
            sends: Cells::new(rows)?,
            sges: Rows::new(rows, capacity.send_sge),
            inline: Rows::new(rows, capacity.inline),
            destinations: Rows::new(rows, 1),
            srqs: Rows::new(rows, 1),
            slots: Slots::new(rows, false),
            max_sge: capacity.send_sge,
            max_inline: capacity.inline,
            always: if signal_all { SendFlags::SIGNALED } else { SendFlags::empty() },
            oldest: SqIndex::default(),
            end: SqIndex::default(),
            unreported: 0,
        })
    }

    pub fn occupancy(&self) -> Arc<Occupancy> {
        self.slots.occupancy.clone()
    }

    #[inline(always)]
    pub fn post(
        &mut self,
        request: &SendRequest,
        len: u64,
        wqe_error: Option<WqeError>,
        memory: &impl Memory,
    ) -> Result<(), Error> {
        let SendRequest { wr_id, operation, flags, sges, destination, srq } = *request;
        self.check_room(1)?;
        if sges.len() > self.max_sge as usize {
            let (count, max) = (sges.len(), self.max_sge);
            return Err(Error::TooManySges { side: Side::Send, count, max });
        }
        let (row, only) = (self.end.0, sges.first().copied().unwrap_or_default());
        if flags.contains(SendFlags::INLINE) {
            self.copy_inline(sges, len, memory)?;
        } else if sges.len() != 1 {
            self.sges.set(row, sges)?;
        }
        if let Some(destination) = destination {
            self.destinations.reserve()?.get_mut(row, 1)[0] = *destination;
        }
        if let Some(srq) = srq {
            self.srqs.reserve()?.get_mut(row, 1)[0] = srq;
        }
        let (len, sge_count, flags) = (len as u32, sges.len() as u8, flags | self.always);
        let in_flight = if operation.is_rd_atomic() { self.count_in_flight(flags) } else { 0 };
        *self.sends.get_mut(row) =
            SendWqe { wr_id, operation, len, flags, wqe_error, in_flight, sge_count, only };
        self.end = self.end.next();
        Ok(())
    }

    /// For a READ or an atomic with these flags that is about to be posted.
    #[inline]
    fn count_in_flight(&self, flags: SendFlags) -> u8 {
        /// A NIC has had its answers by the time that it has sent more than this.
        const SHORT: u32 = 4096;
        const MOST_BETWEEN: usize = 16;
        let mut is_fenced = flags.contains(SendFlags::FENCE);
        let mut count = 1;
        for row in (self.oldest.0..self.end.0).rev().take(MOST_BETWEEN) {
            let send = self.sends.get(row);
            if is_fenced || !send.operation.is_rd_atomic() && send.len > SHORT {
                break;
            }
            count += u8::from(send.operation.is_rd_atomic());
            is_fenced = send.flags.contains(SendFlags::FENCE);
        }
        count
    }

    #[inline(always)]
    pub fn takes(&self, sge: Sge, flags: SendFlags) -> bool {
        let fits = !flags.contains(SendFlags::INLINE)
            || sge.len <= self.max_inline && self.inline.is_reserved();
        fits && self.slots.have_room(self.end.0, 1)
    }

    /// Like [`Self::post`], for a request that the queue [takes](Self::takes).
    #[inline(always)]
    pub fn post_single(&mut self, request: ExpressRequest, memory: &impl Memory) {
        let (ExpressRequest { wr_id, flags, sge, .. }, operation) = (request, request.operation());
        let (row, len, flags) = (self.end.0, sge.len, flags | self.always);
        if flags.contains(SendFlags::INLINE) {
            // Only a program that unmaps the buffer during its own post can make this fail.
            let _ = memory.read(Address(sge.iova), self.inline.get_mut(row, len as usize));
        }
        *self.sends.get_mut(row) =
            SendWqe { wr_id, operation, len, flags, sge_count: 1, only: sge, ..SendWqe::default() };
        self.end = self.end.next();
    }

    #[inline(always)]
    pub fn check_room(&self, count: u32) -> Result<(), Error> {
        if self.slots.have_room(self.end.0, count) { Ok(()) } else { Err(self.lack(count)) }
    }

    #[cold]
    fn lack(&self, count: u32) -> Error {
        let (capacity, unfinished) = (self.slots.capacity, self.end.0 - self.oldest.0);
        let is_signaled = |row| self.sends.get(row).flags.contains(SendFlags::SIGNALED);
        let unreported = unfinished + u64::from(self.unreported);
        if capacity > 0
            && unreported == capacity.into()
            && !(self.oldest.0..self.end.0).any(is_signaled)
        {
            return Error::NeverSignaled { capacity };
        }
        self.slots.lack(count, unfinished)
    }

    /// Gives the request that was posted last an error, unless it has finished.
    pub fn set_error_of_newest(&mut self, wqe_error: WqeError) {
        if self.oldest < self.end {
            self.sends.get_mut(self.end.0 - 1).wqe_error = Some(wqe_error);
        }
    }

    /// Keeps an unfinished request from beginning, or ends that. Another error stays.
    pub fn hold(&mut self, index: SqIndex, held: bool) {
        if self.get(index).is_some_and(|send| matches!(send.wqe_error, None | Some(WqeError::Held)))
        {
            self.sends.get_mut(index.0).wqe_error = held.then_some(WqeError::Held);
        }
    }

    /// Inline data is named by its address, and its keys do not matter.
    #[inline(always)]
    fn copy_inline(&mut self, sges: &[Sge], len: u64, memory: &impl Memory) -> Result<(), Error> {
        if len > self.max_inline.into() {
            return Err(Error::InlineTooLong { len, max: self.max_inline });
        }
        let mut rest = self.inline.reserve()?.get_mut(self.end.0, len as usize);
        for sge in sges {
            let part;
            (part, rest) = rest.split_at_mut(sge.len as usize);
            memory.read(Address(sge.iova), part).map_err(|_| Error::InlineUnreadable(sge.iova))?;
        }
        Ok(())
    }

    #[inline]
    pub fn oldest(&self) -> SqIndex {
        self.oldest
    }

    #[inline]
    pub fn end(&self) -> SqIndex {
        self.end
    }

    #[inline]
    pub fn get(&self, index: SqIndex) -> Option<&SendWqe> {
        (self.oldest..self.end).contains(&index).then(|| self.sends.get(index.0))
    }

    #[inline]
    pub fn sges<'a>(&'a self, index: SqIndex, send: &'a SendWqe) -> &'a [Sge] {
        match send.sge_count {
            1 => std::slice::from_ref(&send.only),
            count => self.sges.get(index.0, count.into()),
        }
    }

    #[inline]
    pub fn inline_data(&self, index: SqIndex, send: &SendWqe) -> &[u8] {
        self.inline.get(index.0, send.len as usize)
    }

    pub fn destination(&self, index: SqIndex) -> &Destination {
        &self.destinations.get(index.0, 1)[0]
    }

    pub fn srq(&self, index: SqIndex) -> u32 {
        self.srqs.get(index.0, 1)[0]
    }

    /// Takes the oldest request off the queue. Its slot stays taken.
    #[inline]
    pub fn retire(&mut self) -> Option<&SendWqe> {
        let index = self.oldest;
        self.get(index)?;
        self.oldest = index.next();
        self.unreported += 1;
        Some(self.sends.get(index.0))
    }

    /// Hands the slots of all retired requests over to a completion.
    #[inline]
    pub fn report(&mut self) -> u32 {
        std::mem::take(&mut self.unreported)
    }

    #[inline]
    pub fn retired(&self) -> u64 {
        self.oldest.0
    }

    pub fn unfinished(&self) -> u32 {
        (self.end.0 - self.oldest.0) as u32
    }

    #[inline]
    pub fn slots_taken(&self) -> u32 {
        self.slots.taken(self.end.0)
    }

    pub fn newest_slot(&self) -> u32 {
        self.slots.to_be_freed(self.end.0)
    }

    /// The unfinished requests, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (SqIndex, &SendWqe)> {
        (self.oldest.0..self.end.0).map(|row| (SqIndex(row), self.sends.get(row)))
    }

    pub fn unreported(&self) -> u32 {
        self.unreported
    }

    pub fn discard(&mut self) {
        while self.retire().is_some() {}
        let slots = self.report();
        self.slots.discard(slots);
    }
}
