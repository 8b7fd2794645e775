//! A process's own thread: its objects, and how it polls.

use std::time::Duration;

use device::{Channel, Context, Cookie, Cq, CqSetup, Extent, Mr, Pd};
use queue::{Access, Address, Arm, Completion, Span};
use wire::Gid;

use super::scenario::{PollPattern, ProcessPlan};

/// Short enough to count as spinning, and long enough to keep the simulation quick.
const BETWEEN_SPINS: Duration = Duration::from_micros(3);
const SPINS_BEFORE_NAP: u32 = 800;
const NAP: Duration = Duration::from_millis(1);

pub struct Resources {
    pub memory: Mr,
    pub cq: Cq,
    channel: Channel,
    pub pd: Pd,
    pub gid: Gid,
}

impl Resources {
    pub fn new(context: &Context, entries: u32) -> Self {
        let (pd, channel) = (Pd::new(context).unwrap(), Channel::new(context).unwrap());
        let setup = CqSetup { entries, channel: Some(&channel), ..CqSetup::default() };
        let cq = Cq::new(context, setup, Cookie(1)).unwrap();
        // The watch on pinned pages belongs to the real process, which all of ours share.
        #[expect(unsafe_code)]
        // SAFETY: requests name only the flows' buffers, which are atomic and outlive their QPs.
        let everything = Extent { memory: unsafe { Span::new(Address(0), u64::MAX) }, iova: 0 };
        let access = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE;
        let memory =
            Mr::new(&pd, everything, access | Access::ON_DEMAND | Access::RELAXED_ORDERING)
                .unwrap();
        Self { memory, cq, channel, pd, gid: context.device().gid(0).unwrap().unwrap() }
    }
}

pub struct Application {
    pub resources: Resources,
    poll_pattern: PollPattern,
    poll_batch: usize,
    empty_polls: u32,
    is_armed: bool,
}

impl Application {
    pub fn new(resources: Resources, plan: &ProcessPlan) -> Self {
        let ProcessPlan { poll_pattern, poll_batch, .. } = *plan;
        Self { resources, poll_pattern, poll_batch, empty_polls: 0, is_armed: false }
    }

    /// Polls once. Returns how long it is until the next poll, or `None` if that needs an event.
    pub fn poll(&mut self, found: &mut Vec<Completion>) -> Option<Duration> {
        let count = self.resources.cq.poll(self.poll_batch, |_, it, _| found.push(*it));
        self.empty_polls = if count == 0 { self.empty_polls + 1 } else { 0 };
        match self.poll_pattern {
            PollPattern::Spins if self.empty_polls > SPINS_BEFORE_NAP => Some(NAP),
            PollPattern::Spins if count == 0 => Some(BETWEEN_SPINS),
            PollPattern::PollsEvery(period) if count < self.poll_batch => Some(period),
            PollPattern::WaitsForEvents if count == 0 && self.is_armed => None,
            PollPattern::WaitsForEvents if count == 0 => {
                self.resources.cq.arm(Arm::Any);
                self.is_armed = true;
                Some(Duration::ZERO)
            }
            _ => Some(Duration::ZERO),
        }
    }

    pub fn take_event(&mut self) -> bool {
        let has_event = self.resources.channel.fetch().is_some();
        if has_event {
            self.resources.cq.acknowledge(1);
            self.is_armed = false;
        }
        has_event
    }
}
