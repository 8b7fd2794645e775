//! A clock for the data path, which is cheap and only roughly right.

/// The processor's time-stamp counter, which gains a few ticks each nanosecond. It may jump when a
/// thread changes cores.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticks(u64);

impl Ticks {
    #[inline]
    pub fn now() -> Self {
        // SAFETY: every x86-64 processor has the instruction.
        Self(unsafe { std::arch::x86_64::_rdtsc() })
    }

    #[inline]
    pub fn after(self, ticks: u64) -> Self {
        Self(self.0.wrapping_add(ticks))
    }

    /// Whether `later` is at most `most` ticks ahead. A jump either way makes this false.
    #[inline]
    pub fn is_shortly_before(self, later: Self, most: u64) -> bool {
        later.0.wrapping_sub(self.0) <= most
    }
}
