//! What the command asks the broker about other processes.

use rustix::io::Errno;

use super::Client;
use crate::connection::Delivery;
use crate::protocol::{Call, Reply, ToBroker};
use crate::stats::{StatsRequest, StatsSnapshot, Totals};
use crate::{ActiveFaults, Effect, Error, FaultSpec, Member, MemberKey, Result, Scope, Settings};

impl Client {
    /// Shows `visit` each process and run that the broker knows. Not for an attached process.
    pub fn for_each_member<E: From<Error>>(
        &self,
        mut visit: impl FnMut(Member) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut last = MemberKey::default();
        loop {
            let reply = self.call_as_reader(&mut self.lock(), || Call::MemberAfter(last), &[])?;
            let Reply::Member(found) = reply.message else { return Err(Error::Unexpected.into()) };
            let Some(profile) = found else { return Ok(()) };
            last = profile.key;
            visit(Member::new(profile, reply.fds.ok_or(Error::from(Errno::MFILE))?))?;
        }
    }

    /// Those of the run of `settings` that wait for nothing.
    pub fn faults_in_force(&self, settings: &Settings) -> Result<Vec<FaultSpec>> {
        let mut faults = ActiveFaults::from_start(settings);
        self.for_each_member(|member| -> Result<()> {
            if member.profile.run == settings.run {
                faults.merge(&member.profile.faults);
            }
            Ok(())
        })?;
        Ok(faults.in_force(settings.node))
    }

    /// Returns once each process in `scope` has taken the fault, has ended or is late.
    pub fn inject(&self, scope: Scope, spec: FaultSpec, seed: u64) -> Result<Effect> {
        match self.ask(|| Call::Inject(scope, spec, seed))? {
            Reply::Injected(effect) => Ok(effect),
            _ => Err(Error::Unexpected),
        }
    }

    /// Asks a process for what its records lack. `None` if it has ended or does not answer.
    pub fn stats(&self, process: MemberKey) -> Result<Option<StatsSnapshot>> {
        let [ours, theirs] = StatsRequest::pair()?;
        let mut state = self.lock();
        let connection = state.connection.as_mut().ok_or(Error::Lost)?;
        let sent =
            connection.send(&ToBroker::StatsSnapshot(process), &theirs.fds(), Delivery::Reliable);
        drop((state, theirs));
        Ok(if sent.is_ok() { ours.collect()? } else { None })
    }

    /// Each device's counters. Those of a run or of the host include processes that have ended.
    pub fn counters(&self, scope: Scope) -> Result<Totals> {
        match self.ask(|| Call::Counters(scope))? {
            Reply::Counters(totals) => Ok(totals),
            _ => Err(Error::Unexpected),
        }
    }
}
