//! Direct copies: a WRITE or READ that the requester carries out alone, through the kernel.
//!
//! The copier announces each chunk in the owner's copy descriptors, checks the grants once more, and has the
//! kernel read the remote range from there. The owner revokes, then looks at the copy descriptors: either the
//! copier sees the revocation, or the owner sees the chunk and zeroes its length.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use memory::{LocalBuffer, PeerRegions, tail_len};
use os::lock::Lock;
use os::thread::{Direction, Tid};
use progress::tuning::{BYTES_PER_TURN, LONG_DIRECT_COPY};
use queue::{Access, Address, Memory, Operation, QueuePair, Remote, SendWqe};
use rustix::io::Errno;

use crate::descriptor::{Chunk, CopyDescriptor};

use crate::{ConnHeader, Grants};

const CHUNK: u64 = BYTES_PER_TURN as u64;
const WORD: u64 = 8;

/// Our means of copying to and from one peer.
pub(crate) struct Copier {
    /// The peer's background thread. Unlike its pid, that does not outlive an `exec`.
    target: Tid,
    regions: PeerRegions,
    grants: Grants,
    refused: AtomicBool,
    /// Counts chunks, and is held during each.
    serial: Lock<u32>,
}

struct Job<'a> {
    qp: &'a QueuePair,
    conn_header: &'a ConnHeader,
    direction: Direction,
    remote: Remote,
    len: u32,
}

impl Copier {
    pub fn new(target: Tid, regions: PeerRegions, grants: Grants) -> Self {
        Self { target, regions, grants, refused: AtomicBool::new(false), serial: Lock::new(0) }
    }

    /// Whether this is a kind of request that we may be able to copy.
    #[inline]
    pub fn serves(&self, send: &SendWqe) -> Option<(Direction, Remote)> {
        let served = match send.operation {
            Operation::Write { remote, immediate: None } => (Direction::Write, remote),
            Operation::Read { remote } => (Direction::Read, remote),
            _ => return None,
        };
        (send.len > 0 && served.1.key.window().is_none() && !self.refused.load(Relaxed))
            .then_some(served)
    }

    /// Copies a chunk of the QP's oldest request, and returns its length. After a failure some of the
    /// request may have been copied, but never its last byte, so that it can be sent through the
    /// ring as if nothing had happened.
    #[inline]
    pub fn copy(
        &self,
        descriptor: CopyDescriptor,
        (qp, offset): (&QueuePair, u32),
        to: &ConnHeader,
        memory: &impl Memory,
    ) -> Option<u32> {
        let send = qp.send(qp.oldest_send())?;
        let (direction, remote) = self.serves(send)?;
        self.copy_chunk(
            descriptor,
            &Job { qp, conn_header: to, direction, remote, len: send.len },
            offset,
            memory,
        )
    }

    fn copy_chunk(
        &self,
        descriptor: CopyDescriptor,
        job: &Job,
        offset: u32,
        memory: &impl Memory,
    ) -> Option<u32> {
        let target = self.granted(job, offset)?;
        let len = chunk_len(target, job.len - offset);
        // A short request is quicker through the ring than behind another thread's chunk.
        let mut serial =
            if job.len < LONG_DIRECT_COPY { self.serial.try_lock()? } else { self.serial.lock() };
        let _local_keys_stay = os::memory::Access::begin();
        let local = LocalBuffer::new(job.qp, (offset, len), (job.direction, target), memory)?;

        *serial = serial.wrapping_add(1);
        let (qpn, key) = (job.conn_header.destination, job.remote.key);
        let chunk = Chunk { start: target, len, qpn, key, serial: *serial, thread: Tid::current() };
        let copied = descriptor.announce(chunk, || {
            let is_granted = self.granted(job, offset) == Some(target);
            is_granted.then(|| local.copy(self.target, descriptor.range))
        });

        os::simulation::count_copy(len.into());
        match copied? {
            Ok(moved) => (moved == len as usize).then_some(len),
            Err(error) => {
                if !matches!(Errno::from_io_error(&error), Some(Errno::FAULT | Errno::NOMEM)) {
                    self.refused.store(true, Relaxed);
                }
                None
            }
        }
    }

    /// Where the rest of the job lies in the peer's memory, if the peer allows all of it.
    fn granted(&self, job: &Job, offset: u32) -> Option<Address> {
        let grant = self.grants.granted(job.conn_header.destination);
        // A dead peer's grants stay, and its thread's id may be another process's by now.
        if (grant.requester, grant.epoch) != (job.conn_header.source, job.conn_header.epoch)
            || !self.grants.liveness().is_alive()
        {
            return None;
        }
        let needed = match job.direction {
            // Copies are never in flight together, which would hide that the peer takes too few.
            Direction::Read if job.qp.attributes().max_rd_atomic > grant.depth => return None,
            Direction::Read => Access::REMOTE_READ,
            Direction::Write => Access::REMOTE_WRITE,
        };
        self.regions.resolve(grant.rights, needed, job.remote.advanced(offset), job.len - offset)
    }

    /// Waits for the chunk that is being copied.
    pub fn finish_chunk(&self) {
        drop(self.serial.lock());
    }
}

/// A chunk never ends inside an aligned word. Where stores may overtake each other, only the fence
/// between two chunks keeps the tail last.
fn chunk_len(Address(target): Address, left: u32) -> u32 {
    let (left, tail) = (u64::from(left), tail_len(target, left.into()));
    let is_tail_apart = !os::memory::STORES_IN_ORDER && left > tail;
    (CHUNK - target % WORD).min(if is_tail_apart { left - tail } else { left }) as u32
}
