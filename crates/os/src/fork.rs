//! What a forked child must not share with its parent.
//!
//! The child lacks its parent's other threads, so it must never wait for one. A static with a lock
//! is therefore a [`PerProcess`]. One that is set once is from `once_cell::race`, since `std`'s
//! `Once` and `OnceLock` wait for the thread that has begun to set them.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32};

use crate::descriptors::{self, OURS, Set};

static FORKS: AtomicU32 = AtomicU32::new(0);
/// This process's id as of its last `fork`, or 0 while it has nothing that a child must drop.
static PID: AtomicI32 = AtomicI32::new(0);
static PRIVATE: Set = Set::new();

/// A `fork` on another thread would miss a handler that only our first call registers.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = register_handler;

extern "C" fn register_handler() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, Relaxed) {
        // SAFETY: the handler only touches atomics and makes system calls.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
}

/// Tells a process from its forked children.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    pub fn current() -> Self {
        if PID.load(Relaxed) == 0 {
            // Another library's constructor may call us before our own has run.
            register_handler();
            PID.store(own_pid(), Relaxed);
        }
        Self(FORKS.load(Relaxed))
    }

    /// Whether this value came here through `fork`.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

fn own_pid() -> i32 {
    rustix::process::getpid().as_raw_pid()
}

/// Whether this is a child that ran no fork handlers, as after `vfork`. It may share our statics
/// with its parent, and is about to call `exec`.
pub(crate) fn is_unannounced_child() -> bool {
    PID.load(Relaxed) != own_pid()
}

/// Whether a [`Private`] owns `fd`.
pub(crate) fn is_private(fd: RawFd) -> bool {
    PRIVATE.contains(fd)
}

extern "C" fn in_child() {
    if PID.load(Relaxed) == 0 {
        return;
    }
    FORKS.fetch_add(1, Relaxed);
    PID.store(own_pid(), Relaxed);
    crate::memory::forget_other_threads();
    OURS.iter().for_each(|fd| OURS.remove(fd));
    for fd in PRIVATE.iter() {
        PRIVATE.remove(fd);
        // The kernel copies the descriptors before the memory, so one that another thread opened in
        // between is listed but not open.
        // SAFETY: a `Private` owns the number, and does not close it again in a child.
        unsafe {
            if rustix::io::fcntl_getfd(BorrowedFd::borrow_raw(fd)).is_ok() {
                rustix::io::close(fd);
            }
        }
    }
    crate::tokens::replace_inherited();
}

/// A descriptor that is closed in a forked child, which would otherwise keep it open and so hide
/// its parent's death. The child must not use an inherited one. The program cannot close it.
#[derive(Debug)]
pub struct Private<T: AsFd> {
    inner: ManuallyDrop<T>,
    generation: Generation,
}

impl<T: AsFd + From<OwnedFd> + Into<OwnedFd>> Private<T> {
    /// The descriptor may get another number.
    pub fn new(inner: T) -> Self {
        let (fd, generation) = (descriptors::move_aside(inner.into()), Generation::current());
        [&PRIVATE, &OURS].into_iter().for_each(|set| set.insert(fd.as_raw_fd()));
        Self { inner: ManuallyDrop::new(fd.into()), generation }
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
        [&PRIVATE, &OURS].into_iter().for_each(|set| set.remove(self.as_fd().as_raw_fd()));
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

    /// The value, if this process has asked for it before. It never allocates.
    #[inline]
    pub fn existing(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null or comes from a box that is never freed.
        let (generation, value) = unsafe { self.0.load(Acquire).as_ref() }?;
        (!generation.is_inherited()).then_some(value)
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

#[cfg(test)]
mod tests {
    use super::*;

    /// The wait status of a forked child that exits with what `work` returns.
    fn status_of(work: impl FnOnce() -> i32) -> i32 {
        let mut status = -1;
        // SAFETY: the child only makes system calls.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(work()),
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        status
    }

    #[test]
    fn a_child_may_lack_a_descriptor_that_was_opened_during_its_fork() {
        let status = status_of(|| {
            let event = rustix::event::eventfd(0, rustix::event::EventfdFlags::empty()).unwrap();
            let private = ManuallyDrop::new(Private::new(event));
            // SAFETY: nothing uses or closes it again.
            unsafe { rustix::io::close(private.as_raw_fd()) };
            (status_of(|| 0) != 0).into()
        });
        assert_eq!(status, 0);
    }
}
