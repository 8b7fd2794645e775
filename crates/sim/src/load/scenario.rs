//! What a seed chooses: the processes, the network between them, and their traffic.

use std::ops::Range;
use std::time::Duration;

use control::ChaosKinds;
use fastrand::Rng;

use crate::pick;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollPattern {
    /// Polls without a pause, and naps between polls once it has long found nothing.
    Spins,
    /// Polls once in each period.
    PollsEvery(Duration),
    WaitsForEvents,
}

#[derive(Clone, Debug)]
pub struct ProcessPlan {
    pub host: usize,
    pub poll_pattern: PollPattern,
    pub poll_batch: usize,
    /// Both its threads are stopped meanwhile.
    pub pause: Range<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Send,
    Write,
    Read,
    /// In turn, with no fence.
    ReadAndWrite,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Ordinary,
    /// Goes on with long WRITEs until the ordinary flows have finished.
    Bulk,
    /// Gets no receive until then.
    OutOfReceives,
}

/// The requests of one QP.
#[derive(Clone, Copy, Debug)]
pub struct FlowPlan {
    /// The requester's process, and the responder's.
    pub ends: [usize; 2],
    pub role: Role,
    pub verb: Verb,
    pub len: u32,
    pub depth: u32,
    pub receives: u32,
    pub count: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct NetworkPlan {
    pub latency: Duration,
    pub nanoseconds_per_byte: u32,
    /// Whether the packets of one call arrive as one, as over veth.
    pub coalesces: bool,
}

#[derive(Debug)]
pub struct Scenario {
    pub network: NetworkPlan,
    pub copies_directly: bool,
    /// With its seed.
    pub chaos: Option<(ChaosKinds, u64)>,
    pub processes: Vec<ProcessPlan>,
    pub flows: Vec<FlowPlan>,
}

impl Scenario {
    /// Most are small, so that many seeds can be run.
    pub fn random(rng: &mut Rng) -> Self {
        let (peers, qps) = match rng.u32(..200) {
            0 => (pick(rng, &[1, 16]), 1000),
            1..10 => (rng.usize(1..=16), rng.usize(16..100)),
            _ => (rng.usize(1..=2), rng.usize(1..8)),
        };
        let local_share = pick(rng, &[0.0, 0.5, 1.0]);
        let mut processes: Vec<_> = (0..=peers).map(|it| process(rng, it, local_share)).collect();
        if rng.u32(..5) == 0 {
            let start = Duration::from_micros(rng.u64(..2000));
            let length = Duration::from_millis(pick(rng, &[2, 30, 200, 900]));
            processes[rng.usize(..=peers)].pause = start..start + length;
        }

        let longest = pick(rng, if qps > 100 { &[64, 4096] } else { &[64, 4096, 70_000] });
        let chaos = (rng.u32(..8) == 0).then(|| {
            let kinds = ChaosKinds::ALL.iter().filter(|_| rng.u32(..4) > 0);
            (kinds.fold(ChaosKinds::NONE, ChaosKinds::with), rng.u64(..))
        });
        let mut roles = vec![Role::Ordinary; qps];
        // A pause or a stall would leave these to run for long, and take most of the time of all seeds.
        if chaos.is_none() && processes.iter().all(|it| it.pause.end < Duration::from_millis(40)) {
            roles.extend((rng.u32(..12) == 0).then_some(Role::Bulk));
            roles.extend(vec![Role::OutOfReceives; pick(rng, &[0, 0, 0, 0, 1, qps.min(100)])]);
        }
        let inward_share = pick(rng, &[0.0, 0.5, 1.0]);
        let flow = |role| {
            let peer = rng.usize(1..=peers);
            let ends = if rng.f32() < inward_share { [peer, 0] } else { [0, peer] };
            flow(rng, ends, role, longest)
        };
        let flows = roles.into_iter().map(flow).collect();
        let network = NetworkPlan {
            latency: Duration::from_micros(pick(rng, &[10, 10, 10, 10, 100, 100, 1000, 15_000])),
            nanoseconds_per_byte: pick(rng, &[1, 8]),
            coalesces: rng.bool(),
        };
        Self { network, copies_directly: rng.bool(), chaos, processes, flows }
    }

    pub fn is_local(&self, flow: &FlowPlan) -> bool {
        self.processes[flow.ends[0]].host == self.processes[flow.ends[1]].host
    }
}

/// Process 0 has the other end of every flow.
fn process(rng: &mut Rng, index: usize, local_share: f32) -> ProcessPlan {
    let period = Duration::from_micros(pick(rng, &[20, 100, 500, 2000]));
    ProcessPlan {
        host: if rng.f32() < local_share { 0 } else { index },
        poll_pattern: pick(
            rng,
            &[PollPattern::Spins, PollPattern::PollsEvery(period), PollPattern::WaitsForEvents],
        ),
        poll_batch: pick(rng, &[1, 16]),
        pause: Duration::ZERO..Duration::ZERO,
    }
}

fn flow(rng: &mut Rng, ends: [usize; 2], role: Role, longest: u32) -> FlowPlan {
    let depth = pick(rng, if longest > 64 { &[1, 2, 4] } else { &[1, 4, 32] });
    let ordinary = FlowPlan {
        ends,
        role,
        verb: pick(rng, &[Verb::Send, Verb::Send, Verb::Write, Verb::Read, Verb::ReadAndWrite]),
        len: 8 * rng.u32(1..=longest / 8),
        depth,
        receives: pick(rng, &[1, depth, 2 * depth, 2 * depth]),
        count: rng.u32(1..=depth + 12),
    };
    match role {
        Role::Ordinary => ordinary,
        Role::Bulk => {
            FlowPlan { verb: Verb::Write, len: 3 << 19, depth: 2, count: u32::MAX, ..ordinary }
        }
        Role::OutOfReceives => FlowPlan { verb: Verb::Send, count: 2, ..ordinary },
    }
}
