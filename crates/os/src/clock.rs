//! Clocks for the data path.

use rustix::time::ClockId;

/// The processor's counter, which gains a few ticks each nanosecond. It may jump when a
/// thread changes cores.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticks(u64);

impl Ticks {
    #[inline]
    pub fn now() -> Self {
        Self(crate::arch::ticks())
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

fn nanoseconds(clock: ClockId) -> u64 {
    let now = rustix::time::clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// Nanoseconds on a clock that never jumps, and that all processes of the host share.
pub fn timestamp() -> u64 {
    nanoseconds(ClockId::Monotonic)
}

/// The time of a [`timestamp`] in nanoseconds since 1970.
pub fn to_wall_clock(then: u64) -> u64 {
    nanoseconds(ClockId::Realtime).wrapping_sub(timestamp().wrapping_sub(then))
}
