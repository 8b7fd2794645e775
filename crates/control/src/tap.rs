//! What a run's processes copy out for the command: packets for a capture, and calls for a sweep.

use std::fmt;
use std::str::FromStr;

use crate::{FallibleCall, Node};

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
    pub node: Option<Node>,
    pub call: FallibleCall,
}

impl fmt::Display for LoggedCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let node = self.node.map(|node| node.to_string()).unwrap_or_default();
        writeln!(f, "{} {} {} {node}", self.ordinal, self.pid, self.call)
    }
}

impl FromStr for LoggedCall {
    type Err = String;

    fn from_str(line: &str) -> Result<Self, String> {
        let mut words = line.split(' ');
        let mut read = || {
            let (ordinal, pid) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
            let call = FallibleCall::named(words.next()?)?;
            Some(Self { ordinal, pid, call, node: words.next()?.parse().ok() })
        };
        read().ok_or_else(|| format!("the log of calls has the line {line:?}"))
    }
}
