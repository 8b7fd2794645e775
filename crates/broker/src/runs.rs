//! Runs: who belongs to each, and what its monitor hears of them.

use std::collections::HashMap;
use std::io;
use std::ops::Bound::{Excluded, Unbounded};
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use control::connection::Delivery;
use control::protocol::{CallId, FromBroker, Reply};
use control::stats::Totals;
use control::{ActiveFaults, Finding, MemberKey, Owner, Profile, Role, RunId};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::clients::{ClientId, Member};
use crate::counters;
use crate::server::Broker;

/// It lasts while it has a member.
#[derive(Default)]
pub struct Run {
    pub monitor: Option<ClientId>,
    /// Whether its monitor has asked for findings.
    audit: bool,
    /// The counters of its processes that have gone.
    pub counted: Totals,
    pub faults: ActiveFaults,
    /// By pid, since a process attaches again each time that it has closed all its devices.
    ordinals: HashMap<u32, u32>,
}

impl Broker {
    pub fn add_monitor(
        &mut self,
        id: ClientId,
        (run, owner, audit): (RunId, Owner, bool),
        counted: &Totals,
        pidfd: Option<OwnedFd>,
    ) -> io::Result<()> {
        if self.clients.members.contains_key(&id) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let member =
            Member { owner, run: Some(run), outer_runs: Vec::new(), record_file: None, pidfd };
        self.clients.members.insert(id, member.into());
        let run = self.runs.entry(run).or_default();
        (run.monitor, run.audit) = (Some(id), audit);
        counters::add(&mut run.counted, counted);
        Ok(())
    }

    pub fn run_of(&self, id: ClientId) -> Option<&Run> {
        self.runs.get(&self.clients.members.get(&id)?.run?)
    }

    /// A process's place among those of its run, by when each first attached.
    pub fn ordinal_of(&mut self, id: ClientId) -> u32 {
        let Some(member) = self.clients.members.get(&id) else { return 1 };
        let Some(run) = member.run.and_then(|run| self.runs.get_mut(&run)) else { return 1 };
        let next = run.ordinals.len() as u32 + 1;
        *run.ordinals.entry(member.owner.pid).or_insert(next)
    }

    pub fn show_member_after(&mut self, asker: ClientId, call: CallId, key: MemberKey) {
        let mut later = self.clients.members.range((Excluded(ClientId::from(key)), Unbounded));
        let next = later.find(|(id, _)| self.clients.may_inspect(asker, **id));
        let next = next.map(|(id, member)| (*id, Rc::clone(member)));
        let profile = next.as_ref().map(|(id, member)| Profile {
            key: (*id).into(),
            role: if member.record_file.is_some() { Role::Process } else { Role::RunMonitor },
            owner: member.owner.clone(),
            run: member.run,
            outer_runs: member.outer_runs.clone(),
            faults: self.run_of(*id).map(|run| run.faults.clone()).unwrap_or_default(),
        });
        let fds =
            next.iter().flat_map(|(_, member)| member.record_file.iter().chain(&member.pidfd));
        let fds: Vec<_> = fds.map(AsFd::as_fd).collect();
        self.clients.reply(asker, call, Ok(Reply::Member(profile)), &fds);
    }

    pub fn pass_stats_request(&mut self, to: ClientId, request: &[OwnedFd]) {
        if self.clients.get(to).is_some_and(|client| client.slot.is_some()) {
            let fds: Vec<_> = request.iter().map(AsFd::as_fd).collect();
            self.clients.send(to, &FromBroker::StatsSnapshot, &fds, Delivery::Lossy);
        }
    }

    pub fn pass_on(&mut self, from: ClientId, findings: Vec<Finding>) {
        let findings = FromBroker::Findings(findings);
        for auditor in self.auditors_of(from) {
            self.clients.send(auditor, &findings, &[], Delivery::Reliable);
        }
    }

    /// The monitors that want a member's findings. An inner run hides nothing from an outer one.
    fn auditors_of(&self, id: ClientId) -> Vec<ClientId> {
        let runs = self.clients.members.get(&id).into_iter().flat_map(|member| member.runs());
        runs.filter_map(|run| self.runs.get(&run).filter(|it| it.audit)?.monitor).collect()
    }

    /// Deals now with the processes that have ended, ahead of their events.
    pub fn dismiss_the_dead(&mut self) {
        let ids: Vec<_> = self.clients.processes.values().map(|process| process.client).collect();
        for id in ids {
            let Some(client) = self.clients.get(id) else { continue };
            let mut socket = [PollFd::new(&client.connection, PollFlags::empty())];
            if rustix::event::poll(&mut socket, Some(&Timespec::default())) == Ok(1) {
                self.dismiss(id);
            }
        }
    }

    /// Takes a client that is about to be removed out of its run.
    pub fn leave_run(&mut self, id: ClientId) {
        let Some(member) = self.clients.members.get(&id).cloned() else { return };
        self.keep_counters(&member);
        if let Some(record_file) = &member.record_file {
            let departed = FromBroker::Departed(member.owner.clone());
            for auditor in self.auditors_of(id) {
                self.clients.send(auditor, &departed, &[record_file.as_fd()], Delivery::Reliable);
            }
        }
        if let Some(run) = member.run
            && !self.clients.members.iter().any(|(other, it)| *other != id && it.run == Some(run))
        {
            self.runs.remove(&run);
        }
    }
}
