//! What each process holds, at about one moment.

use anyhow::Result;
use control::records::{Detail, Kind, Label, QpDetail, Snapshot};
use control::stats::{QpStats, StatsSnapshot, Totals};
use control::{Client, MemberKey, Name, Node, Owner, Profile, Role, Scope, Settings};

use crate::hosts::Reached;

pub struct Process {
    /// Each node's broker has keys of its own.
    pub key: (Option<Node>, MemberKey),
    pub profile: Profile,
    pub owner: Owner,
    pub stopped: bool,
    pub records: Snapshot,
    /// Of all the QPs that it has had.
    pub totals: Totals,
    /// `None` if it is stopped, or does not answer.
    pub stats: Option<StatsSnapshot>,
}

pub fn take(hosts: &[Reached]) -> Result<Vec<Process>> {
    let each = hosts.iter().map(take_on).collect::<Result<Vec<_>>>()?;
    Ok(each.into_iter().flatten().collect())
}

pub fn take_on(&Reached { node, ref client, scope }: &Reached) -> Result<Vec<Process>> {
    let mut processes = Vec::new();
    client.for_each_member(|member| -> Result<()> {
        let (key, profile) = (member.profile.key, member.profile.clone());
        if profile.role == Role::Process && profile.is_in(scope) {
            let stopped = member.is_stopped();
            let stats = if stopped { None } else { client.stats(key)? };
            let (owner, records) = (member.owner(), member.records()?);
            let totals = client.counters(Scope::Process(key))?;
            processes.push(Process {
                key: (node, key),
                profile,
                owner,
                stopped,
                records,
                totals,
                stats,
            });
        }
        Ok(())
    })?;
    Ok(processes)
}

/// The devices that we would have, then the names that other runs have given theirs.
pub fn devices(client: &Client, settings: &Settings, processes: &[Process]) -> Result<Vec<Name>> {
    let own = client.host()?.remaining_devices(settings);
    let mut names: Vec<_> = own.iter().map(|device| Name::from(&*device.name)).collect();
    for Process { records, .. } in processes {
        for name in records.objects.iter().filter_map(|object| records.device(object.device)) {
            if !names.contains(name) {
                names.push(name.clone());
            }
        }
    }
    Ok(names)
}

impl Process {
    pub fn qps(&self) -> impl Iterator<Item = (u64, &QpDetail)> {
        self.records.objects.iter().filter_map(|object| match &object.detail {
            Detail::Qp(detail) => Some((object.label.id, detail)),
            _ => None,
        })
    }

    pub fn qp(&self, qpn: u64) -> Option<&QpDetail> {
        match &self.records.object(Label { kind: Kind::Qp, id: qpn })?.detail {
            Detail::Qp(detail) => Some(detail),
            _ => None,
        }
    }

    pub fn stats(&self, qpn: u64) -> Option<&QpStats> {
        self.stats.as_ref()?.qps.get(&qpn)
    }

    /// Why there are no statistics.
    pub fn silence(&self) -> Option<&'static str> {
        self.stats.is_none().then_some(if self.stopped { "is stopped" } else { "does not answer" })
    }
}
