//! Fuzz targets for all that softverbs reads from others. `scripts/fuzz` runs them.

#![deny(unsafe_code)]

mod connections;
mod packets;
mod ring;

use std::fmt::Debug;

use control::FaultSpec;
use control::protocol::{FromBroker, ToBroker, Version};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::connections::cm;
pub use self::packets::packets;
pub use self::ring::ring;

/// What a parser accepts, the next must too: the broker passes messages on.
pub fn broker(input: &[u8]) {
    fn survives<T: DeserializeOwned + Serialize + Debug>(input: &[u8]) {
        let Ok(message) = postcard::from_bytes::<T>(input) else { return };
        let again: T = postcard::from_bytes(&postcard::to_stdvec(&message).unwrap()).unwrap();
        assert_eq!(format!("{again:?}"), format!("{message:?}"));
    }

    survives::<Version>(input);
    survives::<ToBroker>(input);
    survives::<FromBroker>(input);
}

/// A fault travels as its text.
pub fn faults(input: &[u8]) {
    if let Ok(spec) = String::from_utf8_lossy(input).parse::<FaultSpec>() {
        assert_eq!(spec.to_string().parse(), Ok(spec));
    }
}

/// The fuzzer's bytes, followed by zeros.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take(&mut self, most: usize) -> &'a [u8] {
        self.0.split_off(..most.min(self.0.len())).unwrap()
    }

    fn array<const N: usize>(&mut self) -> [u8; N] {
        let mut bytes = self.take(N).iter().copied();
        std::array::from_fn(|_| bytes.next().unwrap_or(0))
    }

    fn byte(&mut self) -> u8 {
        self.array::<1>()[0]
    }

    fn next_step(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }
}

#[test]
fn every_target_takes_seeded_noise() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        // Small numbers get further.
        let byte = |_| random.u8(..) >> random.u8(..8);
        let input: Vec<_> = (0..400).map(byte).collect();
        [packets, cm, broker, faults, ring].iter().for_each(|target| target(&input));
    }
}
