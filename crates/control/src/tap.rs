//! What a run's processes copy out for the command: packets for a capture, and calls for a sweep.

use std::fmt;
use std::str::FromStr;

use crate::FallibleCall;

/// The first byte of each datagram on a capture's socket. An IP packet follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Sent,
    Received,
}

/// A line of a call log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoggedCall {
    /// The process's place in its run.
    pub ordinal: u32,
    pub pid: u32,
    pub call: FallibleCall,
}

impl fmt::Display for LoggedCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} {} {}", self.ordinal, self.pid, self.call)
    }
}

impl FromStr for LoggedCall {
    type Err = String;

    fn from_str(line: &str) -> Result<Self, String> {
        let mut words = line.split(' ');
        let mut read = || {
            let (ordinal, pid) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
            Some(Self { ordinal, pid, call: FallibleCall::named(words.next()?)? })
        };
        read().ok_or_else(|| format!("the log of calls has the line {line:?}"))
    }
}
