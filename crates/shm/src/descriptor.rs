//! Where peers announce their direct copies, so that the owner of the memory can call them off.
//!
//! A process has a few copy descriptors for each slot, in the file of its doorbell. The second half
//! of that file holds only the ranges that the kernel reads. The broker zeroes it when the process
//! ends, so a copier that was stopped just before its system call cannot reach whoever has the
//! thread id next.

use std::time::{Duration, Instant};

use os::thread::Tid;
use os::thread_state::{Copying, is_copying};
use queue::{Address, Key};
use wire::{Qpn, Slot};

use crate::Backoff;
use crate::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::atomic::{AtomicU64, fence};
use crate::doorbell::Doorbell;

/// A cache line, so that peers do not slow each other.
const LINE_WORDS: usize = 8;
/// So many threads of one peer can copy at once.
pub(crate) const PER_PEER: usize = 4;
/// The doorbell, and then each copy descriptor's first line. Slot 0 has no process.
const HALF_WORDS: usize = Slot::COUNT * PER_PEER * LINE_WORDS;
const _: () = assert!(Doorbell::WORDS <= PER_PEER * LINE_WORDS);

/// Of the whole file.
pub(crate) const WORDS: usize = 2 * HALF_WORDS;

/// No chunk takes this long, unless the peer has scribbled on its copy descriptor.
const LONGEST_CHUNK: Duration = Duration::from_secs(10);

/// What an owner has taken back.
#[derive(Clone, Copy, Debug)]
pub enum Revoked {
    Region(Key),
    Qp(Qpn),
    /// Pages of any number of regions.
    Pages,
}

pub(crate) struct Chunk {
    pub start: Address,
    pub len: u32,
    pub qpn: Qpn,
    pub key: Key,
    pub serial: u32,
    pub thread: Tid,
}

/// Where one peer announces the chunk that it is copying.
#[derive(Clone, Copy)]
pub(crate) struct CopyDescriptor<'a> {
    /// Address and length, as `struct iovec`.
    pub range: &'a [AtomicU64; 2],
    /// The QPN and the rkey.
    pub subject: &'a AtomicU64,
    /// A serial number and the copying thread; zero between chunks.
    pub copier: &'a AtomicU64,
}

impl<'a> CopyDescriptor<'a> {
    #[inline]
    pub fn new(words: &'a [AtomicU64; WORDS], copier: Slot, index: usize) -> Self {
        let line = (copier.index() * PER_PEER + index) * LINE_WORDS;
        let [first, second] = [0, HALF_WORDS].map(|half| &words[half + line..]);
        Self { range: &second.as_chunks().0[0], subject: &first[0], copier: &first[1] }
    }

    /// `copy` must check the grants once more, and then have the kernel read [`Self::range`].
    #[inline]
    pub fn announce<T>(self, chunk: Chunk, copy: impl FnOnce() -> T) -> T {
        self.range[0].store(chunk.start.0, Relaxed);
        self.range[1].store(chunk.len.into(), Relaxed);
        self.subject.store(u64::from(chunk.qpn.get()) << 32 | u64::from(chunk.key.0), Release);
        self.copier.store(u64::from(chunk.serial) << 32 | u64::from(chunk.thread.0), Release);
        fence(SeqCst);
        let copied = copy();
        self.copier.store(0, Release);
        copied
    }

    /// Calls off a chunk that uses what was revoked, or waits until it can no longer be copying.
    /// A fence must lie between the revocation and this. It does not allocate.
    pub fn quiesce(self, revoked: Revoked) {
        let copier = self.copier.load(Acquire);
        let subject = self.subject.load(Acquire);
        let is_affected = match revoked {
            Revoked::Region(key) => subject as u32 == key.0,
            Revoked::Qp(qpn) => subject >> 32 == qpn.get().into(),
            Revoked::Pages => true,
        };
        if copier == 0 || !is_affected {
            return;
        }
        self.range[1].store(0, SeqCst);
        let (mut backoff, mut deadline) = (Backoff::default(), Instant::now() + LONGEST_CHUNK);
        while self.copier.load(Acquire) == copier {
            match if backoff.is_spinning() {
                Copying::Perhaps
            } else {
                is_copying(Tid(copier as u32))
            } {
                Copying::Yes => deadline = Instant::now() + LONGEST_CHUNK,
                Copying::Perhaps if Instant::now() < deadline => {}
                // Its length is zero, so nobody needs to wait for this chunk again.
                _ => drop(self.copier.compare_exchange(copier, 0, Relaxed, Relaxed)),
            }
            backoff.pause();
        }
    }
}
