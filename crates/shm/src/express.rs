//! The commonest record, a whole RC SEND, written and recognised without taking its header apart.

use std::sync::atomic::AtomicU64;

use progress::tuning::FRAGMENT;
use queue::{Address, Ending, Fault};
use wire::{Psn, Qpn};

use crate::record::{self, Mould};
use crate::ring::Record;
use crate::{Link, Payload};

impl Link {
    /// Sends the `len` bytes that `fill` puts in the slot, or returns false.
    #[inline(always)]
    pub fn send_express(
        &self,
        mould: &Mould,
        (psn, len, ending): (Psn, u32, Ending),
        fill: impl FnOnce(Room) -> Option<()>,
    ) -> bool {
        let (ring, mut outbox) = (self.ours().requests(), self.outbox.lock());
        if len > FRAGMENT || self.is_closed() || !outbox.waiting.is_empty() {
            return false;
        }
        let Some(vacancy) = ring.reserve_if_known(&outbox.producer, len) else { return false };
        if fill(Room(vacancy.payload, len)).is_none() {
            return false;
        }
        let header = mould.header(psn, ending, self.theirs().requests().read_count());
        self.publish(vacancy, &mut outbox.producer, header);
        drop(outbox);
        self.ring_bell();
        true
    }
}

/// The place in a ring for a payload of a given length.
pub struct Room<'a>(&'a [AtomicU64], u32);

impl Room<'_> {
    #[inline(always)]
    pub fn copy_from(self, from: Address) -> Result<(), Fault> {
        memory::copy_to_ring(self.0, 0, from, self.1)
    }
}

/// A whole RC SEND in the request ring, which has not been passed.
pub struct WholeSend<'a>(pub(crate) Record<'a>);

impl<'a> WholeSend<'a> {
    #[inline(always)]
    pub fn destination(&self) -> Qpn {
        record::destination(self.0.header)
    }

    #[inline(always)]
    pub fn size(&self) -> u32 {
        self.0.len
    }

    /// Its PSN, ending and payload, if it is of the connection that `mould` stands for.
    #[inline(always)]
    pub fn open(&self, mould: &Mould) -> Option<(Psn, Ending, Payload<'a>)> {
        let (psn, ending) = mould.recognise(self.0.header)?;
        Some((psn, ending, Payload(self.0.payload, self.0.len)))
    }
}
