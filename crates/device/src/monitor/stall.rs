//! Which request of a process the `stall` kind of chaos holds, and for how long.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use queue::{Attributes, Operation, SendFlags, SendWqe};

/// Longer than the second that programs like to allow a request.
const MICROSECONDS: Range<u64> = 1_050_000..1_100_000;
/// In a process with more than so many QPs, a SEND up to this long is taken for part of a handshake.
/// Most seeds pass over those. Handshakes follow each other, so the processes' stalls would add up,
/// and none would be left for the transfers that have deadlines.
const FEW_QPS: u32 = 2;
const LONGEST_HANDSHAKE: u32 = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Target {
    RdAtomic,
    Data,
    DataOrHandshake,
    Any,
}

pub(super) struct Stall {
    target: Target,
    /// How many of the target's requests come before the stall. `None` once it has been taken.
    to_pass: Option<u32>,
    length: Duration,
}

impl Stall {
    /// Any three seeds in a row have all the targets, and 18 have all the places and lengths.
    pub fn new(seed: u64, mut random: Rng) -> Self {
        let round = seed / 3 % 6;
        let target = match seed % 3 {
            0 => Target::Any,
            1 => Target::RdAtomic,
            _ if round == 4 => Target::DataOrHandshake,
            _ => Target::Data,
        };
        // Every other round lets a warm-up pass.
        let to_pass = match round {
            _ if target == Target::Any => 0..64,
            1 => 1..5,
            3 => 10..20,
            5 => 20..128,
            _ => 0..1,
        };
        // A late READ overwrites its buffer's next owner, so it always gets the whole length.
        let is_long_round = matches!(round, 2 | 3);
        let divisor = match (target, is_long_round) {
            (Target::RdAtomic, _) => 1,
            (Target::Any, true) => 4,
            (Target::Any, false) => 8,
            (_, true) => 1,
            (_, false) => 2,
        };
        let length = Duration::from_micros(random.u64(MICROSECONDS)) / divisor;
        Self { target, to_pass: Some(random.u32(to_pass)), length }
    }

    /// How long to hold this request, if it is the one.
    pub fn choose(
        &mut self,
        send: &SendWqe,
        attributes: &Attributes,
        count_qps: impl Fn() -> u32,
    ) -> Option<Duration> {
        let to_pass = self.to_pass.filter(|_| self.target.includes(send, count_qps))?;
        self.to_pass = to_pass.checked_sub(1);
        (to_pass == 0).then(|| self.length.min(longest_success(attributes)))
    }
}

impl Target {
    fn includes(self, send: &SendWqe, count_qps: impl Fn() -> u32) -> bool {
        let has_data = send.len > 8 && !send.flags.contains(SendFlags::INLINE);
        let is_short_send =
            matches!(send.operation, Operation::Send { .. }) && send.len <= LONGEST_HANDSHAKE;
        match self {
            Self::Any => true,
            Self::RdAtomic => send.operation.is_rd_atomic(),
            Self::Data if is_short_send && count_qps() > FEW_QPS => false,
            Self::Data | Self::DataOrHandshake => has_data && !send.operation.is_rd_atomic(),
        }
    }
}

/// How long a request may take on a NIC and still succeed: until just before its last try times out.
fn longest_success(attributes: &Attributes) -> Duration {
    let tries = u32::from(attributes.retry_count) + 1;
    transport::ack_timeout(attributes.timeout).map_or(Duration::MAX, |it| it * tries - it / 8)
}
