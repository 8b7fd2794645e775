//! Reaching the brokers, and finding the processes and runs that the user means.

use anyhow::{Context, Result};
use control::{Client, Error, Node, Role, Scope, Settings};

/// This host, or a node of its cluster, with those on it that the user means.
pub struct Reached {
    pub node: Option<Node>,
    pub client: Client,
    pub scope: Scope,
}

/// Each node that is up, or else this host.
pub fn all(settings: &Settings, scope: Scope) -> Result<Vec<Reached>> {
    let reach = |settings: Settings| match Client::connect(&settings) {
        Err(Error::NodeDown(_)) => None,
        client => Some(client.map(|client| Reached { node: settings.node, client, scope })),
    };
    Ok(settings.of_each_host().into_iter().filter_map(reach).collect::<Result<_, _>>()?)
}

/// The process of this host with this pid, or the whole run if it is a `softverbs run`.
pub fn of_pid(settings: &Settings, pid: u32) -> Result<Vec<Reached>> {
    let (client, mut scope) = (Client::connect(settings)?, None);
    client.for_each_member(|member| -> Result<()> {
        if member.pid == Some(pid) {
            scope = match member.profile.role {
                Role::Process => Some(Scope::Process(member.profile.key)),
                Role::RunMonitor => member.profile.run.map(Scope::Run),
            };
        }
        Ok(())
    })?;
    match scope.with_context(|| {
        format!("pid {pid} has no softverbs device open, and is not a `softverbs run`")
    })? {
        scope @ Scope::Process(_) => Ok(vec![Reached { node: settings.node, client, scope }]),
        scope => all(settings, scope),
    }
}
