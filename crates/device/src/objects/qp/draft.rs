//! Sends that are put together call by call, and then posted all or none.

use std::ops::Range;

use os::memory;
use queue::{
    Address, Destination, ExpressRequest, Key, Memory, Operation, QpType, SendFlags, SendRequest,
    Sge, Side,
};

use super::Qp;
use crate::{Error, Result};

/// Each request is checked as it is built, so that only a lack of room can stop the posting.
#[derive(Default)]
pub struct Draft {
    sends: Vec<Send>,
    sges: Vec<Sge>,
    inline: Vec<u8>,
    destinations: Vec<Destination>,
    error: Option<Error>,
}

struct Send {
    wr_id: u64,
    operation: Operation,
    flags: SendFlags,
    /// Its part of the entries, or of the inline data if its flags say so.
    data: Range<usize>,
    destination: Option<usize>,
    srq: Option<u32>,
}

impl Draft {
    #[inline]
    pub fn clear(&mut self) {
        self.sends.clear();
        self.sges.clear();
        self.inline.clear();
        self.destinations.clear();
        self.error = None;
    }

    /// The first error is the one that [`Self::post`] returns.
    #[cold]
    pub fn set_error(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    #[inline]
    pub fn begin(
        &mut self,
        qp: &Qp,
        wr_id: u64,
        flags: SendFlags,
        operation: Operation,
    ) -> Result<()> {
        let (count, capacity) = (self.sends.len() as u32 + 1, qp.config.capacity.send_wr);
        if count > capacity {
            return Err(queue::Error::QueueTooSmall { count, capacity }.into());
        }
        let flags = flags - SendFlags::INLINE;
        self.sends.push(Send { wr_id, operation, flags, data: 0..0, destination: None, srq: None });
        Ok(())
    }

    #[inline]
    fn latest(sends: &mut [Send]) -> Result<&mut Send> {
        sends
            .last_mut()
            .ok_or(Error::NotStarted("a call that begins a request, such as ibv_wr_send,"))
    }

    pub fn set_destination(&mut self, destination: Destination) -> Result<()> {
        Self::latest(&mut self.sends)?.destination = Some(self.destinations.len());
        self.destinations.push(destination);
        Ok(())
    }

    pub fn set_srq(&mut self, number: u32) -> Result<()> {
        Self::latest(&mut self.sends).map(|send| send.srq = Some(number))
    }

    #[inline]
    pub fn set_sges(&mut self, qp: &Qp, sges: &[Sge]) -> Result<()> {
        let (send, count, max) =
            (Self::latest(&mut self.sends)?, sges.len(), qp.config.capacity.send_sge);
        if count > max as usize {
            return Err(queue::Error::TooManySges { side: Side::Send, count, max }.into());
        }
        send.flags -= SendFlags::INLINE;
        send.data = self.sges.len()..self.sges.len() + count;
        self.sges.extend_from_slice(sges);
        Ok(())
    }

    /// Copies at once, since the caller may reuse its buffer.
    #[inline]
    pub fn add_inline(&mut self, qp: &Qp, from: u64, len: usize) -> Result<()> {
        let (send, end) = (Self::latest(&mut self.sends)?, self.inline.len());
        if !send.flags.contains(SendFlags::INLINE) {
            (send.flags, send.data) = (send.flags | SendFlags::INLINE, end..end);
        }
        let (total, max) = (len.saturating_add(send.data.len()) as u64, qp.config.capacity.inline);
        if send.operation.is_rd_atomic() {
            return Err(queue::Error::InlineResponse.into());
        } else if total > max.into() {
            return Err(queue::Error::InlineTooLong { len: total, max }.into());
        }
        send.data.end += len;
        self.inline.resize(send.data.end, 0);
        Ok(qp
            .engine()
            .services
            .memory
            .read(Address(from), &mut self.inline[end..])
            .map_err(|_| queue::Error::InlineUnreadable(from))?)
    }

    /// Calls `use_it` with the request's list.
    #[inline(always)]
    fn with_sges<T>(&self, send: &Send, use_it: impl FnOnce(&[Sge]) -> T) -> T {
        let inline;
        use_it(if send.flags.contains(SendFlags::INLINE) {
            let bytes = &self.inline[send.data.clone()];
            inline =
                [Sge { iova: memory::address_of(bytes), len: bytes.len() as u32, key: Key(0) }];
            &inline
        } else {
            &self.sges[send.data.clone()]
        })
    }

    #[inline(always)]
    pub fn post(&mut self, qp: &Qp) -> Result<()> {
        if let ([send], None) = (&self.sends[..], &self.error)
            && let Some(only) = self.with_sges(send, |sges| <[Sge; 1]>::try_from(sges).ok())
            && let Some(it) = ExpressRequest::new(send.wr_id, send.operation, send.flags, only[0])
            && qp.send_express(it)
        {
            return Ok(());
        }
        self.post_any(qp)
    }

    #[inline(never)]
    fn post_any(&mut self, qp: &Qp) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)?;
        if qp.config.qp_type == QpType::Ud
            && self.sends.iter().any(|send| send.destination.is_none())
        {
            return Err(queue::Error::NoDestination.into());
        }
        let mut batch = qp.sends();
        self.destinations.iter().try_for_each(|destination| batch.prepare(destination))?;
        batch.reserve(self.sends.len() as u32).map_err(|error| match error {
            Error::Queue(queue::Error::SendBeforeRts(state)) => Error::BuiltBeforeRts(state),
            other => other,
        })?;
        self.sends.iter().try_for_each(|send @ &Send { wr_id, operation, flags, srq, .. }| {
            let destination = send.destination.map(|at| &self.destinations[at]);
            self.with_sges(send, |sges| {
                batch.post_prepared(&SendRequest {
                    wr_id,
                    operation,
                    flags,
                    sges,
                    destination,
                    srq,
                })
            })
        })
    }
}
