//! Direct copies: a WRITE or READ that the requester carries out alone, through the kernel.
//!
//! The copier announces each chunk on a desk in shared memory, checks the grants once more, and
//! has the kernel read the remote range from that desk. The owner revokes, then looks at the desk:
//! either the copier sees the revocation, or the owner sees the chunk and zeroes its length.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};

use arrayvec::ArrayVec;
use os::lock::{Backoff, Lock};
use os::thread::{Direction, Span, Tid};
use queue::{Access, Address, Fault, Key, Memory, Operation, Posted, QueuePair, Remote, limits};
use rustix::io::Errno;
use transport::Outbound;
use wire::Qpn;

use crate::record::start_of;
use crate::{Envelope, Grants};

/// Bounds how long a revocation waits.
const CHUNK: u32 = 1 << 20;
/// The kernel's copy may store its last byte early, so this much is copied by itself.
const TAIL: u64 = 8;

/// What an owner has taken back.
#[derive(Clone, Copy, Debug)]
pub enum Revoked {
    Region(Key),
    Qp(Qpn),
}

/// Where one side of a link announces the chunk that it is copying.
#[derive(Clone, Copy)]
pub(crate) struct Desk<'a> {
    /// Address and length, as `struct iovec`.
    range: &'a [AtomicU64; 2],
    /// The QPN and the rkey.
    subject: &'a AtomicU64,
    /// A serial number and the copying thread; zero between chunks.
    copier: &'a AtomicU64,
}

impl<'a> Desk<'a> {
    pub const WORDS: usize = 16;

    pub fn new(words: &'a [AtomicU64]) -> Self {
        Self { range: &words.as_chunks().0[0], subject: &words[2], copier: &words[3] }
    }

    /// Calls off a chunk that uses what was revoked, or waits until it can no longer be copying.
    pub fn recall(self, revoked: Revoked) {
        let copier = self.copier.load(Acquire);
        let subject = self.subject.load(Acquire);
        let affected = match revoked {
            Revoked::Region(key) => subject as u32 == key.0,
            Revoked::Qp(qpn) => subject >> 32 == qpn.get().into(),
        };
        if copier == 0 || !affected {
            return;
        }
        self.range[1].store(0, SeqCst);
        let (mut backoff, started) = (Backoff::default(), std::time::Instant::now());
        while self.copier.load(Acquire) == copier {
            // No chunk takes this long, unless the peer has scribbled on its desk.
            let overdue = || started.elapsed().as_secs() >= 10;
            if !backoff.is_spinning() && (Tid(copier as u32).is_at_rest() || overdue()) {
                return;
            }
            backoff.pause();
        }
    }
}

/// Our means of copying to and from one peer.
pub(crate) struct Copier {
    /// The peer's background thread. Unlike its pid, that does not outlive an `exec`.
    target: Tid,
    grants: Grants,
    refused: AtomicBool,
    /// Counts chunks, and is held during each.
    serial: Lock<u32>,
}

struct Job<'a> {
    qp: &'a QueuePair,
    envelope: &'a Envelope,
    direction: Direction,
    remote: Remote,
    len: u32,
}

impl Copier {
    pub fn new(target: Tid, grants: Grants) -> Self {
        Self { target, grants, refused: AtomicBool::new(false), serial: Lock::new(0) }
    }

    /// Whether this is a kind of request that we may be able to copy.
    #[inline]
    pub fn serves(&self, send: &Posted) -> Option<(Direction, Remote)> {
        let served = match send.operation {
            Operation::Write { remote, immediate: None } => (Direction::Write, remote),
            Operation::Read { remote } => (Direction::Read, remote),
            _ => return None,
        };
        (send.len > 0 && served.1.key.window().is_none() && !self.refused.load(Relaxed))
            .then_some(served)
    }

    /// Copies the QP's oldest request. After a failure some of it may have been copied, but never
    /// its last byte, so that it can be sent through the ring as if nothing had happened.
    #[inline]
    pub fn copy(&self, desk: Desk, qp: &QueuePair, to: &Envelope, memory: &impl Memory) -> bool {
        let Some(send) = qp.send(qp.oldest_send()) else { return false };
        let Some((direction, remote)) = self.serves(send) else { return false };
        let job = Job { qp, envelope: to, direction, remote, len: send.len };
        let mut offset = 0;
        while offset < job.len {
            let len = chunk_len(job.len - offset);
            if self.copy_chunk(desk, &job, (offset, len), memory).is_none() {
                return false;
            }
            offset += len;
        }
        true
    }

    fn copy_chunk(
        &self,
        desk: Desk,
        job: &Job,
        (offset, len): (u32, u32),
        memory: &impl Memory,
    ) -> Option<()> {
        let target = self.granted(job, offset)?;
        let mut serial = self.serial.lock();
        let local = local_spans(job.qp, offset, len, memory)?;

        *serial = serial.wrapping_add(1);
        desk.range[0].store(target.0, Relaxed);
        desk.range[1].store(len.into(), Relaxed);
        let qpn = job.envelope.destination.get();
        desk.subject.store(u64::from(qpn) << 32 | u64::from(job.remote.key.0), Release);
        desk.copier.store(u64::from(*serial) << 32 | u64::from(Tid::current().0), Release);
        fence(SeqCst);
        let copied = (self.granted(job, offset) == Some(target))
            .then(|| self.target.copy(job.direction, &local, desk.range));
        desk.copier.store(0, Release);

        match copied? {
            Ok(moved) => (moved == len as usize).then_some(()),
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
        let grant = self.grants.granted(job.envelope.destination);
        if (grant.requester, grant.epoch) != (job.envelope.source, job.envelope.epoch) {
            return None;
        }
        let needed = match job.direction {
            Direction::Read => Access::REMOTE_READ,
            Direction::Write => Access::REMOTE_WRITE,
        };
        let Remote { iova, key } = job.remote.advanced(offset);
        grant.rights.resolve(self.grants.region(key), needed, iova, job.len - offset)
    }

    /// Waits for a chunk of ours that may be using a local key.
    pub fn finish_chunk(&self) {
        drop(self.serial.lock());
    }
}

/// Where stores may overtake each other, only the fence between two chunks keeps the tail last.
fn chunk_len(left: u32) -> u32 {
    let is_tail_apart = !os::memory::STORES_IN_ORDER && left > TAIL as u32;
    CHUNK.min(if is_tail_apart { left - TAIL as u32 } else { left })
}

type Spans = ArrayVec<Span, { limits::MAX_SGE as usize + 1 }>;

fn local_spans(qp: &QueuePair, offset: u32, len: u32, memory: &impl Memory) -> Option<Spans> {
    let mut spans = Spans::new();
    let visited = qp.visit(qp.oldest_send(), offset, len, memory, |piece| {
        // A stretch of the null region may be more pieces than one call takes.
        let span = Span { address: start_of(piece), len: piece.size().into() };
        (spans.remaining_capacity() > 1).then(|| spans.push(span)).ok_or(Fault)
    });
    visited.ok()?;
    let last = spans.last_mut()?;
    if last.len > TAIL {
        last.len -= TAIL;
        let address = last.address + last.len;
        spans.push(Span { address, len: TAIL });
    }
    Some(spans)
}
