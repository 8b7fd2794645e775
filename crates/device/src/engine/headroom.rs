//! Letting a call that creates an object fail with `ENOMEM`, where Rust would end the process.

use std::sync::Mutex;

use crate::lock;

/// More than the small allocations of any one create.
const NEEDED: usize = 48 << 10;
const RESERVE: usize = 16 << 10;

/// Holds memory that is freed when a check fails, for the message and for destroying objects.
#[derive(Default)]
pub(crate) struct Headroom(Mutex<Vec<u8>>);

impl Headroom {
    /// A create calls this first, and again after each allocation that may be large.
    pub fn check(&self) -> Result<(), queue::Error> {
        let (mut reserve, mut spare) = (lock(&self.0), Vec::<u8>::new());
        let found =
            reserve.try_reserve_exact(RESERVE).and_then(|()| spare.try_reserve_exact(NEEDED));
        std::hint::black_box(spare);
        Ok(found.inspect_err(|_| *reserve = Vec::new())?)
    }
}
