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
                Role::RunMonitor => member.profile.run.map(Scope::Run),
            };
        }
        Ok(())
    })?;
    scope.with_context(|| {
        format!("pid {pid} has no softverbs device open, and is not a `softverbs run`")
    })
}
