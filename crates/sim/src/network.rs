//! One direction of a network that loses, delays, repeats and damages packets.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use crate::pick;

/// The time that a byte takes at the narrowest point, and how long the queue there can be.
const NANOS_PER_BYTE: u32 = 1;
const BUFFERS: [Duration; 3] =
    [Duration::from_micros(40), Duration::from_micros(400), Duration::MAX];

#[derive(Clone, Debug)]
pub struct Network {
    loss: f32,
    /// The chance that a burst of losses begins, and how many it has left.
    burst: (f32, u32),
    duplication: f32,
    corruption: f32,
    latency: Duration,
    /// The chance that a packet is held up, so that others overtake it.
    reordering: f32,
    buffer: Duration,
    busy_until: Duration,
    pub partition: Range<Duration>,
}

impl Network {
    /// No packet is under way for longer, once the queue has emptied.
    pub const LONGEST_DELAY: Duration = Duration::from_millis(200);

    pub fn random(rng: &mut Rng) -> Self {
        Self {
            loss: pick(rng, &[0.0, 0.0, 0.01, 0.1, 0.2]),
            burst: (pick(rng, &[0.0, 0.0, 0.003]), 0),
            duplication: pick(rng, &[0.0, 0.02, 0.2]),
            corruption: pick(rng, &[0.0, 0.02]),
            reordering: pick(rng, &[0.0, 0.0, 0.01, 0.1]),
            latency: Duration::from_micros(1 << rng.u32(..14)),
            buffer: pick(rng, &BUFFERS),
            busy_until: Duration::ZERO,
            partition: Duration::ZERO..Duration::ZERO,
        }
    }

    /// The copies of a packet that arrive, each with its time.
    pub fn carry(
        &mut self,
        rng: &mut Rng,
        now: Duration,
        mut packet: Vec<u8>,
    ) -> Vec<(Duration, Vec<u8>)> {
        if self.burst.1 == 0 && rng.f32() < self.burst.0 {
            self.burst.1 = rng.u32(2..12);
        }
        let in_burst = self.burst.1 > 0;
        self.burst.1 -= u32::from(in_burst);
        let overflows = self.busy_until.saturating_sub(now) > self.buffer;
        if in_burst || overflows || self.partition.contains(&now) || rng.f32() < self.loss {
            return Vec::new();
        }
        if rng.f32() < self.corruption {
            // One bit, since over IPv4 a check of 16 bits is sure to find only that.
            let at = rng.usize(..packet.len());
            packet[at] ^= 1 << rng.u32(..8);
        }
        self.busy_until =
            self.busy_until.max(now) + Duration::from_nanos(packet.len() as u64) * NANOS_PER_BYTE;
        let copies = 1 + usize::from(rng.f32() < self.duplication);
        let arrival = |_| {
            let held = if rng.f32() < self.reordering { 1 << rng.u32(..16) } else { 0 };
            (self.busy_until + self.latency + Duration::from_micros(held), packet.clone())
        };
        (0..copies).map(arrival).collect()
    }
}
