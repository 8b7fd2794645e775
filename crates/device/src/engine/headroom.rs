//! Letting a call that creates an object fail with `ENOMEM`, where Rust would end the process.

use std::sync::Mutex;

use crate::lock;

/// More than the small allocations of any one create.
const NEEDED: usize = 48 << 10;
const FOR_FAILURE: usize = 16 << 10;

/// Holds memory that is freed when a check fails, for the message and for destroying objects.
#[derive(Default)]
pub(crate) struct Headroom(Mutex<Vec<u8>>);

impl Headroom {
    /// A create calls this first, and again after each allocation that may be large.
    pub fn check(&self) -> Result<(), queue::Error> {
        let (mut held, mut trial) = (lock(&self.0), Vec::<u8>::new());
        // A trial allocation touches a page, so it is made only when memory is short.
        let needed = if os::reserve::replenish() { 0 } else { NEEDED };
        let found =
            held.try_reserve_exact(FOR_FAILURE).and_then(|()| trial.try_reserve_exact(needed));
        std::hint::black_box(trial);
        Ok(found.inspect_err(|_| *held = Vec::new())?)
    }
}
