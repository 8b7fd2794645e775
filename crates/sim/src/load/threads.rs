//! The two threads of each process, and which of them runs next.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use control::{Host, Interface, Settings};
use device::Context;
use device::simulation::Process;
use fastrand::Rng;
use os::simulation::KERNEL;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use wire::Slot;

use super::kernel::Kernel;
use super::scenario::Scenario;

/// How long a sleeping thread may take to wake.
const WAKE_UP: Duration = Duration::from_micros(5);
/// What a poll and a turn of the background thread take, besides copies and the network.
const POLL: Duration = Duration::from_nanos(100);
const TURN: Duration = Duration::from_micros(2);

#[derive(Default)]
struct Thread {
    busy_until: Duration,
    /// `None` while it sleeps with no timeout.
    wakes_at: Option<Duration>,
}

impl Thread {
    fn wake(&mut self, now: Duration) {
        self.wakes_at = Some(self.wakes_at.map_or(now, |at| at.min(now)));
    }
}

struct Member {
    process: Process,
    pause: Range<Duration>,
    application: Thread,
    background: Thread,
}

impl Member {
    fn next_run(&self, thread: &Thread, timer: Option<Duration>) -> Option<Duration> {
        let at = thread.wakes_at.into_iter().chain(timer).min()?.max(thread.busy_until);
        Some(if self.pause.contains(&at) { self.pause.end } else { at })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Arrival,
    WakeUps,
    Application(usize),
    Background(usize),
}

pub struct Threads {
    members: Vec<Member>,
    kernel: Rc<RefCell<Kernel>>,
    /// Has what each background thread sleeps on.
    sleepers: OwnedFd,
    /// When to see who has been woken by all that has happened since the last time.
    wake_ups_at: Option<Duration>,
    now: Duration,
}

fn host(number: usize) -> Host {
    let address = IpAddr::from([127, 1, 0, number as u8 + 1]);
    let interface = Interface {
        index: 1,
        name: "eth0".into(),
        mtu: 1500,
        up: true,
        addressed: true,
        gids: vec![Some(address.into())],
        ..Interface::default()
    };
    Host { interfaces: vec![interface], ..Host::default() }
}

impl Threads {
    pub fn new(scenario: &Scenario, rng: &mut Rng, trace: bool) -> Self {
        let kernel = Rc::new(RefCell::new(Kernel::new(scenario.network, trace)));
        KERNEL.set(Some(kernel.clone()));
        let sleepers = epoll::create(CreateFlags::CLOEXEC).unwrap();
        let members = scenario.processes.iter().enumerate().map(|(index, plan)| {
            let (slot, socket) = (Slot::new(index + 1).unwrap(), kernel.borrow_mut().add_process());
            let (chaos, seed) = scenario.chaos.unzip();
            let settings = Settings { chaos, seed, ..Settings::default() };
            let process =
                Process::new(slot, host(plan.host), socket, settings, rng.u64(..)).unwrap();
            epoll::add(&sleepers, &process, EventData::new_u64(index as u64), EventFlags::IN)
                .unwrap();
            let [application, background] =
                [(); 2].map(|()| Thread { wakes_at: Some(Duration::ZERO), ..Thread::default() });
            Member { process, pause: plan.pause.clone(), application, background }
        });
        Self {
            members: members.collect(),
            kernel,
            sleepers,
            wake_ups_at: None,
            now: Duration::ZERO,
        }
    }

    pub fn grants(&self) -> Vec<shm::Grants> {
        self.members.iter().map(|it| it.process.grants()).collect()
    }

    pub fn introduce_neighbours(&mut self, scenario: &Scenario) {
        let local = scenario.flows.iter().filter(|it| scenario.is_local(it));
        for pair in local.map(|it| [0, it.ends[0].max(it.ends[1])]).collect::<BTreeSet<_>>() {
            let [hub, peer] = self.members.get_disjoint_mut(pair).unwrap();
            hub.process.introduce(&mut peer.process).unwrap();
        }
    }

    pub fn context(&self, process: usize) -> &Context {
        &self.members[process].process.context
    }

    pub fn misuses(&self) -> u32 {
        self.members.iter().map(|it| it.process.misuses()).sum()
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn arrivals(&self) -> u64 {
        self.kernel.borrow().total_arrivals()
    }

    pub fn overflows(&self) -> u32 {
        self.kernel.borrow().total_overflows()
    }

    fn next_event(&self) -> Option<(Duration, Event)> {
        let kernel = self.kernel.borrow();
        let mut next = self.wake_ups_at.map(|at| (at, Event::WakeUps));
        let mut consider = |at: Option<Duration>, event| {
            if let Some(at) = at.filter(|at| next.is_none_or(|next| (*at, event) < next)) {
                next = Some((at, event));
            }
        };
        consider(kernel.next_arrival(), Event::Arrival);
        for (index, it) in self.members.iter().enumerate() {
            consider(it.next_run(&it.application, None), Event::Application(index));
            consider(it.next_run(&it.background, kernel.timer(index)), Event::Background(index));
        }
        next
    }

    /// Lets the next thing happen, unless that is an application's poll, whose process it returns.
    pub fn advance(&mut self, take_event: impl FnMut(usize) -> bool) -> Option<usize> {
        let (at, event) = self.next_event().expect("every thread sleeps, so a wake-up was lost");
        self.now = self.now.max(at);
        self.wake_ups_at.get_or_insert(self.now + WAKE_UP);
        match event {
            Event::Arrival => self.kernel.borrow_mut().deliver_next(),
            Event::WakeUps => self.wake_threads(take_event),
            Event::Application(process) => return Some(process),
            Event::Background(process) => self.run_background(process),
        }
        None
    }

    fn wake_threads(&mut self, mut take_event: impl FnMut(usize) -> bool) {
        self.wake_ups_at = None;
        for process in os::poller::wait(self.sleepers.as_fd(), Some(Duration::ZERO)).unwrap() {
            self.members[process as usize].background.wake(self.now);
        }
        for (index, member) in self.members.iter_mut().enumerate() {
            if member.application.wakes_at.is_none() && take_event(index) {
                member.application.wake(self.now);
            }
        }
    }

    /// Returns what `work` does, and the time when it has ended.
    fn run<T>(&mut self, process: usize, work: impl FnOnce(&mut Process) -> T) -> (T, Duration) {
        let mut kernel = self.kernel.borrow_mut();
        (kernel.running, kernel.now) = (process, self.now);
        drop(kernel);
        let result = work(&mut self.members[process].process);
        (result, self.kernel.borrow().now)
    }

    fn run_background(&mut self, process: usize) {
        let timer_is_due = self.kernel.borrow().timer(process).is_some_and(|at| at <= self.now);
        let (timeout, end) = self.run(process, |it| it.run_background(timer_is_due).unwrap());
        self.members[process].background =
            Thread { busy_until: end + TURN, wakes_at: timeout.map(|it| end + it) };
    }

    /// `poll` returns how long the application then does other things, or `None` to wait for an event.
    pub fn run_application(&mut self, process: usize, poll: impl FnOnce() -> Option<Duration>) {
        let (pause, end) = self.run(process, |it| it.run_application(poll));
        self.members[process].application =
            Thread { busy_until: end + POLL, wakes_at: pause.map(|it| end + it) };
    }

    /// Makes `calls` between two polls of the application, in no time.
    pub fn interject(&mut self, process: usize, calls: impl FnOnce()) {
        self.wake_ups_at.get_or_insert(self.now + WAKE_UP);
        self.run(process, |it| it.run_application(calls));
    }
}
