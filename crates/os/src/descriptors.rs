//! Keeping our descriptors apart from the program's.
//!
//! A program that closes every descriptor, or writes to a stream that it has closed, must not break
//! our connections. Worse, we would go on using a number that the program has opened again.

use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use crate::fork::Generation;

/// Programs pick the numbers below this by hand. It is also below 64, where the kernel first has to
/// grow the table of descriptors, which takes milliseconds in a process with threads.
pub const LOWEST: RawFd = 32;

/// Linux's default `fs.nr_open`.
const MOST: usize = 1 << 20;

/// A set of descriptors. It needs no lock, so a child can read it whatever its parent's other
/// threads were doing.
pub(crate) struct Set([AtomicU64; MOST / 64]);

/// Those that the program may not close.
pub(crate) static OURS: Set = Set::new();

impl Set {
    pub const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; _])
    }

    fn place(&self, fd: RawFd) -> Option<(&AtomicU64, u64)> {
        Some((self.0.get(fd as usize / 64)?, 1 << (fd as usize % 64)))
    }

    pub fn insert(&self, fd: RawFd) {
        self.place(fd).map(|(word, bit)| word.fetch_or(bit, AcqRel));
    }

    pub fn remove(&self, fd: RawFd) {
        self.place(fd).map(|(word, bit)| word.fetch_and(!bit, AcqRel));
    }

    pub fn contains(&self, fd: RawFd) -> bool {
        self.place(fd).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
    }

    /// In ascending order.
    pub fn iter(&self) -> impl Iterator<Item = RawFd> {
        let words = self.0.iter().map(|word| word.load(Relaxed)).enumerate();
        words.filter(|(_, bits)| *bits != 0).flat_map(|(index, bits)| {
            (0..64)
                .filter(move |bit| bits >> bit & 1 != 0)
                .map(move |bit| index as RawFd * 64 + bit)
        })
    }
}

/// The same file under a number that programs leave alone, if the process's limit allows one.
pub(crate) fn move_aside(fd: OwnedFd) -> OwnedFd {
    let mut floors = [LOWEST, 3].into_iter().filter(|floor| fd.as_raw_fd() < *floor);
    floors.find_map(|floor| rustix::io::fcntl_dupfd_cloexec(&fd, floor).ok()).unwrap_or(fd)
}

pub(crate) fn protect(fd: BorrowedFd<'_>) {
    // A forked child is free to close what it inherits, so we have to hear of forks.
    Generation::current();
    OURS.insert(fd.as_raw_fd());
}

/// Whether the program must be kept from closing or replacing `fd`.
#[inline]
pub fn is_ours(fd: RawFd) -> bool {
    OURS.contains(fd) && !crate::fork::is_unannounced_child()
}

/// The parts of `range` between our descriptors.
pub fn not_ours(range: RangeInclusive<u32>) -> impl Iterator<Item = RangeInclusive<u32>> {
    let (mut first, last) = (u64::from(*range.start()), u64::from(*range.end()));
    let is_ours = !crate::fork::is_unannounced_child();
    let ours = is_ours.then(|| OURS.iter()).into_iter().flatten().map(|fd| fd as u64);
    let ends = ours.filter(move |fd| range.contains(&(*fd as u32))).chain([last + 1]);
    ends.filter_map(move |end| {
        let start = std::mem::replace(&mut first, end + 1);
        (start < end).then(|| start as u32..=(end - 1) as u32)
    })
}
