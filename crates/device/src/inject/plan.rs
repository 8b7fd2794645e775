//! Which of a process's faults are in force, and what the others wait for.

use std::collections::HashSet;
use std::time::Instant;

use control::{Aim, FallibleCall, Fault, FaultSpec, Injection, Moment, PacketFault, When};

enum Wait {
    Until(Instant),
    /// Calls or requests, of which the last is the one.
    For(u64),
}

#[derive(Default)]
pub(super) struct Plan {
    heard: HashSet<Moment>,
    pending: Vec<(Injection, Wait)>,
    active: Vec<(FaultSpec, fastrand::Rng)>,
    /// What the engine has yet to act on.
    pub changed: bool,
    pub fatal: Vec<Aim>,
}

/// Whether it strikes one call or request, and is then over.
fn strikes_once(fault: Fault) -> bool {
    matches!(fault, Fault::Call(..) | Fault::Request(_))
}

impl Plan {
    /// Takes a fault, unless it has been heard before or is for another process.
    pub fn hear(&mut self, mut injection: Injection, ordinal: u32, now: Instant) {
        let is_ours = injection.spec.aim.process.is_none_or(|meant| meant.get() == ordinal);
        if !is_ours || !self.heard.insert(injection.at) {
            return;
        }
        // Or two processes would lose the same packets.
        injection.seed ^= u64::from(ordinal) << 48;
        self.changed = true;
        match injection.spec.when {
            When::Now => self.start(injection),
            When::After(time) => self.pending.push((injection, Wait::Until(now + time))),
            When::Nth(count) => self.pending.push((injection, Wait::For(count.get()))),
        }
    }

    fn start(&mut self, injection: Injection) {
        let spec @ FaultSpec { fault, aim, .. } = injection.spec;
        self.changed = true;
        match fault {
            _ if strikes_once(fault) => self.pending.push((injection, Wait::For(1))),
            Fault::Fatal => self.fatal.push(aim),
            Fault::Clear => {
                self.active.retain(|(earlier, _)| !spec.replaces(earlier));
                self.pending.retain(|(it, _)| it.at > injection.at || !spec.replaces(&it.spec));
            }
            _ => {
                self.active.retain(|(earlier, _)| !spec.replaces(earlier));
                self.active.push((spec, fastrand::Rng::with_seed(injection.seed)));
            }
        }
    }

    /// Starts the faults whose time has come, and returns when the next is due.
    pub fn pass_time(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let times = self.pending.iter().enumerate().filter_map(|(index, it)| match it.1 {
                Wait::Until(time) => Some((time, index)),
                Wait::For(_) => None,
            });
            match times.min()? {
                (time, _) if time > now => return Some(time),
                (_, index) => {
                    let (injection, _) = self.pending.remove(index);
                    self.start(injection);
                }
            }
        }
    }

    /// Counts a call, or else a send request. Returns the fault that strikes it.
    pub fn count(&mut self, call: Option<FallibleCall>) -> Option<Fault> {
        let is_due = |(injection, wait): &mut (Injection, Wait)| {
            let counted = match injection.spec.fault {
                Fault::Call(counted, _) => Some(counted),
                _ => None,
            };
            let Wait::For(left) = wait else { return false };
            *left -= u64::from(counted == call);
            *left == 0
        };
        let due: Vec<_> = self.pending.extract_if(.., is_due).map(|(it, _)| it).collect();
        self.changed |= !due.is_empty();
        due.iter().filter(|it| !strikes_once(it.spec.fault)).for_each(|it| self.start(*it));
        due.iter().map(|it| it.spec.fault).find(|fault| strikes_once(*fault))
    }

    pub fn is_counting(&self) -> bool {
        self.pending.iter().any(|(_, wait)| matches!(wait, Wait::For(_)))
    }

    pub fn active(&self) -> impl Iterator<Item = FaultSpec> {
        self.active.iter().map(|(spec, _)| *spec)
    }

    /// Whether `packet_fault` hits the next packet.
    pub fn draw(&mut self, packet_fault: PacketFault, is_hit: impl Fn(&Aim) -> bool) -> bool {
        self.active.iter_mut().filter(|(spec, _)| is_hit(&spec.aim)).any(|(spec, random)| {
            matches!(spec.fault, Fault::Packets(it, share) if it == packet_fault && random.u32(..1_000_000) < share)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn plan(specs: &[&str], seed: u64, start: Instant) -> Plan {
        let mut plan = Plan::default();
        for (spec, at) in specs.iter().zip(0..) {
            let (spec, at) = (spec.parse().unwrap(), Moment(at));
            plan.hear(Injection { spec, seed, at, run_wide: true }, 1, start);
        }
        plan
    }

    #[test]
    fn a_timed_clear_spares_what_was_given_after_it() {
        let start = Instant::now();
        let mut plan = plan(&["partition@1s", "fatal@3s", "clear@2s", "remove@4s"], 0, start);
        let seen = [0, 1, 2, 3, 4].map(|seconds| {
            plan.pass_time(start + Duration::from_secs(seconds));
            plan.active().next().map(|spec| spec.fault)
        });
        assert_eq!(seen, [None, Some(Fault::Partition), None, None, Some(Fault::Remove)]);
        assert_eq!(plan.fatal, []);
    }

    #[test]
    fn a_seed_repeats_the_choices() {
        let draws = |seed| {
            let mut plan = plan(&["loss=10%"], seed, Instant::now());
            (0..10_000).filter(|_| plan.draw(PacketFault::Loss, |_| true)).collect::<Vec<_>>()
        };
        assert!((900..1100).contains(&draws(1).len()));
        assert_eq!(draws(1), draws(1));
        assert_ne!(draws(1), draws(2));
    }
}
