//! Checked traffic and connection churn, while peers, brokers and addresses come and go.
//! `scripts/soak` runs it for longer.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::broker::brokers;
use crate::rig::{Host, Process, Rig, Start, TWO_HOSTS, wait_until};

/// Each host has a program that lasts, and one that is killed. The higher addresses come and go.
const PEERS: &str = "10.99.0.1:7001 10.99.0.1:7002 10.99.0.2:7001 10.99.0.2:7002 \
                     10.99.0.1:7001 10.99.0.2:7001 10.99.0.11:7001 10.99.0.12:7002";
const HOSTS: [(Host, &str); 2] = [(Host::Server, "10.99.0.11/24"), (Host::Client, "10.99.0.12/24")];
const PERIODS: u32 = 4;

struct Program {
    run: Process,
    pid: i32,
}

impl Program {
    fn start(rig: &Rig, host: Host, port: u16) -> Self {
        let mut command =
            rig.run_on(host, "--quiet --strict --ignore misuse", &format!("soak {port} {PEERS}"));
        // Or each new thread might get a heap of its own, which would pass for growth.
        let mut run = command.env("MALLOC_ARENA_MAX", "2").start();
        run.wait_for_output("listens");
        Self { pid: run.stdout().split(' ').nth(1).unwrap().parse().unwrap(), run }
    }

    fn rounds(&self) -> u64 {
        self.run.stdout().rsplit(' ').nth(1).and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    /// KiB of its own memory, and descriptors.
    fn holdings(&self) -> [usize; 2] {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).expect("it has died");
        let memory = status.split_whitespace().skip_while(|word| *word != "RssAnon:").nth(1);
        [
            memory.unwrap().parse().unwrap(),
            fs::read_dir(format!("/proc/{}/fd", self.pid)).unwrap().count(),
        ]
    }

    fn kill(self) {
        signal(self.pid, Signal::KILL);
        let status = self.run.finish().status;
        assert_eq!(std::os::unix::process::ExitStatusExt::signal(&status), Some(9));
    }

    /// It checks that every request has completed, and the run that nothing is left.
    fn finish(self) {
        signal(self.pid, Signal::TERM);
        self.run.finish().success();
    }
}

fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).expect("it has died");
}

fn pause(pid: i32, random: &mut fastrand::Rng) {
    signal(pid, Signal::STOP);
    std::thread::sleep(Duration::from_millis(random.u64(..1500) >> random.u8(..4)));
    signal(pid, Signal::CONT);
}

#[test]
fn nothing_is_wrong_lost_doubled_stuck_or_kept() {
    let seconds = std::env::var("SOAK_SECONDS").map_or(16, |text| text.parse().unwrap());
    let (rig, mut random) = (Rig::new(TWO_HOSTS), fastrand::Rng::with_seed(seconds));
    rig.compile("soak", &["-O2", "-pthread", "-lrdmacm", "-libverbs"]);
    let lasting = HOSTS.map(|(host, _)| Program::start(&rig, host, 7001));
    let mut victims = HOSTS.map(|(host, _)| Some(Program::start(&rig, host, 7002)));
    let (mut has_address, mut events, mut lows) = ([false; 2], [0; 5], Vec::new());

    for _ in 0..PERIODS {
        let (started, rounds) = (Instant::now(), lasting.each_ref().map(Program::rounds));
        let mut low = [[usize::MAX; 2]; 2];
        while started.elapsed() < Duration::from_secs(seconds) / PERIODS {
            let (side, event) = (random.usize(..2), random.usize(..events.len()));
            let ((host, address), broker) = (HOSTS[side], random.choice(brokers(&rig)));
            match (event, broker) {
                (0, _) => {
                    victims[side].take().unwrap().kill();
                    victims[side] = Some(Program::start(&rig, host, 7002));
                }
                (1, _) => pause(
                    random
                        .choice([lasting[side].pid, victims[side].as_ref().unwrap().pid])
                        .unwrap(),
                    &mut random,
                ),
                (2, Some(broker)) => signal(broker, Signal::KILL),
                (3, Some(broker)) => pause(broker, &mut random),
                _ => {
                    has_address[side] ^= true;
                    let change = if has_address[side] { "add" } else { "del" };
                    rig.privileged_on(host, &format!("ip address {change} {address} dev eth0"))
                        .finish()
                        .success();
                }
            }
            events[event] += 1;
            std::thread::sleep(Duration::from_millis(random.u64(50..600)));
            for (low, now) in low.iter_mut().zip(lasting.each_ref().map(Program::holdings)) {
                *low = [low[0].min(now[0]), low[1].min(now[1])];
            }
        }
        wait_until("both go on", || {
            lasting.iter().zip(rounds).all(|(it, before)| it.rounds() > before)
        });
        lows.push(low);
    }

    let rounds = lasting.each_ref().map(Program::rounds);
    eprintln!(
        "rounds {rounds:?}, kills, pauses and changes {events:?}, least [KiB, descriptors] {lows:?}"
    );
    for ([memory, descriptors], [memory_then, descriptors_then]) in lows[3].into_iter().zip(lows[1])
    {
        assert!(memory <= memory_then + 8192 && descriptors <= descriptors_then + 64);
    }
    victims.into_iter().flatten().chain(lasting).for_each(Program::finish);
}
