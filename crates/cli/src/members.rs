//! Finding the processes and runs that the user means.

use anyhow::{Context, Result};
use control::{Client, Role, Scope};

/// The process with this pid, or the whole run if it is a `softverbs run`.
pub fn scope_of(client: &Client, pid: u32) -> Result<Scope> {
    let mut scope = None;
    client.for_each_member(|member| -> Result<()> {
        if member.pid == Some(pid) {
            scope = match member.profile.role {
                Role::Process => Some(Scope::Process(member.profile.key)),
                Role::Keeper => member.profile.run.map(Scope::Run),
            };
        }
        Ok(())
    })?;
    scope.with_context(|| {
        format!("pid {pid} has no softverbs device open, and is not a `softverbs run`")
    })
}

/// A process's state letter and its parent, as `/proc` has them.
pub fn status_of(pid: u32) -> Option<(char, u32)> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // They follow the name, which may hold anything.
    let rest = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    let mut fields = rest.split_whitespace();
    Some((fields.next()?.chars().next()?, fields.next()?.parse().ok()?))
}
