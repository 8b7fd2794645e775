//! The commonest record, a whole RC SEND, written and recognised without taking its header apart.
//! A short WRITE is written in the same way.

use std::sync::atomic::AtomicU64;

use progress::tuning::FRAGMENT;
use queue::{Address, ExpressRequest, Fault, ImmOrInv, LastPacket, SendFlags};
use wire::{Psn, Qpn};

use crate::record::{self, HeaderTemplate};
use crate::ring::Record;
use crate::{Link, Payload};

impl Link {
    /// Sends the bytes that `fill` puts in the slot, or returns false.
    #[inline(always)]
    pub fn send_express(
        &self,
        template: &HeaderTemplate,
        (psn, request): (Psn, ExpressRequest),
        fill: impl FnOnce(Room) -> Option<()>,
    ) -> bool {
        let len = request.sge.len;
        let (ring, mut tx) = (self.ours().requests(), self.tx.lock());
        if len > FRAGMENT || self.is_closed() || !tx.waiting.is_empty() {
            return false;
        }
        let Some(reservation) = ring.reserve_if_known(&tx.producer, len) else { return false };
        if fill(Room(reservation.payload, len)).is_none() {
            return false;
        }
        let solicited = request.flags.contains(SendFlags::SOLICITED);
        let last_packet = LastPacket { imm_or_inv: ImmOrInv::None, solicited };
        let header = match request.target {
            None => template.header(psn, last_packet, self.theirs().requests().read_count()),
            Some(target) => template.write_header(psn, target, len),
        };
        tx.last_destination = record::destination(header);
        self.publish(reservation, &mut tx.producer, header);
        drop(tx);
        self.ring_doorbell();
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
#[derive(Clone, Copy)]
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

    /// Its PSN, [`LastPacket`] and payload, if it is of the connection that `template` stands for.
    #[inline(always)]
    pub fn open(&self, template: &HeaderTemplate) -> Option<(Psn, LastPacket, Payload<'a>)> {
        let (psn, last_packet) = template.recognise(self.0.header)?;
        Some((psn, last_packet, Payload(self.0.payload, self.0.len)))
    }
}
