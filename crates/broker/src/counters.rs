//! Summing the counters in record files, and keeping those of processes that have gone.

use control::connection::Delivery;
use control::protocol::FromBroker;
use control::stats::Totals;
use control::{Scope, records};

use crate::clients::Member;
use crate::server::Broker;

/// The names that counters are kept for, which must fit in one message.
const MOST_DEVICES: usize = 256;

impl Broker {
    /// No process comes or goes meanwhile, so each is counted exactly once.
    pub fn counters(&self, scope: Scope) -> Totals {
        let mut totals = match scope {
            Scope::Process(_) => Totals::new(),
            Scope::Run(run) => self.runs.get(&run).map(|it| it.counted.clone()).unwrap_or_default(),
            Scope::All => self.counted.clone(),
        };
        for (id, member) in &self.clients.members {
            if scope.includes((*id).into(), member.runs()) {
                add(&mut totals, &counters_of(member));
            }
        }
        totals
    }

    /// Keeps the counts of a member that is leaving, and gives its runs' monitors a copy.
    pub fn keep_counters(&mut self, member: &Member) {
        let own = counters_of(member);
        if own.is_empty() {
            return;
        }
        add(&mut self.counted, &own);
        for run in member.runs() {
            let Some(run) = self.runs.get_mut(&run) else { continue };
            add(&mut run.counted, &own);
            if let Some(monitor) = run.monitor {
                let counted = FromBroker::Counted(run.counted.clone());
                self.clients.send(monitor, &counted, &[], Delivery::Latest);
            }
        }
    }
}

fn counters_of(member: &Member) -> Totals {
    let mut totals = Totals::new();
    // A record file is a memfd, so this fails only if its process has sent one that cannot be read.
    let _ = member.record_file.as_ref().map(|file| records::add_counters(file, &mut totals));
    totals
}

pub fn add(totals: &mut Totals, more: &Totals) {
    for (device, counters) in more {
        if totals.len() < MOST_DEVICES || totals.contains_key(device) {
            *totals.entry(device.clone()).or_default() += *counters;
        }
    }
}
