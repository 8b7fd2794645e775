//! The numbers of a process's objects, which also limit how many there are.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use shm::Grants;
use wire::Qpn;

use crate::engine::Engine;
use crate::{Error, Result, lock};

/// A freed number rests behind this many others, so that a stale key or QPN misses.
const RESTING: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pd,
    Mr,
    Cq,
    Qp,
    Srq,
    Ah,
    Channel,
}

impl Kind {
    pub(crate) const COUNT: usize = Self::Channel as usize + 1;

    /// How many a process can have, on all its devices together.
    pub const fn limit(self) -> u32 {
        match self {
            Self::Pd => Grants::PDS as u32 - 1,
            Self::Mr => Grants::REGIONS as u32 - 1,
            // The last number of the last slot is the multicast QPN.
            Self::Qp => Qpn::PER_SLOT as u32 - 1,
            Self::Cq | Self::Srq | Self::Channel => 1 << 16,
            Self::Ah => 1 << 20,
        }
    }

    /// Refuses to let an object go while any but its own handle holds `shared`.
    pub(crate) fn check_unused<T>(self, shared: &Arc<T>) -> Result<()> {
        match Arc::strong_count(shared) - 1 {
            0 => Ok(()),
            users => Err(Error::Busy { kind: self, users }),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Default)]
pub(crate) struct Numbers {
    highest: u32,
    freed: VecDeque<u32>,
}

impl Numbers {
    fn take(&mut self, limit: u32) -> Option<u32> {
        if self.freed.len() > RESTING || self.highest == limit {
            return self.freed.pop_front();
        }
        self.highest += 1;
        Some(self.highest)
    }
}

/// An object's number, from 1 to the limit of its kind. Dropping it frees it.
pub(crate) struct Number {
    pub engine: Arc<Engine>,
    kind: Kind,
    value: u32,
}

impl Number {
    pub fn new(engine: &Arc<Engine>, kind: Kind) -> Result<Self> {
        let value = lock(&engine.numbers[kind as usize]).take(kind.limit());
        Ok(Self { value: value.ok_or(Error::TooMany(kind))?, engine: engine.clone(), kind })
    }

    pub fn get(&self) -> u32 {
        self.value
    }
}

impl Drop for Number {
    fn drop(&mut self) {
        lock(&self.engine.numbers[self.kind as usize]).freed.push_back(self.value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_rests_unless_no_other_is_left() {
        let mut numbers = Numbers::default();
        assert_eq!(numbers.take(2), Some(1));
        numbers.freed.push_back(1);
        assert_eq!([(); 3].map(|()| numbers.take(2)), [Some(2), Some(1), None]);
    }
}
