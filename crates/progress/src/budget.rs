//! How much one turn may do, and how much it has done.

use std::ops::{Add, AddAssign};
use std::time::Duration;

use crate::tuning::{BYTES_PER_TURN, WIRE_BYTES_PER_TURN};

/// What one turn may take from one peer.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub requests: u32,
    /// Receive completions. Running further ahead than the application consumes would use up its
    /// posted receives, and stall a fast sender with RNR.
    pub receives: usize,
}

impl Budget {
    #[inline]
    pub fn is_spent(&self) -> bool {
        self.requests == 0 || self.receives == 0
    }

    /// How many requests it has room for, if each takes a receive.
    #[inline]
    pub fn most_receives(&self) -> u32 {
        self.receives.min(self.requests as usize) as u32
    }
}

/// At most about how long some work took, worked out from its size so that no clock is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Work {
    nanoseconds: u64,
}

impl Work {
    pub const NONE: Self = Self { nanoseconds: 0 };
    pub const REQUEST: Self = Self { nanoseconds: 50 };
    pub const SYSTEM_CALL: Self = Self { nanoseconds: 1000 };

    /// After this much, a QP lets the others send.
    pub const TURN: Self = Self::copy(BYTES_PER_TURN);
    /// After this much, a thread stops reading the socket or serving a remote host.
    pub const WIRE_TURN: Self = Self::packets(WIRE_BYTES_PER_TURN);

    /// More than this from local peers is a backlog.
    pub const FEW_REQUESTS: Self = Self::requests(4);

    #[inline]
    pub const fn requests(count: u32) -> Self {
        Self { nanoseconds: count as u64 * Self::REQUEST.nanoseconds }
    }

    /// At 2 GB/s.
    #[inline]
    pub const fn copy(bytes: u32) -> Self {
        Self { nanoseconds: bytes as u64 / 2 }
    }

    /// At 1 GB/s, with their checksums.
    #[inline]
    pub const fn packets(bytes: u32) -> Self {
        Self { nanoseconds: bytes as u64 }
    }

    /// One call that sends or receives `count` packets. On one host it also delivers them.
    #[inline]
    pub const fn socket_call(count: u32, bytes: u32) -> Self {
        Self { nanoseconds: 4000 + 300 * count as u64 + Self::packets(bytes).nanoseconds }
    }

    pub(crate) const fn lasting(time: Duration) -> Self {
        Self { nanoseconds: time.as_nanos() as u64 }
    }

    #[inline]
    pub fn is_any(self) -> bool {
        self.nanoseconds > 0
    }

    #[inline]
    pub(crate) fn duration(self) -> Duration {
        Duration::from_nanos(self.nanoseconds)
    }
}

impl Add for Work {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self { nanoseconds: self.nanoseconds + other.nanoseconds }
    }
}

impl AddAssign for Work {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}
