//! Direct copies: the bytes of a request go through the kernel, and not through the ring.
//!
//! The copier announces each chunk in the owner's copy descriptors, checks its right once more, and
//! has the kernel read the remote range from there. The owner revokes, then looks at them: either the
//! copier sees the revocation, or the owner sees the chunk and zeroes its length.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use memory::{LocalBuffer, PeerRegions};
use os::lock::{Guard, Lock};
use os::mapping::View;
use os::thread::Tid;
use progress::tuning::LONG_DIRECT_COPY;
use queue::{Address, Key};
use rustix::io::Errno;
use wire::{Qpn, Slot};

use crate::Grants;
use crate::descriptor::{self, Chunk, CopyDescriptor, PER_PEER};

/// Our means of copying to and from one peer.
pub(crate) struct Copier {
    /// The peer's background thread. Unlike its pid, that does not outlive an `exec`.
    target: Tid,
    pub regions: PeerRegions,
    pub grants: Grants,
    descriptors: View<{ descriptor::WORDS }>,
    own_slot: Slot,
    refused: AtomicBool,
    serials: [Serial; PER_PEER],
}

/// Counts the chunks of one copy descriptor, and is held during each.
#[derive(Default)]
#[repr(align(64))]
struct Serial(Lock<u32>);

/// One thread's use of a copy descriptor.
pub(crate) struct Copying<'a> {
    copier: &'a Copier,
    descriptor: CopyDescriptor<'a>,
    serial: Guard<'a, u32>,
    thread: Tid,
}

/// Bytes of the peer's, with the QP and the key whose revocation must wait for them.
#[derive(Clone, Copy)]
pub(crate) struct PeerRange {
    pub start: Address,
    pub len: u32,
    pub qpn: Qpn,
    pub key: Key,
}

impl Copier {
    pub fn new(
        target: Tid,
        (regions, grants): (PeerRegions, Grants),
        descriptors: View<{ descriptor::WORDS }>,
        own_slot: Slot,
    ) -> Self {
        let (refused, serials) = Default::default();
        Self { target, regions, grants, descriptors, own_slot, refused, serials }
    }

    #[inline]
    pub fn is_refused(&self) -> bool {
        self.refused.load(Relaxed)
    }

    /// Takes a copy descriptor for a request of `len` bytes. If all are in use, a short request is
    /// quicker through the ring than behind another thread's chunk.
    #[inline]
    pub fn begin(&self, len: u32) -> Option<Copying<'_>> {
        let thread = Tid::current();
        let own = thread.0 as usize % PER_PEER;
        let mut others = (own..own + PER_PEER).map(|index| index % PER_PEER);
        let free = others.find_map(|index| Some((index, self.serials[index].0.try_lock()?)));
        let wait = || (len >= LONG_DIRECT_COPY).then(|| (own, self.serials[own].0.lock()));
        let (index, serial) = free.or_else(wait)?;
        let descriptor = CopyDescriptor::new(self.descriptors.words(), self.own_slot, index);
        Some(Copying { copier: self, descriptor, serial, thread })
    }

    /// Waits for the chunks that are being copied.
    pub fn finish_chunks(&self) {
        self.serials.iter().for_each(|serial| drop(serial.0.lock()));
    }
}

impl Copying<'_> {
    /// Returns whether all of `range` has been copied. `is_allowed` is asked once it is announced.
    #[inline]
    pub fn copy(
        &mut self,
        local: &LocalBuffer,
        range: PeerRange,
        is_allowed: impl FnOnce() -> bool,
    ) -> bool {
        let (copier, descriptor, PeerRange { start, len, qpn, key }) =
            (self.copier, self.descriptor, range);
        *self.serial = self.serial.wrapping_add(1);
        let chunk = Chunk { start, len, qpn, key, serial: *self.serial, thread: self.thread };
        let copied = descriptor.announce(chunk, || {
            // A dead peer's grants stay, and its thread's id may be another process's by now.
            (copier.grants.liveness().is_alive() && is_allowed())
                .then(|| local.copy(copier.target, descriptor.range))
        });
        os::simulation::count_copy(len.into());
        if let Some(Err(error)) = &copied
            && !matches!(Errno::from_io_error(error), Some(Errno::FAULT | Errno::NOMEM))
        {
            copier.refused.store(true, Relaxed);
        }
        matches!(copied, Some(Ok(moved)) if moved == len as usize)
    }
}
