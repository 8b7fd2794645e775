//! Who a process is, in words that are safe to print.

use std::fmt::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::process::PidfdFlags;
use serde::{Deserialize, Serialize};

use crate::Node;

/// Text that somebody else chose. It is displayed with escapes for whatever a terminal would obey.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Name(String);

impl Name {
    pub fn raw(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|letter| match letter {
            '"' | '\'' => f.write_char(letter),
            _ => letter.escape_debug().fmt(f),
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// In its own pid namespace.
    pub pid: u32,
    pub comm: Name,
    pub node: Option<Node>,
}

impl Owner {
    pub fn this_process(node: Option<Node>) -> Self {
        let of_this_thread = |_| rustix::thread::name().unwrap_or_default().into_bytes();
        let comm = std::fs::read("/proc/self/comm").unwrap_or_else(of_this_thread);
        let comm = String::from_utf8_lossy(comm.strip_suffix(b"\n").unwrap_or(&comm));
        Self { pid: std::process::id(), comm: Name(comm.into_owned()), node }
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pid {} ({})", self.pid, self.comm)?;
        self.node.map_or(Ok(()), |node| write!(f, " on {node}"))
    }
}

/// `None` where the kernel or a filter refuses.
pub(crate) fn own_pidfd() -> Option<OwnedFd> {
    rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty()).ok()
}

/// The number by which `/proc` knows a pidfd's process. It is 0 for one of a pid namespace that
/// we cannot see, and `None` if the kernel does not say.
pub(crate) fn pid_of(pidfd: impl AsFd) -> Option<u32> {
    let path = format!("/proc/self/fdinfo/{}", pidfd.as_fd().as_raw_fd());
    let facts = std::fs::read_to_string(path).ok()?;
    facts.lines().find_map(|line| line.strip_prefix("Pid:"))?.trim().parse().ok()
}

/// A process's state letter and its parent, as `/proc` has them.
pub fn status_of(pid: u32) -> Option<(char, u32)> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // They follow the name, which may hold anything.
    let rest = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    let mut fields = rest.split_whitespace();
    Some((fields.next()?.chars().next()?, fields.next()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_steer_a_terminal() {
        let name = Name::from("é \"a\"\n\x1b[2J\u{202e}");
        assert_eq!(name.to_string(), r#"é "a"\n\u{1b}[2J\u{202e}"#);
    }
}
