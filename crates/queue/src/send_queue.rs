//! The send queue: one FIFO with one cursor, which success, error and flush all move.

use std::sync::Arc;

use crate::storage::{Cells, Rows, Slots};
use crate::{
    Address, Capacity, Destination, Error, Memory, Occupancy, Operation, QpType, SendFlags,
    SendRequest, Sge, Side, Status,
};

/// A request's place in the order of posting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

impl Ticket {
    #[inline]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// A posted request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Posted {
    pub wr_id: u64,
    pub operation: Operation,
    pub len: u32,
    pub flags: SendFlags,
    /// The status with which it fails when its turn comes, if posting already showed that.
    pub defect: Option<Status>,
    sge_count: u8,
}

pub(crate) struct SendQueue {
    sends: Cells<Posted>,
    sges: Rows<Sge>,
    inline: Rows<u8>,
    destinations: Rows<Destination>,
    slots: Slots,
    max_sge: u32,
    max_inline: u32,
    /// The unfinished requests are `oldest..end`.
    oldest: Ticket,
    end: Ticket,
    /// Finished requests whose slots no completion has taken charge of yet.
    unreported: u32,
}

impl SendQueue {
    pub fn new(qp_type: QpType, capacity: &Capacity) -> Result<Self, Error> {
        let rows = capacity.send_wr;
        Ok(Self {
            sends: Cells::new(rows)?,
            sges: Rows::new(rows, capacity.send_sge)?,
            inline: Rows::new(rows, capacity.inline)?,
            destinations: Rows::new(rows, (qp_type == QpType::Ud).into())?,
            slots: Slots::new(rows, false),
            max_sge: capacity.send_sge,
            max_inline: capacity.inline,
            oldest: Ticket::default(),
            end: Ticket::default(),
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
        defect: Option<Status>,
        memory: &impl Memory,
    ) -> Result<(), Error> {
        let SendRequest { wr_id, operation, flags, sges, destination } = *request;
        self.slots.check_room(self.end.0)?;
        if sges.len() > self.max_sge as usize {
            let (count, max) = (sges.len(), self.max_sge);
            return Err(Error::TooManySges { side: Side::Send, count, max });
        }
        let row = self.end.0;
        if flags.contains(SendFlags::INLINE) {
            self.copy_inline(sges, len, memory)?;
        } else {
            self.sges.set(row, sges);
        }
        if let Some(destination) = destination {
            self.destinations.get_mut(row, 1)[0] = *destination;
        }
        let (len, sge_count) = (len as u32, sges.len() as u8);
        *self.sends.get_mut(row) = Posted { wr_id, operation, len, flags, defect, sge_count };
        self.end = self.end.next();
        Ok(())
    }

    /// Inline data is named by its address, and its keys do not matter.
    #[inline(always)]
    fn copy_inline(&mut self, sges: &[Sge], len: u64, memory: &impl Memory) -> Result<(), Error> {
        if len > self.max_inline.into() {
            return Err(Error::InlineTooLong { len, max: self.max_inline });
        }
        let mut rest = self.inline.get_mut(self.end.0, len as usize);
        for sge in sges {
            let part;
            (part, rest) = rest.split_at_mut(sge.len as usize);
            memory.read(Address(sge.iova), part).map_err(|_| Error::InlineUnreadable(sge.iova))?;
        }
        Ok(())
    }

    #[inline]
    pub fn oldest(&self) -> Ticket {
        self.oldest
    }

    #[inline]
    pub fn end(&self) -> Ticket {
        self.end
    }

    #[inline]
    pub fn get(&self, ticket: Ticket) -> Option<&Posted> {
        (self.oldest..self.end).contains(&ticket).then(|| self.sends.get(ticket.0))
    }

    #[inline]
    pub fn sges(&self, ticket: Ticket, send: &Posted) -> &[Sge] {
        self.sges.get(ticket.0, send.sge_count.into())
    }

    #[inline]
    pub fn inline_data(&self, ticket: Ticket, send: &Posted) -> &[u8] {
        self.inline.get(ticket.0, send.len as usize)
    }

    pub fn destination(&self, ticket: Ticket) -> &Destination {
        &self.destinations.get(ticket.0, 1)[0]
    }

    /// Takes the oldest request off the queue. Its slot stays taken.
    #[inline]
    pub fn retire(&mut self) -> Option<&Posted> {
        let ticket = self.oldest;
        self.get(ticket)?;
        self.oldest = ticket.next();
        self.unreported += 1;
        Some(self.sends.get(ticket.0))
    }

    /// Hands the slots of all retired requests over to a completion.
    #[inline]
    pub fn report(&mut self) -> u32 {
        std::mem::take(&mut self.unreported)
    }

    pub fn retired(&self) -> u64 {
        self.oldest.0
    }

    pub fn unfinished(&self) -> u32 {
        (self.end.0 - self.oldest.0) as u32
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
