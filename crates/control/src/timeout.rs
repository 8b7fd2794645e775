//! How long a process waits for the broker.

use std::time::{Duration, Instant};

use crate::{Error, Result};

const LIMIT: Duration = Duration::from_secs(5);

/// A time limit that does not run while this process is stopped, at a breakpoint for example.
pub(crate) struct Timeout {
    spent: Duration,
    last: Instant,
}

impl Timeout {
    /// The longest that a caller sleeps between calls of [`Self::spend`].
    pub const SLICE: Duration = Duration::from_millis(250);

    pub fn new() -> Self {
        Self { spent: Duration::ZERO, last: Instant::now() }
    }

    /// Counts the time since the last call, and returns the total.
    pub fn spend(&mut self) -> Result<Duration> {
        let now = Instant::now();
        self.spent += (now - self.last).min(Self::SLICE);
        self.last = now;
        if self.spent < LIMIT { Ok(self.spent) } else { Err(Error::Unresponsive(LIMIT)) }
    }
}
