//! Keeping the memory of what was destroyed lately, so that a call on it is refused by name.

use std::collections::VecDeque;
use std::sync::Mutex;

use device::{Settings, lock};
use os::fork::PerProcess;

/// How many destroyed objects each quarantine keeps. A call on an older one uses freed memory.
const KEPT: usize = 64;
const KEPT_FOR_FINDINGS: usize = 16_384;

pub struct Quarantine(PerProcess<Mutex<VecDeque<Allocation>>>);

/// Frees an allocation, to which the application may still have pointers until then.
struct Allocation {
    start: *mut (),
    free: unsafe fn(*mut ()),
}

// SAFETY: promised to `Quarantine::keep`.
unsafe impl Send for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `Quarantine::keep` was given a box of the type that `free` is for, and nothing else frees it.
        unsafe { (self.free)(self.start) };
    }
}

/// # Safety
/// `start` came from a `Box<T>` that the caller gives up.
unsafe fn free<T>(start: *mut ()) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(start.cast::<T>()) });
}

impl Quarantine {
    pub const fn new() -> Self {
        Self(PerProcess::new())
    }

    /// Takes over `destroyed`, and frees the oldest of the others to make room.
    ///
    /// # Safety
    /// `destroyed` came from a box that the caller gives up, and any thread may drop it.
    pub unsafe fn keep<T: 'static>(&self, destroyed: *mut T) {
        let is_audited = Settings::of_program().is_ok_and(|settings| settings.audited);
        let mut kept = lock(self.0.get());
        let allocation = Allocation { start: destroyed.cast(), free: free::<T> };
        let is_full = kept.len() == if is_audited { KEPT_FOR_FINDINGS } else { KEPT };
        // Destroying must work in a process that has run out of memory.
        let has_room = !is_full && kept.try_reserve(1).is_ok();
        if has_room || kept.pop_front().is_some() {
            kept.push_back(allocation);
        }
    }
}
