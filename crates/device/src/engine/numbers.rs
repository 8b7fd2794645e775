//! The numbers of a process's objects, which also limit how many there are.

use std::collections::VecDeque;
use std::sync::Mutex;

use control::records::Kind;
use memory::RegionTable;
use queue::Key;
use wire::{Qpn, Slot};

use crate::inject::faults;
use crate::{Error, Limit, Result, lock};

/// A freed number is reused only after this many others, so that a stale key or QPN finds nothing.
const FREED_BEFORE_REUSE: usize = 1024;

/// How many objects of a kind a process can have, on all its devices together.
pub const fn limit(kind: Kind) -> u32 {
    match kind {
        Kind::Pd => RegionTable::PDS as u32 - 1,
        Kind::Mr => Key::WINDOWS - 1,
        Kind::Mw => Key::PLACES - Key::WINDOWS - 1,
        // The last number of the last slot is the multicast QPN.
        Kind::Qp => Qpn::PER_SLOT as u32 - 1,
        Kind::Context | Kind::Cq | Kind::Srq | Kind::Channel | Kind::CmChannel => 1 << 16,
        Kind::Dm | Kind::Td | Kind::Xrcd => 1 << 12,
        Kind::Ah | Kind::CmId => 1 << 20,
    }
}

#[derive(Default)]
struct Pool {
    highest: u32,
    freed: VecDeque<u32>,
}

impl Pool {
    /// Giving a number back must need no memory.
    fn make_room_for_one(&mut self) -> Result<(), queue::Error> {
        Ok(self.freed.try_reserve(self.alive() as usize + 1)?)
    }

    fn alive(&self) -> u32 {
        self.highest - self.freed.len() as u32
    }

    fn take(&mut self, limit: u32) -> Option<u32> {
        if self.freed.len() > FREED_BEFORE_REUSE || self.highest == limit {
            return self.freed.pop_front();
        }
        self.highest += 1;
        Some(self.highest)
    }
}

pub(crate) struct Numbers {
    pub slot: Slot,
    by_kind: [Mutex<Pool>; Kind::ALL.len()],
    random: Mutex<fastrand::Rng>,
    /// Random, so that the next process in this slot does not use the same QPNs.
    first_qp_index: u32,
    /// Under chaos, the next QP gets the number that was freed last.
    reuses_qpns: bool,
}

impl Numbers {
    pub(super) fn new(slot: Slot, mut random: fastrand::Rng, reuses_qpns: bool) -> Self {
        let first_qp_index = random.u32(..limit(Kind::Qp));
        Self {
            slot,
            by_kind: Default::default(),
            random: random.into(),
            first_qp_index,
            reuses_qpns,
        }
    }

    /// A number from 1 to the limit of its kind.
    pub fn take(&self, kind: Kind) -> Result<u32> {
        let (mut pool, most) = (lock(&self.by_kind[kind as usize]), limit(kind));
        pool.make_room_for_one()?;

        Limit::on(kind).map_or(Ok(()), |limit| faults::check(limit, pool.alive() + 1))?;
        let reused =
            (self.reuses_qpns && kind == Kind::Qp).then(|| pool.freed.pop_back()).flatten();
        reused.or_else(|| pool.take(most)).ok_or(Error::TooMany { kind, most })
    }

    pub fn alive(&self, kind: Kind) -> u32 {
        lock(&self.by_kind[kind as usize]).alive()
    }

    pub fn give_back(&self, kind: Kind, number: u32) {
        lock(&self.by_kind[kind as usize]).freed.push_back(number);
    }

    pub fn qpn(&self, number: u32) -> Qpn {
        Qpn::in_slot(self.slot, ((self.first_qp_index + number) % limit(Kind::Qp)) as usize)
    }

    pub fn random(&self) -> u32 {
        lock(&self.random).u32(..)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_reused_at_once_only_if_no_other_is_left() {
        let mut numbers = Pool::default();
        assert_eq!(numbers.take(2), Some(1));
        numbers.freed.push_back(1);
        assert_eq!([(); 3].map(|()| numbers.take(2)), [Some(2), Some(1), None]);
    }
}
