//! A word of shared memory that the kernel itself changes when a thread ends.
//!
//! It is a robust mutex that the thread holds. However the thread ends, also by `exec` or SIGKILL,
//! the kernel marks the mutex before the thread's id can go to another.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

/// Starts as all zeros, which says nothing.
#[derive(Clone, Copy)]
pub struct Liveness<'a>(&'a [AtomicU64; WORDS]);

pub const WORDS: usize = 8;
/// The word after the mutex, which says whether a thread has ever held it.
const WAS_HELD: usize = WORDS - 1;
const _: () = assert!(size_of::<libc::pthread_mutex_t>() <= 8 * WAS_HELD);

/// The calling thread lives for as long as this does.
pub struct Alive<'a>(*mut libc::pthread_mutex_t, PhantomData<Liveness<'a>>);

impl<'a> Liveness<'a> {
    pub fn new(words: &'a [AtomicU64; WORDS]) -> Self {
        Self(words)
    }

    /// `None` where the kernel has no robust mutexes. libc keeps pointers in the words, so other
    /// processes must be unable to write them, and only one thread may ever call this.
    pub fn hold(self) -> Option<Alive<'a>> {
        let (mutex, mut attributes) = (self.0.as_ptr().cast_mut().cast(), MaybeUninit::uninit());
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the attributes are initialised first. The words have room for the mutex, and
        // outlive the result, whose drop makes libc forget them.
        let is_held = unsafe {
            libc::pthread_mutexattr_init(attributes);
            libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutex_init(mutex, attributes) == 0 && libc::pthread_mutex_lock(mutex) == 0
        };
        self.0[WAS_HELD].store(is_held.into(), Release);
        is_held.then(|| Alive(mutex, PhantomData))
    }

    /// The kernel's ABI has the holder's id in the mutex's first 30 bits, and clears them.
    #[inline]
    pub fn is_alive(self) -> bool {
        self.0[0].load(Acquire) as u32 & libc::FUTEX_TID_MASK != 0
    }

    #[inline]
    pub fn has_ended(self) -> bool {
        self.0[WAS_HELD].load(Acquire) != 0 && !self.is_alive()
    }
}

impl Drop for Alive<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread locked it, and its words are still there.
        unsafe { libc::pthread_mutex_unlock(self.0) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_ends_without_a_word_is_known_to_have_ended() {
        static WORDS: [AtomicU64; super::WORDS] = [const { AtomicU64::new(0) }; _];
        let liveness = Liveness::new(&WORDS);
        assert!(!liveness.is_alive() && !liveness.has_ended());
        let thread = std::thread::spawn(move || {
            std::mem::forget(liveness.hold().unwrap());
            assert!(liveness.is_alive() && !liveness.has_ended());
        });
        thread.join().unwrap();
        assert!(!liveness.is_alive() && liveness.has_ended());
    }
}
