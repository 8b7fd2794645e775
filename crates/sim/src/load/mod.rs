//! Whole processes under load: the real `device`, with its scheduler and both its links.
//!
//! Only the clock, the timers, UDP and the broker are stood in for. Each thread has a core of its
//! own, and each of its polls or turns happens at once and then keeps it busy for the time that its
//! copies and system calls would take. No QP may fail, get wrong bytes or starve, under chaos either.

mod application;
mod fairness;
mod flow;
mod kernel;
mod scenario;
mod threads;

use std::time::Duration;

use fastrand::Rng;
use wire::Psn;

use self::application::{Application, Resources};
use self::flow::Flow;
use self::scenario::{Role, Scenario};
use self::threads::Threads;

const BETWEEN_CHECKS: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub local_completions: u64,
    pub wire_completions: u64,
    pub express_posts: u64,
    pub overflows: u64,
    pub runs_under_chaos: u64,
    pub most_qps: usize,
    pub most_processes: usize,
    pub time: Duration,
}

struct Run<'a> {
    scenario: &'a Scenario,
    flows: Vec<Flow>,
    /// When each flow last had a completion, and how long it may go without one.
    progress: Vec<(Duration, Duration)>,
    applications: Vec<Application>,
    threads: Threads,
    trace: bool,
}

pub fn run(seed: u64, trace: bool, totals: &mut Totals) {
    let rng = &mut Rng::with_seed(seed);
    let scenario = &Scenario::random(rng);
    if trace {
        println!("{scenario:#?}");
    }
    let mut threads = Threads::new(scenario, rng, trace);
    let grants = if scenario.copies_directly { threads.grants() } else { Vec::new() };
    let _alive: Vec<_> = grants.iter().map(|it| it.liveness().hold()).collect();
    threads.introduce_neighbours(scenario);

    let mut run = Run::new(scenario, threads, rng, trace);
    run.start(|role| role != Role::OutOfReceives);
    run.finish(|role| role == Role::Ordinary, totals);
    run.flows.iter_mut().filter(|it| it.plan.role == Role::Bulk).for_each(Flow::stop);
    run.start(|role| role == Role::OutOfReceives);
    run.finish(|_| true, totals);

    totals.express_posts += run.flows.iter().map(|it| u64::from(it.express_posts)).sum::<u64>();
    assert_eq!(run.threads.misuses(), 0, "a correct program has a finding");
    totals.runs_under_chaos += u64::from(scenario.chaos.is_some());
    totals.overflows += u64::from(run.threads.overflows());
    totals.most_qps = totals.most_qps.max(scenario.flows.len());
    totals.most_processes = totals.most_processes.max(scenario.processes.len());
    totals.time += run.threads.now();
}

impl<'a> Run<'a> {
    fn new(scenario: &'a Scenario, threads: Threads, rng: &mut Rng, trace: bool) -> Self {
        let entries = scenario.flows.iter().map(|it| it.depth + it.receives).sum();
        let application =
            |(index, plan)| Application::new(Resources::new(threads.context(index), entries), plan);
        let applications: Vec<_> = scenario.processes.iter().enumerate().map(application).collect();
        let flows = scenario.flows.iter().enumerate().map(|(index, plan)| {
            let ends = plan.ends.map(|end| &applications[end].resources);
            Flow::connect(index, *plan, ends, Psn::new(rng.u32(..)))
        });
        let limit = |plan| (Duration::ZERO, fairness::longest_wait(scenario, plan));
        let (flows, progress) = (flows.collect(), scenario.flows.iter().map(limit).collect());
        Self { scenario, flows, progress, applications, threads, trace }
    }

    /// Posts the first receives of the flows that `are_served`, and every flow's first requests.
    fn start(&mut self, are_served: impl Fn(Role) -> bool) {
        for (flow, (since, _)) in self.flows.iter_mut().zip(&mut self.progress) {
            if are_served(flow.plan.role) {
                *since = self.threads.now();
                self.threads.interject(flow.plan.ends[1], || flow.post_receives());
            }
        }
        for flow in &mut self.flows {
            self.threads.interject(flow.plan.ends[0], || flow.post_requests());
        }
    }

    /// Runs until the flows that `are_awaited` have finished.
    fn finish(&mut self, are_awaited: impl Fn(Role) -> bool, totals: &mut Totals) {
        let is_awaited = |flow: &Flow| are_awaited(flow.plan.role) && !flow.is_finished();
        let mut unfinished = self.flows.iter().filter(|it| is_awaited(it)).count();
        let (mut found, mut next_check) = (Vec::new(), Duration::ZERO);
        while unfinished > 0 {
            let Self { applications, flows, threads, .. } = self;
            let due = threads.advance(|process| applications[process].take_event());
            if let Some(process) = due {
                threads.run_application(process, || {
                    let pause = applications[process].poll(&mut found);
                    for completion in &found {
                        let flow = &mut flows[Flow::index_of(completion)];
                        flow.on_completion(completion);
                        unfinished -=
                            usize::from(are_awaited(flow.plan.role) && flow.is_finished());
                    }
                    pause
                });
            }
            found.drain(..).for_each(|it| self.note_progress(Flow::index_of(&it), totals));
            if self.threads.now() >= next_check {
                next_check = self.threads.now() + BETWEEN_CHECKS;
                self.check_losses();
                (0..self.flows.len())
                    .filter(|index| is_awaited(&self.flows[*index]))
                    .for_each(|index| self.check_wait(index));
            }
        }
    }

    fn note_progress(&mut self, index: usize, totals: &mut Totals) {
        if self.trace {
            println!("{:?}: a completion of flow {index}", self.threads.now());
        }
        self.progress[index].0 = self.threads.now();
        match self.scenario.is_local(&self.flows[index].plan) {
            true => totals.local_completions += 1,
            false => totals.wire_completions += 1,
        }
    }

    fn check_losses(&self) {
        let (arrivals, overflows) = (self.threads.arrivals(), self.threads.overflows().into());
        let has_collapsed = fairness::has_collapsed(self.scenario, arrivals, overflows);
        assert!(!has_collapsed, "{overflows} of {arrivals} datagrams have been lost");
    }

    fn check_wait(&self, index: usize) {
        let ((since, limit), now) = (self.progress[index], self.threads.now());
        let wait = now.saturating_sub(fairness::wait_counts_from(self.scenario, since, now));
        let plan = &self.flows[index].plan;
        let may_have_lost = self.threads.overflows() > 0 && !self.scenario.is_local(plan);
        let limit = limit + self.scenario.chaos.map_or(Duration::ZERO, |_| fairness::UNDER_CHAOS);
        let limit = limit + if may_have_lost { fairness::AFTER_LOSS } else { Duration::ZERO };
        assert!(wait <= limit, "flow {index} has starved from {since:?} to {now:?}: {plan:?}");
    }
}
