//! Faults that the user asks for.
//!
//! The command parses a [`Fault`], the broker hands it to each process in its [`Scope`], and those
//! lay it over the host's real state. What lasts is kept in a [`Standing`], by the process and,
//! for those of its run that start later, by the broker.

use std::fmt;
use std::str::FromStr;

use rustix::time::ClockId;
use serde::{Deserialize, Serialize};

use crate::{MemberKey, RunId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// Every open context fails. One that is opened later works, as after a reset.
    Fatal,
    /// The devices go, as if unplugged.
    Remove,
    PortDown,
    PortUp,
}

impl Fault {
    const ALL: [Self; 4] = [Self::Fatal, Self::Remove, Self::PortDown, Self::PortUp];

    fn name(self) -> &'static str {
        match self {
            Self::Fatal => "fatal",
            Self::Remove => "remove",
            Self::PortDown => "port-down",
            Self::PortUp => "port-up",
        }
    }

    /// Whether nothing is left of an `earlier` fault after this one.
    fn replaces(self, earlier: Self) -> bool {
        let is_of_port = |fault| matches!(fault, Self::PortDown | Self::PortUp);
        self == earlier || is_of_port(self) && is_of_port(earlier)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        crate::choose(text, &Self::ALL, Self::name)
    }
}

/// Whom a fault or a question is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    Process(MemberKey),
    /// Those that it starts later too.
    Run(RunId),
    /// Every run and every process that there is now.
    All,
}

impl Scope {
    pub fn includes(self, key: MemberKey, run: Option<RunId>) -> bool {
        match self {
            Self::Process(meant) => key == meant,
            Self::Run(meant) => run == Some(meant),
            Self::All => true,
        }
    }
}

/// When a fault was asked for. It orders faults, whichever broker took them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Moment(i64, i64);

impl Moment {
    pub fn now() -> Self {
        let now = rustix::time::clock_gettime(ClockId::Monotonic);
        Self(now.tv_sec, now.tv_nsec)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Injection {
    pub fault: Fault,
    pub at: Moment,
    /// Whether it is for the process's whole run.
    pub run_wide: bool,
}

/// The faults that no later one has replaced.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing(Vec<Injection>);

impl Standing {
    pub fn add(&mut self, new: Injection) {
        if !self.0.iter().any(|old| old.at >= new.at && old.fault.replaces(new.fault)) {
            self.0.retain(|old| old.at > new.at || !new.fault.replaces(old.fault));
            self.0.push(new);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|injection| self.add(*injection));
    }

    pub fn has(&self, fault: Fault) -> bool {
        self.0.iter().any(|injection| injection.fault == fault)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_word_stands_in_whatever_order_it_is_heard() {
        let faults = [(1, Fault::PortUp), (2, Fault::Remove), (3, Fault::PortDown)];
        for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0]] {
            let mut standing = Standing::default();
            for (at, fault) in order.map(|index| faults[index]) {
                standing.add(Injection { fault, at: Moment(at, 0), run_wide: true });
            }
            assert_eq!(Fault::ALL.map(|fault| standing.has(fault)), [false, true, true, false]);
        }
    }

    #[test]
    fn case_and_spaces_do_not_matter() {
        for text in ["port-down", " Port Down ", "PORT_DOWN"] {
            assert_eq!(text.parse(), Ok(Fault::PortDown));
        }
        let error = "unplug".parse::<Fault>().unwrap_err();
        assert_eq!(error, "expected one of: fatal, remove, port-down, port-up");
    }
}
