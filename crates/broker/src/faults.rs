//! Handing a fault to the processes that it is for, and saying when they have taken it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use control::connection::Delivery;
use control::protocol::{CallId, FromBroker, Refusal, Reply};
use control::{ActiveFaults, Effect, FaultSpec, Injection, Moment, RunId, Scope};

use crate::clients::ClientId;
use crate::runs::Run;
use crate::server::Broker;

/// How long a process gets, which may be stopped. The asker waits a little longer for us.
const TIME_TO_TAKE: Duration = Duration::from_secs(4);

/// A fault whose asker is yet to be answered.
pub struct Underway {
    asker: ClientId,
    call: CallId,
    at: Moment,
    reached: usize,
    waiting: BTreeSet<ClientId>,
    pub deadline: Instant,
}

impl Broker {
    pub fn inject(
        &mut self,
        asker: ClientId,
        call: CallId,
        scope: Scope,
        spec: FaultSpec,
        seed: u64,
    ) {
        let run_wide = !matches!(scope, Scope::Process(_));
        let injection = Injection { spec, seed, at: Moment::now(), run_wide };
        let overflows = |(id, run): (&RunId, &Run)| {
            let mut faults = run.faults.clone();
            faults.add(injection);
            [Scope::Run(*id), Scope::All].contains(&scope)
                && faults.injections().len() > ActiveFaults::MOST
        };
        if self.runs.iter().any(overflows) {
            return self.clients.reply(asker, call, Err(Refusal::TooManyFaults), &[]);
        }
        let (mut reached, mut waiting) = (0, BTreeSet::new());
        let members = self.clients.members.iter();
        for (id, member) in members.filter(|(id, it)| scope.includes((**id).into(), it.run)) {
            reached += 1;
            waiting.extend(member.record_file.is_some().then_some(*id));
            if run_wide && let Some(run) = member.run.and_then(|run| self.runs.get_mut(&run)) {
                run.faults.add(injection);
            }
        }
        for id in &waiting {
            self.clients.send(*id, &FromBroker::Fault(injection), &[], Delivery::Reliable);
        }
        let (at, deadline) = (injection.at, Instant::now() + TIME_TO_TAKE);
        self.faults.push(Underway { asker, call, at, reached, waiting, deadline });
    }

    pub fn note_taken(&mut self, by: ClientId, at: Moment) {
        for fault in self.faults.iter_mut().filter(|fault| fault.at == at) {
            fault.waiting.remove(&by);
        }
    }

    /// Answers for the faults that have nobody left to wait for, or no time.
    pub fn conclude_faults(&mut self) {
        let clients = &mut self.clients;
        self.faults.retain(|fault| {
            let late = fault.waiting.iter().filter_map(|id| clients.members.get(id));
            let late: Vec<_> = late.map(|member| member.owner.clone()).collect();
            if !late.is_empty() && Instant::now() < fault.deadline {
                return true;
            }
            let reply = Ok(Reply::Injected(Effect { reached: fault.reached, late }));
            clients.reply(fault.asker, fault.call, reply, &[]);
            false
        });
    }
}
