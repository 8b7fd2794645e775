//! Estimating how long a remote host takes to answer.

use std::time::{Duration, Instant};

const FIRST_PROBE_DELAY: Duration = Duration::from_millis(20);
/// A peer may delay an acknowledgement for about this long.
const SHORTEST_PROBE_DELAY: Duration = Duration::from_millis(1);
const LONGEST_PROBE_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) enum RoundTrip {
    /// With the probe delay to use meanwhile, and when that was last doubled.
    Unknown(Duration, Option<Instant>),
    Measured {
        mean: Duration,
        variation: Duration,
    },
}

impl Default for RoundTrip {
    fn default() -> Self {
        Self::Unknown(FIRST_PROBE_DELAY, None)
    }
}

impl RoundTrip {
    /// The weights are those of TCP (RFC 6298).
    pub fn add_sample(&mut self, sample: Duration) {
        *self = match *self {
            Self::Unknown(..) => Self::Measured { mean: sample, variation: sample / 2 },
            Self::Measured { mean, variation } => Self::Measured {
                mean: (mean * 7 + sample) / 8,
                variation: (variation * 3 + mean.abs_diff(sample)) / 4,
            },
        };
    }

    pub fn mean(&self) -> Duration {
        match *self {
            Self::Unknown(..) => SHORTEST_PROBE_DELAY,
            Self::Measured { mean, .. } => mean,
        }
    }

    /// For an answer that came only after a probe. Returns whether that shows a loss. Without an
    /// estimate it may as well be a long way, so the next packet is given more time.
    pub fn on_late_answer(&mut self, now: Instant) -> bool {
        let Self::Unknown(delay, doubled_at) = self else { return true };
        // The late answers of many QPs at once are one piece of news.
        if doubled_at.is_none_or(|then| now - then >= *delay) {
            (*delay, *doubled_at) = (LONGEST_PROBE_DELAY.min(*delay * 2), Some(now));
        }
        false
    }

    /// How long silence is normal, after so many probes in vain.
    pub fn probe_delay(&self, probes: u32) -> Duration {
        let delay = match *self {
            Self::Unknown(delay, _) => delay,
            Self::Measured { mean, variation } => mean + mean.max(variation * 4),
        };
        let delay = delay.max(SHORTEST_PROBE_DELAY);
        delay.max(delay.saturating_mul(1 << probes.min(10)).min(LONGEST_PROBE_DELAY))
    }
}
