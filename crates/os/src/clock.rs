//! Clocks for the data path.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::time::{
    self, ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec,
};

use crate::fork::Private;
use crate::simulation;

/// [`Instant::now`], unless a simulator keeps the time.
#[inline]
pub fn now() -> Instant {
    static SIMULATION_START: LazyLock<Instant> = LazyLock::new(Instant::now);
    simulation::ask(|kernel| *SIMULATION_START + kernel.now()).unwrap_or_else(Instant::now)
}

/// Sleeps. Unlike `std`'s, this is no cancellation point, and a signal may end it early.
pub fn pause(time: Duration) {
    if simulation::ask(|kernel| kernel.pause(time)).is_none() {
        crate::lock::nap(time);
    }
}

/// A descriptor that is readable from a deadline on.
pub struct Timer(Private<OwnedFd>);

impl Timer {
    pub fn new() -> io::Result<Self> {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        Ok(Self(Private::new(timer)))
    }

    /// This also ends its being readable.
    pub fn set(&self, deadline: Option<Instant>) {
        // To the kernel, a time of zero means never.
        let left = deadline.map(|at| at.duration_since(now()).max(Duration::from_nanos(1)));
        if simulation::ask(|kernel| kernel.set_timer(left)).is_none() {
            let it_value = Timespec::try_from(left.unwrap_or_default()).unwrap_or_default();
            let setting = Itimerspec { it_interval: Timespec::default(), it_value };
            let _ = time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting);
        }
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The processor's counter, which gains a few ticks each nanosecond. It may jump when a
/// thread changes cores.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticks(u64);

impl Ticks {
    #[inline]
    pub fn now() -> Self {
        let simulated = simulation::ask(|kernel| 3 * kernel.now().as_nanos() as u64);
        Self(simulated.unwrap_or_else(crate::arch::ticks))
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
    let now = time::clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// Nanoseconds on a clock that never jumps, and that all processes of the host share.
pub fn timestamp() -> u64 {
    let simulated = simulation::ask(|kernel| kernel.now().as_nanos() as u64);
    simulated.unwrap_or_else(|| nanoseconds(ClockId::Monotonic))
}

/// The same as a duration, which is how the scheduler takes the time.
pub fn uptime() -> Duration {
    Duration::from_nanos(timestamp())
}

/// The time of a [`timestamp`] in nanoseconds since 1970.
pub fn to_wall_clock(then: u64) -> u64 {
    nanoseconds(ClockId::Realtime).wrapping_sub(timestamp().wrapping_sub(then))
}
