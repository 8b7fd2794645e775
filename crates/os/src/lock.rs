//! The data path's lock.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicUsize, compiler_fence};
use std::time::Duration;

use crate::arch::this_thread;
use crate::barrier;

/// Taking a lock so often in a row makes up for the barrier that ends a thread's privilege.
const EARNS_PRIVILEGE: u16 = 512;

/// The thread that never becomes a favourite.
static UNFAVOURED: AtomicUsize = AtomicUsize::new(0);

/// A mutex that the thread which uses it most takes with plain loads and stores.
///
/// An atomic swap waits until earlier stores to a ring have reached the other core, and a message
/// would need a dozen. So one thread may become the lock's *favourite*, for good, and while no other
/// comes it is *privileged*: it only sets a flag of its own. Another thread ends the privilege with a
/// barrier, after which either it sees that flag or the favourite sees that it must queue.
///
/// Nobody wakes a waiter: it spins, yields and then naps, so nothing may block under this lock.
#[derive(Default)]
pub struct Lock<T> {
    /// The favourite while it is privileged, and otherwise 0. It changes only under `held`.
    privileged: AtomicUsize,
    /// Written only by the favourite, which is why there is never a second one.
    favourite_inside: AtomicBool,
    held: AtomicBool,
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

/// Keeps the calling thread from becoming a favourite in place of the application's.
pub fn never_favour_this_thread() {
    UNFAVOURED.store(this_thread(), Relaxed);
}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self {
            privileged: AtomicUsize::new(0),
            favourite_inside: AtomicBool::new(false),
            held: AtomicBool::new(false),
            streak: AtomicU16::new(0),
            favourite: AtomicUsize::new(0),
            latest: AtomicUsize::new(0),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let flag = if self.enter_privileged() { &self.favourite_inside } else { self.try_queue()? };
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
        compiler_fence(SeqCst);
        let entered = self.privileged.load(Acquire) == me;
        if !entered {
            self.favourite_inside.store(false, Release);
        }
        entered
    }

    #[inline(never)]
    fn queue(&self) -> &AtomicBool {
        let mut backoff = Backoff::default();
        loop {
            if let Some(flag) = self.try_queue() {
                return flag;
            }
            backoff.pause();
        }
    }

    /// Returns the flag that the caller then holds.
    #[inline(never)]
    fn try_queue(&self) -> Option<&AtomicBool> {
        if self.held.load(Relaxed) || self.held.swap(true, Acquire) {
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
        self.streak.store(streak % EARNS_PRIVILEGE, Relaxed);
        let earned = streak == EARNS_PRIVILEGE
            && [0, me].contains(&self.favourite.load(Relaxed))
            && me != UNFAVOURED.load(Relaxed)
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

/// Waits a little longer each time for something that another thread is about to do.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    const SPINS: u32 = 200;
    const YIELDS: u32 = 50;
    const NAP: Duration = Duration::from_micros(50);

    pub fn pause(&mut self) {
        self.0 = self.0.saturating_add(1);
        if self.0 <= Self::SPINS {
            std::hint::spin_loop();
        } else if self.0 <= Self::SPINS + Self::YIELDS {
            rustix::thread::sched_yield();
        } else {
            // Yielding does not help a thread of lower priority.
            nap(Self::NAP);
        }
    }

    pub fn is_spinning(&self) -> bool {
        self.0 < Self::SPINS
    }
}

/// Unlike `std`'s sleep, this is not a cancellation point.
pub(crate) fn nap(time: Duration) {
    let _ = rustix::thread::nanosleep(&time.try_into().expect("a nap fits a timespec"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_privileged_thread_and_its_visitors_exclude_each_other() {
        barrier::enable();
        assert!(barrier::is_enabled(), "the kernel refuses membarrier");
        let (lock, done) = (Lock::new(0_u64), AtomicBool::new(false));
        let add = || {
            let mut count = lock.lock();
            *count = std::hint::black_box(*count) + 1;
        };
        let (mut own, mut visits) = (0, 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while visits < 300 {
                    if lock.privileged.load(Relaxed) != 0 {
                        add();
                        visits += 1;
                    }
                }
                done.store(true, Relaxed);
            });
            while !done.load(Relaxed) {
                add();
                own += 1;
            }
        });
        assert_eq!(*lock.lock(), own + visits);
        (0..=EARNS_PRIVILEGE).for_each(|_| add());
        let _held = lock.lock();
        assert!(lock.try_lock().is_none());
    }

    #[test]
    fn no_update_is_lost() {
        let lock = Lock::new(0);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50_000).for_each(|_| *lock.lock() += 1));
            }
        });
        let held = lock.lock();
        assert_eq!(*held, 200_000);
        assert!(lock.try_lock().is_none());
    }
}
