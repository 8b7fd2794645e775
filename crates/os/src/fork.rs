//! What a forked child must not share with its parent.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// A bit for each descriptor up to Linux's default `fs.nr_open`. It needs no lock, so a child
/// can read it whatever its parent's other threads were doing.
static PRIVATE: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];

/// Tells a process from its forked children.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    pub fn current() -> Self {
        static WATCHING: AtomicBool = AtomicBool::new(false);
        if !WATCHING.swap(true, AcqRel) {
            // SAFETY: the handler only touches atomics and calls `close`.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
        Self(FORKS.load(Relaxed))
    }

    /// Whether this value came here through `fork`.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    for (index, word) in PRIVATE.iter().enumerate().filter(|(_, word)| word.load(Relaxed) != 0) {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 != 0) {
            // SAFETY: a `Private` owns the descriptor, and does not close it again in a child.
            unsafe { rustix::io::close((index * 64 + bit) as RawFd) };
        }
    }
}

/// A descriptor that is closed in a forked child, which would otherwise keep it open and so hide
/// its parent's death. The child must not use an inherited one.
#[derive(Debug)]
pub struct Private<T: AsFd> {
    inner: ManuallyDrop<T>,
    generation: Generation,
}

impl<T: AsFd> Private<T> {
    pub fn new(inner: T) -> Self {
        let private = Self { inner: ManuallyDrop::new(inner), generation: Generation::current() };
        if let Some((word, bit)) = private.mark() {
            word.fetch_or(bit, AcqRel);
        }
        private
    }

    fn mark(&self) -> Option<(&'static AtomicU64, u64)> {
        let fd = self.as_fd().as_raw_fd() as usize;
        Some((PRIVATE.get(fd / 64)?, 1 << (fd % 64)))
    }
}

impl<T: AsFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> AsFd for Private<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl<T: AsFd> Drop for Private<T> {
    fn drop(&mut self) {
        if self.generation.is_inherited() {
            return;
        }
        if let Some((word, bit)) = self.mark() {
            word.fetch_and(!bit, AcqRel);
        }
        // SAFETY: `inner` is not used again.
        unsafe { ManuallyDrop::drop(&mut self.inner) };
    }
}

/// A static that starts afresh in a forked child, where the parent's value may be locked for good.
pub struct PerProcess<T>(AtomicPtr<(Generation, T)>);

impl<T: Default + Sync + 'static> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "only statics are built, which needs const")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&self) -> &'static T {
        loop {
            let seen = self.0.load(Acquire);
            // SAFETY: the pointer is null or comes from a box that is never freed.
            match unsafe { seen.as_ref() } {
                Some((generation, value)) if !generation.is_inherited() => return value,
                _ => {
                    // A thread that loses this race leaks one default value.
                    let fresh = Box::into_raw(Box::new((Generation::current(), T::default())));
                    let _ = self.0.compare_exchange(seen, fresh, AcqRel, Acquire);
                }
            }
        }
    }
}
