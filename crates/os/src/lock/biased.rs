//! The lock itself. It takes all that it needs from its parent, so that a model can stand in.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::atomic::{AtomicBool, AtomicU16, AtomicUsize};
use super::{Backoff, EARNS_PRIVILEGE, barrier, may_be_favoured, this_thread};

/// How long a newcomer lets a long waiter go first. That one may have lost its core.
const NAPS_OF_DEFERENCE: u32 = 4;

/// A mutex that the thread which uses it most takes with plain loads and stores.
///
/// An atomic swap waits until earlier stores to a ring have reached the other core, and a message
/// would need a dozen. So one thread may become the lock's *favourite*, for good, and while no other
/// comes it is *privileged*: it only sets a flag of its own. Another thread ends the privilege with a
/// barrier, after which either it sees that flag or the favourite sees that it must queue.
///
/// Nobody wakes a waiter: it spins, yields and then naps, so nothing may block under this lock. Once
/// one yields, newcomers let it go first, or a thread that takes the lock again at once would starve it.
#[derive(Default)]
pub struct Lock<T> {
    /// The favourite while it is privileged, and otherwise 0. It changes only under `held`.
    pub(super) privileged: AtomicUsize,
    /// Written only by the favourite, which is why there is never a second one.
    favourite_inside: AtomicBool,
    held: AtomicBool,
    pub(super) has_long_waiter: AtomicBool,
    /// The rest is under `held`. The thread that came last has done so `streak` times in a row.
    streak: AtomicU16,
    latest: AtomicUsize,
    favourite: AtomicUsize,
    value: UnsafeCell<T>,
}

// SAFETY: the two flags give the value to one thread at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// The flag by which we hold it.
    flag: &'a AtomicBool,
    /// Keeps the guard on its thread.
    _value: PhantomData<*mut T>,
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self {
            privileged: AtomicUsize::new(0),
            favourite_inside: AtomicBool::new(false),
            held: AtomicBool::new(false),
            has_long_waiter: AtomicBool::new(false),
            streak: AtomicU16::new(0),
            favourite: AtomicUsize::new(0),
            latest: AtomicUsize::new(0),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let flag = if self.enter_privileged() {
            &self.favourite_inside
        } else if self.has_long_waiter.load(Relaxed) {
            return None;
        } else {
            self.try_queue()?
        };
        Some(Guard { lock: self, flag, _value: PhantomData })
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        let flag = if self.enter_privileged() { &self.favourite_inside } else { self.queue() };
        Guard { lock: self, flag, _value: PhantomData }
    }

    #[inline(always)]
    fn enter_privileged(&self) -> bool {
        let me = this_thread();
        if self.privileged.load(Relaxed) != me || self.favourite_inside.load(Relaxed) {
            return false;
        }
        self.favourite_inside.store(true, Relaxed);
        barrier::light();
        let entered = self.privileged.load(Acquire) == me;
        if !entered {
            self.favourite_inside.store(false, Release);
        }
        entered
    }

    #[cold]
    #[inline(never)]
    fn queue(&self) -> &AtomicBool {
        let mut backoff = Backoff::default();
        while self.has_long_waiter.load(Relaxed) && backoff.naps() < NAPS_OF_DEFERENCE {
            backoff.pause();
        }
        loop {
            if let Some(flag) = self.try_queue() {
                if !backoff.is_spinning() {
                    self.has_long_waiter.store(false, Relaxed);
                }
                return flag;
            }
            if !backoff.is_spinning() {
                self.has_long_waiter.store(true, Relaxed);
            }
            backoff.pause();
        }
    }

    /// Returns the flag that the caller then holds.
    #[cold]
    #[inline(never)]
    fn try_queue(&self) -> Option<&AtomicBool> {
        if self.held.load(Relaxed)
            || self.held.compare_exchange(false, true, Acquire, Relaxed).is_err()
        {
            return None;
        }
        if self.privileged.load(Relaxed) != 0 {
            self.privileged.store(0, Relaxed);
            barrier::across_threads();
        }
        if self.favourite_inside.load(Acquire) {
            self.streak.store(0, Relaxed);
            self.held.store(false, Release);
            return None;
        }
        let me = this_thread();
        if !self.earns_privilege(me) {
            return Some(&self.held);
        }
        self.favourite_inside.store(true, Relaxed);
        self.privileged.store(me, Relaxed);
        self.held.store(false, Release);
        Some(&self.favourite_inside)
    }

    fn earns_privilege(&self, me: usize) -> bool {
        let streak =
            if self.latest.load(Relaxed) == me { self.streak.load(Relaxed) + 1 } else { 0 };
        self.latest.store(me, Relaxed);
        self.streak.store(if streak < EARNS_PRIVILEGE { streak } else { 0 }, Relaxed);
        let earned = streak == EARNS_PRIVILEGE
            && [0, me].contains(&self.favourite.load(Relaxed))
            && may_be_favoured(me)
            && barrier::is_enabled();
        if earned {
            self.favourite.store(me, Relaxed);
        }
        earned
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock, and is borrowed exclusively.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.flag.store(false, Release);
    }
}
