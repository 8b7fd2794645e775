//! Time, and the codes by which QPs state it.

use std::time::{Duration, Instant};

/// Passed in place of the time, so that a request which starts no timer need not read it.
pub trait Clock {
    fn now(&self) -> Instant;
}

/// A time that has been read already.
impl Clock for Instant {
    fn now(&self) -> Instant {
        *self
    }
}

/// Mellanox NICs raise a shorter timeout to 268 ms, so programs that ask for one work there.
const SHORTEST_ACK_TIMEOUT: u8 = 16;

/// How long a requester waits for an answer. Code 0 means forever.
pub fn ack_timeout(code: u8) -> Option<Duration> {
    (code != 0).then(|| Duration::from_nanos(4096 << (code & 31).max(SHORTEST_ACK_TIMEOUT)))
}

/// How long a requester waits after an RNR NAK: 10 µs times 1, 2, 3, 4, 6, 8, 12 and so on,
/// where code 0 stands for 32.
pub(crate) fn rnr_delay(code: u8) -> Duration {
    let units = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        code => u64::from(2 + code % 2) << (code / 2 - 1),
    };
    Duration::from_micros(10 * units)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_give_the_times_of_the_specification() {
        let micros = [0, 1, 2, 3, 5, 12, 13, 30, 31].map(|code| rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 60, 640, 960, 327_680, 491_520]);
        assert_eq!(ack_timeout(0), None);
        assert_eq!(
            [1, 14, 16, 17].map(|code| ack_timeout(code).unwrap().as_millis()),
            [268, 268, 268, 536]
        );
    }
}
