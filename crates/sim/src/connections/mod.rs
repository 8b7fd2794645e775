//! One seed of the connection manager: two hosts connect to each other while messages are lost,
//! repeated and delayed, and a process or a whole host dies.

pub mod process;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use cm::{ConnectionState, EventKind, IdKey, Output};
use fastrand::Rng;
use wire::cm::{Datagram, Denial, EndKey, Mad};

use self::process::{Call, Process};
use crate::pick;

/// A run that needs more steps is going round in circles.
const MOST_STEPS: u32 = 20_000;
/// Delays go up to 2 to this many milliseconds: several retries, or more than all without an MRA.
const NETWORK_DELAY: u32 = 14;
const APPLICATION_DELAY: u32 = 17;

/// How often each event has come, by name, and a few other things that a run may reach.
pub type Totals = BTreeMap<&'static str, u64>;

#[derive(Clone, Copy, Debug)]
struct Death {
    host: usize,
    before_step: u32,
    /// The broker dies too, so nobody sends the on-exit messages or answers for the process.
    whole_host: bool,
}

#[derive(Debug)]
enum Step {
    Connect,
    Arrival(Box<Datagram>),
    Fetch,
    Call(IdKey, Call),
    Timer,
}

struct Host {
    address: IpAddr,
    process: Option<Process>,
    /// What its broker keeps, while that lives.
    on_exit_messages: Option<Vec<(EndKey, Datagram)>>,
    alarm: Option<Instant>,
}

struct Run {
    rng: Rng,
    trace: bool,
    start: Instant,
    now: Instant,
    /// By time and then order of scheduling, with the host.
    steps: BTreeMap<(Instant, u64), (usize, Step)>,
    scheduled: u64,
    taken: u32,
    hosts: [Host; 2],
    death: Option<Death>,
    loss: f32,
    duplication: f32,
    /// The chance that a message, or the application, is held up.
    hesitation: f32,
    totals: Totals,
}

/// Runs a seed once with no death, and then again with a death before one of its steps.
pub fn run(seed: u64, trace: bool, totals: &mut Totals) {
    let steps = Run::new(seed, None, trace).finish(totals);
    let mut rng = Rng::with_seed(seed);
    let death =
        Death { host: rng.usize(..2), before_step: rng.u32(..steps), whole_host: rng.f32() < 0.3 };
    Run::new(seed, Some(death), trace).finish(totals);
}

impl Run {
    fn new(seed: u64, death: Option<Death>, trace: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let hosts = [1, 2].map(|number| {
            let address = IpAddr::from([10, 0, 0, number]);
            let process = Some(Process::new(&mut rng, address));
            Host { address, process, on_exit_messages: Some(Vec::new()), alarm: None }
        });
        let start = Instant::now();
        let mut run = Self {
            loss: pick(&mut rng, &[0.0, 0.0, 0.1, 0.4, 0.85]),
            duplication: pick(&mut rng, &[0.0, 0.1, 0.5]),
            hesitation: pick(&mut rng, &[0.0, 0.1, 0.6]),
            rng,
            trace,
            start,
            now: start,
            steps: BTreeMap::new(),
            scheduled: 0,
            taken: 0,
            hosts,
            death,
            totals: Totals::new(),
        };
        for _ in 0..run.rng.usize(1..6) {
            let host = run.rng.usize(..2);
            run.schedule(host, Step::Connect, APPLICATION_DELAY);
        }
        run
    }

    /// Returns the number of steps that it took.
    fn finish(mut self, totals: &mut Totals) -> u32 {
        self.settle();
        for (host, id) in self.ids() {
            if self.state(host, id) == Some(ConnectionState::Established) {
                self.check_established(host, id);
                self.schedule(host, Step::Call(id, Call::Disconnect), APPLICATION_DELAY);
            } else {
                self.check_over(host, id);
            }
        }
        self.settle();
        self.ids().into_iter().for_each(|(host, id)| self.check_over(host, id));

        for host in 0..2 {
            self.hosts[host].process.iter_mut().for_each(|process| process.close(self.now));
            self.collect(host);
        }
        self.settle();
        for Host { address, process, on_exit_messages, .. } in &self.hosts {
            assert!(process.iter().all(Process::holds_nothing), "{address} holds something");
            assert!(
                on_exit_messages.iter().all(Vec::is_empty),
                "{address} has left an on-exit message"
            );
        }
        self.totals.iter().for_each(|(name, count)| *totals.entry(name).or_default() += count);
        self.taken
    }

    /// Takes steps until nothing is under way and no timer runs.
    fn settle(&mut self) {
        while let Some(((at, _), (host, step))) = self.steps.pop_first() {
            self.now = at;
            if let Some(death) = self.death.take_if(|death| death.before_step == self.taken) {
                self.kill(death);
            }
            self.taken += 1;
            assert!(self.taken < MOST_STEPS, "it never settles");
            self.say(host, &step);
            self.take(host, step);
            self.collect(host);
        }
    }

    fn take(&mut self, host: usize, step: Step) {
        let (now, peer) = (self.now, self.hosts[1 - host].address);
        let Host { process, on_exit_messages, .. } = &mut self.hosts[host];
        let has_broker = on_exit_messages.is_some();
        match (step, process) {
            (Step::Arrival(datagram), None) if has_broker => {
                datagram.deny(Denial::NoService).into_iter().for_each(|it| self.send(host, it));
            }
            (_, None) => {}
            (Step::Arrival(datagram), Some(process)) => process.receive(*datagram, now),
            (Step::Timer, Some(process)) => process.cm.expire(now),
            (Step::Connect, Some(process)) => drop(process.connect(&mut self.rng, peer, now)),
            (Step::Call(id, call), Some(process)) => {
                process.call(&mut self.rng, id, call, now);
                // The first packet may arrive before the RTU.
                if let (Call::Establish, Some(ConnectionState::Established)) =
                    (call, process.state(id))
                    && let Some(peer) = process.ends[&id].peer
                    && self.rng.f32() < 0.3
                {
                    self.schedule(1 - host, Step::Call(peer, Call::Notify), NETWORK_DELAY);
                }
            }
            (Step::Fetch, Some(process)) => {
                if let Some(event) = process.fetch() {
                    self.say(host, &(event.id, event.kind));
                    self.count(event.kind.name());
                    self.react(host, event.id, event.kind);
                }
            }
        }
    }

    /// Plans the usual answer to an event, and sometimes a disconnect or a destroy besides.
    fn react(&mut self, host: usize, id: IdKey, event: EventKind) {
        let answer = match event {
            EventKind::ConnectRequest(_) | EventKind::ConnectResponse(_)
                if self.rng.f32() < 0.1 =>
            {
                Some(Call::Reject)
            }
            EventKind::ConnectRequest(_) => Some(Call::Accept),
            EventKind::ConnectResponse(_) => Some(Call::Establish),
            EventKind::Disconnected { .. } => Some(Call::Disconnect),
            _ => None,
        };
        let whim = match self.rng.u32(..20) {
            0 => Some(Call::Destroy),
            1..6 => Some(Call::Disconnect),
            _ => None,
        };
        for call in answer.into_iter().chain(whim) {
            self.schedule(host, Step::Call(id, call), APPLICATION_DELAY);
        }
    }

    /// Does what the host's manager asks for.
    fn collect(&mut self, host: usize) {
        let Host { process: Some(process), alarm, .. } = &mut self.hosts[host] else { return };
        let outputs: Vec<_> = process.cm.outputs().collect();
        if let Some(due) = process.cm.deadline().filter(|due| alarm.replace(*due) != Some(*due)) {
            self.schedule_at(due, host, Step::Timer);
        }
        for output in outputs {
            match output {
                Output::Send(datagram) => self.send(host, datagram),
                Output::OnExitMessage(end, on_exit_message) => {
                    let on_exit_messages =
                        self.hosts[host].on_exit_messages.as_mut().expect("a process has a broker");
                    on_exit_messages.retain(|(other, _)| *other != end);
                    on_exit_messages
                        .extend(on_exit_message.map(|on_exit_message| (end, on_exit_message)));
                }
                Output::Queued(_) => self.schedule(host, Step::Fetch, APPLICATION_DELAY),
                Output::Withdrawn(_) => {}
            }
        }
    }

    fn kill(&mut self, death: Death) {
        self.say(death.host, &death);
        let host = &mut self.hosts[death.host];
        host.process = None;
        host.on_exit_messages.take_if(|_| death.whole_host);
        for (_, on_exit_message) in
            host.on_exit_messages.as_mut().map(std::mem::take).unwrap_or_default()
        {
            self.count("on-exit messages sent");
            self.send(death.host, on_exit_message);
        }
    }

    fn send(&mut self, from: usize, datagram: Datagram) {
        let mad = Mad::parse(&datagram.mad.encode()).unwrap();
        for _ in 0..1 + usize::from(self.rng.f32() < self.duplication) {
            if self.rng.f32() >= self.loss {
                let copy = Box::new(Datagram { mad: mad.clone(), ..datagram });
                self.schedule(1 - from, Step::Arrival(copy), NETWORK_DELAY);
            }
        }
    }

    fn schedule(&mut self, host: usize, step: Step, longest: u32) {
        let exponent = if self.rng.f32() < self.hesitation { longest } else { 2 };
        let delay = Duration::from_millis(1 << self.rng.u32(..=exponent));
        self.schedule_at(self.now + delay, host, step);
    }

    fn schedule_at(&mut self, at: Instant, host: usize, step: Step) {
        self.scheduled += 1;
        self.steps.insert((at, self.scheduled), (host, step));
    }

    /// There is no keepalive, so an end outlasts its peer's only if the farewell never came.
    fn check_established(&mut self, host: usize, id: IdKey) {
        let connection = |host: usize, id| self.hosts[host].process.as_ref()?.cm.connection(id);
        let peer = self.hosts[host].process.as_ref().unwrap().ends[&id].peer.unwrap();
        match (connection(host, id), connection(1 - host, peer)) {
            (Some((_, ours)), Some((ConnectionState::Established, theirs))) => {
                assert_eq!(ours.send_psn, theirs.receive_psn);
                self.count("left connected");
            }
            _ => {
                let may_be_untold =
                    self.loss > 0.0 || self.hosts[1 - host].on_exit_messages.is_none();
                assert!(may_be_untold, "{id:?} of host {host} was never told that its peer went");
                self.count("left half open");
            }
        }
    }

    fn check_over(&self, host: usize, id: IdKey) {
        assert_eq!(self.state(host, id), Some(ConnectionState::Idle), "{id:?} of host {host}");
        let end = &self.hosts[host].process.as_ref().unwrap().ends[&id];
        assert!(!end.awaits_outcome, "{id:?} of host {host} ended with no event: {end:?}");
    }

    fn ids(&self) -> Vec<(usize, IdKey)> {
        let ids = |host: usize| self.hosts[host].process.iter().flat_map(|it| it.ends.keys());
        (0..2).flat_map(|host| ids(host).map(move |id| (host, *id))).collect()
    }

    fn state(&self, host: usize, id: IdKey) -> Option<ConnectionState> {
        self.hosts[host].process.as_ref()?.state(id)
    }

    fn count(&mut self, name: &'static str) {
        *self.totals.entry(name).or_default() += 1;
    }

    fn say(&self, host: usize, what: &impl std::fmt::Debug) {
        if self.trace {
            println!("{:>12?} host {host}: {what:?}", self.now - self.start);
        }
    }
}

#[test]
fn either_side_may_die_before_any_step() {
    let mut totals = Totals::new();
    for seed in 0..100 {
        for before_step in 0..Run::new(seed, None, false).finish(&mut totals) {
            for (host, whole_host) in [(0, false), (0, true), (1, false), (1, true)] {
                let death = Death { host, before_step, whole_host };
                let run = || Run::new(seed, Some(death), false).finish(&mut totals);
                let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
                assert!(outcome.is_ok(), "seed {seed} failed with {death:?}");
            }
        }
    }
    assert!(totals["on-exit messages sent"] > 1000, "{totals:?}");
}

#[test]
fn a_late_copy_of_a_reply_that_was_rejected_as_stale_connects_nothing() {
    let mut totals = Totals::new();
    Run::new(10030, None, false).finish(&mut totals);
    assert_eq!(totals.get("left half open"), None);
}
