//! `run --timeout`: saying what looks stuck, and ending every process of the run.

use std::time::{Duration, Instant};

use anyhow::Result;
use control::{Role, Scope, Settings};
use rustix::process::{self, Pid, Signal};

use super::process_handle::ProcessHandle;
use crate::inspect::why;

/// How long the processes get to end by themselves, and then to die.
const GRACE: Duration = Duration::from_secs(2);

/// `child` has not been reaped. Returns the lines that say what was stuck, which are to be printed
/// last: the processes have more to say as they end, and people read a log from the bottom.
pub fn expire(settings: &Settings, child: Pid, has_nodes: bool, limit: Duration) -> Vec<String> {
    let mut processes = Vec::new();
    // The run must end even if the broker does not answer.
    let mut diagnosis = explain_and_list(settings, &mut processes)
        .unwrap_or_else(|error| vec![format!("cannot say what is stuck: {error:#}")]);
    let limit = humantime::format_duration(limit);
    diagnosis.insert(0, format!("the run has timed out after {limit}"));
    for signals in [&[Signal::TERM, Signal::CONT][..], &[Signal::KILL]] {
        let pids = if has_nodes { on_nodes() } else { family(child) };
        processes.extend(pids.into_iter().filter_map(ProcessHandle::open));
        for signal in signals {
            let _ = process::kill_process(child, *signal);
            processes.iter().for_each(|process| process.signal(*signal));
        }
        let deadline = Instant::now() + GRACE;
        processes.iter().for_each(|process| process.await_end(deadline));
    }
    diagnosis
}

/// Lists the run's processes that use the libraries, whose parents may be long gone.
fn explain_and_list(
    settings: &Settings,
    processes: &mut Vec<ProcessHandle>,
) -> Result<Vec<String>> {
    let Some(run) = settings.run else { return Ok(Vec::new()) };
    let hosts = crate::hosts::all(settings, Scope::Run(run))?;
    for host in &hosts {
        host.client.for_each_member(|member| -> Result<()> {
            if member.profile.role == Role::Process && member.profile.is_in(host.scope) {
                processes.extend(ProcessHandle::of(member));
            }
            Ok(())
        })?;
    }
    why::explain(settings, &hosts)
}

/// The processes of our cluster, but for its keepers, agents and brokers.
fn on_nodes() -> Vec<Pid> {
    let program = |pid: Pid| std::fs::read_link(format!("/proc/{pid}/exe")).ok();
    let mut pids = family(process::getpid());
    pids.retain(|pid| program(*pid) != program(process::getpid()));
    pids
}

/// A process and its descendants.
fn family(root: Pid) -> Vec<Pid> {
    // Without this, `/proc` may have the numbers of another namespace.
    let listing = os::thread::pid_namespace().and_then(|_| std::fs::read_dir("/proc").ok());
    let pids =
        listing.into_iter().flatten().filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    let mut others: Vec<_> =
        pids.filter_map(|pid| Some((pid, control::status_of(pid)?.1))).collect();
    let (mut family, mut next) = (vec![root.as_raw_pid() as u32], 0);
    while let Some(parent) = family.get(next).copied() {
        family.extend(others.extract_if(.., |it| it.1 == parent).map(|(pid, _)| pid));
        next += 1;
    }
    family.into_iter().filter_map(|pid| Pid::from_raw(pid as i32)).collect()
}
