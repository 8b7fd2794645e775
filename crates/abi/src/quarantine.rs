//! Keeping the memory of what was destroyed lately, so that a call on it is refused by name.

use std::collections::VecDeque;
use std::sync::Mutex;

use device::{Settings, lock};
use os::fork::PerProcess;

/// How many destroyed objects each quarantine keeps. A call on an older one uses freed memory.
const KEPT: usize = 64;
const KEPT_FOR_FINDINGS: usize = 16_384;

pub struct Quarantine(PerProcess<Mutex<VecDeque<Box<dyn Send>>>>);

/// Frees an allocation, to which the application may still have pointers until then.
struct Allocation<T>(*mut T);

// SAFETY: promised to `Quarantine::keep`.
unsafe impl<T> Send for Allocation<T> {}

impl<T> Drop for Allocation<T> {
    fn drop(&mut self) {
        // SAFETY: `Quarantine::keep` was given a box, and nothing else frees it.
        drop(unsafe { Box::from_raw(self.0) });
    }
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
        if kept.len() == if is_audited { KEPT_FOR_FINDINGS } else { KEPT } {
            kept.pop_front();
        }
        kept.push_back(Box::new(Allocation(destroyed)));
    }
}
