//! The commonest record, a whole RC SEND, written and recognised without taking its header apart.

use os::memory;
use queue::{Address, Ending};
use wire::{Psn, Qpn};

use crate::link::FRAGMENT;
use crate::record::{self, Mould};
use crate::ring::Record;
use crate::{Link, Payload};

impl Link {
    /// Sends the `len` bytes that `locate` finds, or returns false. Keys are checked in there,
    /// under the lock that deregistration waits for.
    #[inline(always)]
    pub fn send_express(
        &self,
        mould: &Mould,
        (psn, len, ending): (Psn, u32, Ending),
        locate: impl FnOnce() -> Option<Address>,
    ) -> bool {
        let (ring, mut outbox) = (self.ours().requests(), self.outbox.lock());
        if len > FRAGMENT || self.is_closed() {
            return false;
        }
        let Some(from) = locate() else { return false };
        let Some(vacancy) = ring.reserve_if_known(&outbox.producer, len) else { return false };
        if memory::copy_for_another_core(memory::address_of(vacancy.payload), from.0, len as usize)
            .is_err()
        {
            return false;
        }
        let header = mould.header(psn, ending, self.theirs().requests().read_count());
        self.publish(vacancy, &mut outbox.producer, header);
        drop(outbox);
        self.ring_bell();
        true
    }
}

/// A whole RC SEND in the request ring, which has not been passed.
pub struct WholeSend<'a>(pub(crate) Record<'a>);

impl<'a> WholeSend<'a> {
    #[inline(always)]
    pub fn destination(&self) -> Qpn {
        record::destination(self.0.header)
    }

    /// Its PSN, ending and payload, if it is of the connection that `mould` stands for.
    #[inline(always)]
    pub fn open(&self, mould: &Mould) -> Option<(Psn, Ending, Payload<'a>)> {
        let (psn, ending) = mould.recognise(self.0.header)?;
        Some((psn, ending, Payload(self.0.payload, self.0.len)))
    }
}
