//! The processes and runs that the broker knows, as the command sees them.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{self, Stat};
use serde::{Deserialize, Serialize};

use crate::records::Snapshot;
use crate::{ActiveFaults, Owner, RunId, Scope, owner};

/// A broker's name for one of its clients. It is never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MemberKey(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// It uses the libraries.
    Process,
    /// It is `softverbs run`.
    RunMonitor,
}

/// What the broker says of a member. Its descriptors are a process's record file, then a pidfd if
/// there is one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Profile {
    pub key: MemberKey,
    pub role: Role,
    pub owner: Owner,
    pub run: Option<RunId>,
    pub outer_runs: Vec<RunId>,
    /// Those of its run.
    pub faults: ActiveFaults,
}

impl Profile {
    /// A run includes those nested in it.
    pub fn is_in(&self, scope: Scope) -> bool {
        scope.includes(self.key, self.run.iter().chain(&self.outer_runs).copied())
    }
}

#[derive(Debug)]
pub struct Member {
    pub profile: Profile,
    /// In our pid namespace. `None` if it is in one that we cannot see.
    pub pid: Option<u32>,
    pub pidfd: Option<OwnedFd>,
    record_file: Option<OwnedFd>,
}

impl Member {
    pub(crate) fn new(profile: Profile, fds: Vec<OwnedFd>) -> Self {
        let mut fds = fds.into_iter();
        let record_file = (profile.role == Role::Process).then(|| fds.next()).flatten();
        let pidfd = fds.next();
        let pid = pidfd.as_ref().and_then(owner::pid_of).unwrap_or(profile.owner.pid);
        Self { pid: (pid != 0).then_some(pid), pidfd, record_file, profile }
    }

    /// With its pid as its node sees it. Outside a cluster, that is as we see it, or else 0.
    pub fn owner(&self) -> Owner {
        let owner = self.profile.owner.clone();
        if owner.node.is_some() { owner } else { Owner { pid: self.pid.unwrap_or(0), ..owner } }
    }

    /// Whether the process that `/proc` lists as `pid` is another that has this member's record file
    /// open. Besides the member, only the broker and commands that inspect it do.
    pub fn is_process(&self, pid: u32) -> bool {
        let Some(Ok(record_file)) = self.record_file.as_ref().map(fs::fstat) else { return false };
        let is_record_file =
            |file: Stat| (file.st_dev, file.st_ino) == (record_file.st_dev, record_file.st_ino);
        let mut open = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        pid != std::process::id() && open.any(|fd| fs::stat(fd.path()).is_ok_and(is_record_file))
    }

    pub fn is_stopped(&self) -> bool {
        matches!(self.pid.and_then(owner::status_of), Some(('T' | 't', _)))
    }

    pub fn records(&self) -> io::Result<Snapshot> {
        self.record_file.as_ref().map_or_else(|| Ok(Snapshot::default()), Snapshot::take)
    }
}

/// What came of a fault.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Effect {
    /// The processes and runs that it is for.
    pub reached: usize,
    /// Those that did not take it in time. They will when they run again.
    pub late: Vec<Owner>,
}
