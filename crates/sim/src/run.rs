//! One seed: two hosts, a few QP pairs with requests both ways, and the network between them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use queue::{QpType, Side, Status};
use wire::{Mtu, Psn};

use crate::flow::Flow;
use crate::host::{Host, Pairing};
use crate::network::Network;

const TIMEOUT: Duration = Duration::from_nanos(4096 << Pairing::TIMEOUT);
/// The time without progress after which a QP must give up, and not before.
const PATIENCE: Duration = TIMEOUT.saturating_mul(Pairing::RETRIES as u32 + 1);
/// A run that needs more steps is going round in circles.
const MOST_STEPS: u32 = 5_000_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub succeeded: u64,
    pub refused: u64,
    pub timed_out: u64,
    pub packets: u64,
    pub lost: u64,
}

/// Something that happens at one host. A number is that of a QP.
enum Event {
    Arrival(Vec<u8>),
    Post(usize),
    PostReceive(usize),
    Acknowledge(usize),
    Timer(usize),
}

struct Run {
    rng: Rng,
    trace: bool,
    start: Instant,
    now: Duration,
    /// By time and then order of scheduling, with the host.
    events: BTreeMap<(Duration, u64), (usize, Event)>,
    scheduled: u64,
    hosts: [Host; 2],
    /// By the host that sends.
    networks: [Network; 2],
    flows: [Vec<Flow>; 2],
    /// When each flow last had a request succeed.
    last_success: [Vec<Duration>; 2],
    last_post: Duration,
    /// When the network is cut for good.
    cut: Option<Duration>,
    totals: Totals,
}

/// Panics if anything differs from the model.
pub fn run(seed: u64, trace: bool, totals: &mut Totals) {
    let mut run = Run::new(Rng::with_seed(seed), trace, *totals);
    for step in 0.. {
        assert!(step < MOST_STEPS, "the run does not end");
        let Some((side, event)) = run.next_event() else { break };
        run.handle(side, event);
        run.collect_completions(side);
        run.carry_packets(side);
    }
    for side in 0..2 {
        run.flows[side].iter().for_each(|flow| flow.check_end(&run.hosts[1 - side].ram));
        assert_eq!(run.hosts[side].peer.in_flight(), 0, "part of the window was never given back");
    }
    *totals = run.totals;
}

fn random_pairing(rng: &mut Rng) -> Pairing {
    let mut psn = || Psn::new(if rng.bool() { rng.u32(..) } else { u32::MAX - rng.u32(..100) });
    Pairing {
        psns: [psn(), psn()],
        qp_type: if rng.u32(..8) == 0 { QpType::Uc } else { QpType::Rc },
        mtu: Mtu::from_code(rng.u32(1..=5)).unwrap(),
        read_depth: 1 << rng.u32(..5),
        rnr_timer: rng.u8(8..20),
    }
}

impl Run {
    fn new(mut rng: Rng, trace: bool, totals: Totals) -> Self {
        let pairings: Vec<_> = (0..rng.usize(1..=3)).map(|_| random_pairing(&mut rng)).collect();
        let (ipv6, spoil) = (rng.bool(), rng.u32(..6) == 0);
        let hosts = [0, 1].map(|side| Host::new(side, ipv6, &pairings));
        let flows = [0, 1].map(|side| {
            let (from, to) = (&hosts[side].ram, &hosts[1 - side].ram);
            pairings
                .iter()
                .map(|it| Flow::random(&mut rng, it.qp_type == QpType::Rc, spoil, from, to))
                .collect()
        });
        let mut networks = [(); 2].map(|()| Network::random(&mut rng));
        let begin = Duration::from_micros(rng.u64(..20_000));
        let (end, cut) = match rng.u32(..10) {
            0 => (Duration::MAX, Some(begin)),
            1 | 2 => (begin + Duration::from_millis(1 << rng.u32(..14)), None),
            _ => (begin, None),
        };
        networks.iter_mut().for_each(|network| network.partition = begin..end);
        if trace {
            println!("{pairings:#?}\n{networks:#?}");
        }
        let mut run = Self {
            rng,
            trace,
            start: Instant::now(),
            now: Duration::ZERO,
            events: BTreeMap::new(),
            scheduled: 0,
            hosts,
            networks,
            flows,
            last_success: [(); 2].map(|()| vec![Duration::ZERO; pairings.len()]),
            last_post: Duration::ZERO,
            cut,
            totals,
        };
        run.schedule_posts();
        run
    }

    /// Spreads each flow's requests over some time, and its receives too, which may then be late.
    fn schedule_posts(&mut self) {
        for (side, index) in (0..2)
            .flat_map(|side| (0..self.flows[0].len()).map(move |index| (side, index)))
            .collect::<Vec<_>>()
        {
            let [requests, receives] = self.flows[side][index].counts();
            let spreads = [(); 2].map(|()| 1 << (5 * self.rng.u32(..4)));
            for _ in 0..requests {
                let at = Duration::from_micros(self.rng.u64(..spreads[0]));
                self.last_post = self.last_post.max(at);
                self.schedule(at, side, Event::Post(index));
            }
            for _ in 0..receives {
                let at = Duration::from_micros(self.rng.u64(..spreads[1]));
                self.schedule(at, 1 - side, Event::PostReceive(index));
            }
        }
    }

    fn schedule(&mut self, at: Duration, side: usize, event: Event) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), (side, event));
    }

    /// Moves the clock on to whatever comes next.
    fn next_event(&mut self) -> Option<(usize, Event)> {
        let timer = (0..2).filter_map(|side| Some((self.hosts[side].deadline()?, side))).min();
        let timer = timer.map(|((at, index), side)| (at - self.start, side, index));
        let queued = self.events.first_key_value().map(|(&(at, _), _)| at);
        let (at, next) = match timer.filter(|&(at, ..)| queued.is_none_or(|queued| at < queued)) {
            Some((at, side, index)) => (at, (side, Event::Timer(index))),
            None => self.events.pop_first().map(|((at, _), next)| (at, next))?,
        };
        self.now = self.now.max(at);
        Some(next)
    }

    fn handle(&mut self, side: usize, event: Event) {
        let (host, now) = (&mut self.hosts[side], self.start + self.now);
        match event {
            Event::Arrival(packet) => {
                if let Some(index) = host.receive(&packet, now) {
                    let delay = if self.rng.u32(..10) == 0 { self.rng.u64(..2000) } else { 0 };
                    self.schedule(
                        self.now + Duration::from_micros(delay),
                        side,
                        Event::Acknowledge(index),
                    );
                }
            }
            Event::Post(index) => host.with(index, now, |connection, qp, world| {
                self.flows[side][index].post_next(qp, world.memory);
                connection.transmit(qp, world);
            }),
            Event::PostReceive(index) => {
                self.flows[1 - side][index].post_next_receive(&mut host.qps[index].0)
            }
            Event::Acknowledge(index) => {
                host.with(index, now, |it, qp, world| it.acknowledge(qp, world))
            }
            Event::Timer(index) => host.with(index, now, |it, qp, world| it.on_timer(qp, world)),
        }
    }

    fn collect_completions(&mut self, side: usize) {
        for index in 0..self.hosts[side].qps.len() {
            for outcome in std::mem::take(&mut self.hosts[side].qps[index].0.cqes) {
                let (completion, ram) = (&outcome.completion, &self.hosts[side].ram);
                if self.trace {
                    println!("{:?} host {side} {completion:?}", self.now);
                }
                match outcome.side {
                    Side::Receive => {
                        self.flows[1 - side][index].on_receive_completion(completion, ram)
                    }
                    Side::Send => {
                        self.flows[side][index].on_send_completion(completion, ram);
                        self.check_status(side, index, completion.status);
                    }
                }
            }
        }
    }

    /// A failure needs its cause.
    fn check_status(&mut self, side: usize, index: usize, status: Status) {
        let is_spoiled = self.flows.iter().any(|flows| flows[index].has_bad_request());
        match status {
            Status::Success => {
                self.totals.succeeded += 1;
                self.last_success[side][index] = self.now;
            }
            Status::RemoteAccess => self.totals.refused += 1,
            Status::Flushed => assert!(is_spoiled || self.cut.is_some()),
            Status::RetryExceeded => {
                self.totals.timed_out += 1;
                assert!(
                    is_spoiled || self.cut.is_some(),
                    "a working network killed the connection"
                );
                assert!(self.now >= self.last_success[side][index] + PATIENCE, "gave up early");
                if let Some(cut) = self.cut {
                    // The timeout that is running at the cut may have seen congestion, and spends no retry.
                    let last_spared = cut + Network::LONGEST_DELAY + TIMEOUT;
                    let latest =
                        last_spared.max(self.last_post + Network::LONGEST_DELAY) + PATIENCE;
                    assert!(self.now <= latest, "gave up late, at {:?}", self.now);
                }
            }
            other => panic!("unexpected status {other:?}"),
        }
    }

    fn carry_packets(&mut self, side: usize) {
        for packet in std::mem::take(&mut self.hosts[side].sent) {
            let header =
                self.trace.then(|| wire::packet::decode(&packet).map(|(header, _)| header));
            let copies = self.networks[side].carry(&mut self.rng, self.now, packet);
            if let Some(Ok(header)) = header {
                let times: Vec<_> = copies.iter().map(|(at, _)| at).collect();
                println!("{:?} host {side} sends {header:?}, arriving at {times:?}", self.now);
            }
            self.totals.packets += 1;
            self.totals.lost += u64::from(copies.is_empty());
            for (at, copy) in copies {
                self.schedule(at, 1 - side, Event::Arrival(copy));
            }
        }
    }
}
