//! The choices of `--chaos`: whether a kind takes an opportunity, and for how long.

use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use control::{ChaosKind, ChaosKinds};
use fastrand::Rng;
use queue::{Attributes, SendWqe};

use super::stall::Stall;
use crate::lock;

/// A kind takes its first so many opportunities at the seed's full rate. After that the rate falls
/// in step with their count, so that a long run loses little time.
const AT_FULL_RATE: u64 = 64;
const RAREST: u64 = 512;
/// After so many opportunities most delays are shorter. One in so many is not, for peers that are slow.
const AT_FULL_LENGTH: u64 = 16;
const LATER_AT_FULL_LENGTH: u64 = 6;

/// Each kind has its own, so that leaving one out does not change the choices of the others.
struct Draws {
    random: Rng,
    opportunities: u64,
    /// How many datagrams have been lost, and at which opportunity the last was.
    taken: u32,
    last_taken: Option<u64>,
}

pub(crate) struct Chaos {
    kinds: ChaosKinds,
    /// At full rate, one in so many opportunities is taken. Any three seeds in a row have all the rates.
    one_in: u64,
    draws: Vec<Mutex<Draws>>,
    stall: Mutex<Stall>,
}

impl Chaos {
    pub fn new(kinds: ChaosKinds, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let draws = |_| {
            Mutex::new(Draws {
                random: random.fork(),
                opportunities: 0,
                taken: 0,
                last_taken: None,
            })
        };
        Self {
            kinds,
            one_in: [8, 1, 2][(seed % 3) as usize],
            draws: ChaosKind::ALL.iter().map(draws).collect(),
            stall: Mutex::new(Stall::new(seed, random)),
        }
    }

    #[inline]
    pub fn has(&self, kind: ChaosKind) -> bool {
        self.kinds.contains(kind)
    }

    pub fn is_on(&self) -> bool {
        self.kinds != ChaosKinds::NONE
    }

    fn with_draws<T>(
        &self,
        kind: ChaosKind,
        draw: impl FnOnce(&mut Draws) -> Option<T>,
    ) -> Option<T> {
        self.has(kind).then(|| {
            let draws = &mut *lock(&self.draws[kind as usize]);
            draws.opportunities += 1;
            draw(draws)
        })?
    }

    /// If `kind` takes this opportunity, how long it lasts.
    pub fn choose(&self, kind: ChaosKind) -> Option<Duration> {
        self.with_draws(kind, |Draws { random, opportunities, .. }| {
            let one_in = (self.one_in * opportunities.div_ceil(AT_FULL_RATE)).min(RAREST);
            let is_full_length =
                *opportunities <= AT_FULL_LENGTH || random.u64(..LATER_AT_FULL_LENGTH) == 0;
            let range = microseconds(kind, is_full_length);
            (random.u64(..one_in) == 0).then(|| Duration::from_micros(random.u64(range)))
        })
    }

    /// The first two losses each halve the rate, because programs double their timeouts when losses
    /// come close together.
    pub fn loses_datagram(&self) -> bool {
        let lose = |Draws { random, opportunities, taken, last_taken }: &mut Draws| {
            let rarity = opportunities.div_ceil(AT_FULL_RATE).max(1 << (*taken).min(2));
            let one_in = 4 * (self.one_in * rarity).min(RAREST);
            let is_first = *opportunities == 1 && self.one_in == 1;
            let follows_loss = *last_taken == Some(*opportunities - 1);
            (!follows_loss && (is_first || random.u64(..one_in) == 0))
                .then(|| (*taken, *last_taken) = (*taken + 1, Some(*opportunities)))
        };
        self.with_draws(ChaosKind::DatagramLoss, lose).is_some()
    }

    /// How long to hold this request, if it is the one of its process that stalls.
    pub fn stall(
        &self,
        send: &SendWqe,
        attributes: &Attributes,
        count_qps: impl Fn() -> u32,
    ) -> Option<Duration> {
        self.has(ChaosKind::Stall).then(|| lock(&self.stall).choose(send, attributes, count_qps))?
    }
}

fn microseconds(kind: ChaosKind, is_full_length: bool) -> Range<u64> {
    let unit = if is_full_length { 500 } else { 125 };
    match kind {
        // Another core need only look at the memory, or be given this one.
        ChaosKind::Atomics | ChaosKind::Pieces | ChaosKind::RelaxedOrder => 50..200,
        // Longer than `late` can hold the request that is to overtake.
        ChaosKind::QpOrder | ChaosKind::ReplyFirst | ChaosKind::CmTiming => 6 * unit..12 * unit,
        // Another process must wake up and act.
        _ => unit..6 * unit,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choices(kinds: ChaosKinds, seed: u64) -> Vec<Option<Duration>> {
        let chaos = Chaos::new(kinds, seed);
        (0..100_000)
            .map(|_| (chaos.choose(ChaosKind::Bursts), chaos.choose(ChaosKind::Late)).1)
            .collect()
    }

    #[test]
    fn a_seed_repeats_a_kinds_choices_whatever_other_kinds_there_are() {
        let alone = ChaosKinds::NONE.with(ChaosKind::Late);
        assert_eq!(choices(alone, 5), choices(ChaosKinds::ALL, 5));
        assert_ne!(choices(alone, 5), choices(alone, 8));
        assert!(choices(ChaosKinds::ALL.without(ChaosKind::Late), 5).iter().all(Option::is_none));
    }

    #[test]
    fn choices_grow_rare_but_never_end() {
        let all = choices(ChaosKinds::ALL, 1);
        assert!(all[..64].iter().all(Option::is_some));
        assert!((50..200).contains(&all[50_000..].iter().flatten().count()));
        let longest = all[50_000..].iter().flatten().max();
        assert!(longest > Some(&Duration::from_millis(2)), "{longest:?}");
    }

    #[test]
    fn losses_grow_rare_but_never_end_or_follow_each_other() {
        for seed in 1..=30 {
            let chaos = Chaos::new(ChaosKinds::ALL, seed);
            let lost: Vec<_> = (0..100_000).filter(|_| chaos.loses_datagram()).collect();
            assert!(lost.iter().filter(|at| **at < 64).count() < 11, "{lost:?}");
            assert!((10..50).contains(&lost.iter().filter(|at| **at >= 50_000).count()));
            assert!(lost.windows(2).all(|pair| pair[1] > pair[0] + 1));
        }
    }
}
