//! A lock that one C call takes and a later one releases.

use std::cell::UnsafeCell;

use os::lock::{Guard, Lock};

/// It must not move while it is held.
#[derive(Default)]
pub struct Held<T: 'static> {
    /// Only the thread that holds the lock touches this. It is dropped before the lock.
    guard: UnsafeCell<Option<Guard<'static, T>>>,
    lock: Lock<T>,
}

impl<T> Held<T> {
    /// # Safety
    /// This does not move before it is released or dropped, and the result is not used after that.
    #[inline(always)]
    pub unsafe fn acquire<'a>(&self) -> &'a mut T {
        // SAFETY: the caller's promise. With the lock, the place for its guard is ours too.
        unsafe {
            let guard = (*std::ptr::from_ref(&self.lock)).lock();
            (*self.guard.get()).insert(guard)
        }
    }

    /// `None` if it is not held.
    ///
    /// # Safety
    /// No other thread holds it, and the result is not used after it is released.
    #[inline(always)]
    pub unsafe fn get<'a>(&self) -> Option<&'a mut T> {
        // SAFETY: the caller's promise.
        unsafe { (*self.guard.get()).as_deref_mut() }
    }

    /// # Safety
    /// No other thread holds it.
    #[inline(always)]
    pub unsafe fn release(&self) {
        // SAFETY: the caller's promise. The place is empty before the lock is free.
        drop(unsafe { (*self.guard.get()).take() });
    }
}
