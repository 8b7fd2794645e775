//! The numbers of a process's objects, which also limit how many there are.

use std::collections::VecDeque;
use std::sync::Arc;

use control::records::{Kind, Label};
use queue::Key;
use shm::Grants;
use wire::Qpn;

use crate::engine::Engine;
use crate::records::Record;
use crate::{Device, Error, Limit, Result, faults, lock};

/// A freed number rests behind this many others, so that a stale key or QPN misses.
const RESTING: usize = 1024;

/// How many objects of a kind a process can have, on all its devices together.
pub const fn limit(kind: Kind) -> u32 {
    match kind {
        Kind::Pd => Grants::PDS as u32 - 1,
        Kind::Mr => Key::WINDOWS - 1,
        Kind::Mw => Key::PLACES - Key::WINDOWS - 1,
        // The last number of the last slot is the multicast QPN.
        Kind::Qp => Qpn::PER_SLOT as u32 - 1,
        Kind::Context | Kind::Cq | Kind::Srq | Kind::Channel | Kind::CmChannel => 1 << 16,
        Kind::Dm | Kind::Td | Kind::Xrcd => 1 << 12,
        Kind::Ah | Kind::CmId => 1 << 20,
    }
}

/// An object that messages can name.
pub trait Labelled {
    fn label(&self) -> Label;
}

macro_rules! labelled {
    ($($type:ident)+) => {$(
        impl Labelled for crate::$type {
            fn label(&self) -> Label {
                self.number().record.label
            }
        }
    )+};
}

labelled!(Ah Channel Cq Dm Mr Mw Pd Qp Srq Td Xrcd);

#[derive(Default)]
pub(crate) struct Numbers {
    highest: u32,
    freed: VecDeque<u32>,
}

impl Numbers {
    /// An allocation that fails ends the process, so a create first makes sure of what it and its
    /// destroy will take. Only the queues are larger, and they can fail by themselves.
    fn check_memory(&mut self) -> Result<(), queue::Error> {
        const HEADROOM: usize = 48 << 10;

        self.freed.try_reserve(self.highest as usize + 1 - self.freed.len())?;
        let mut spare = Vec::<u8>::new();
        spare.try_reserve_exact(HEADROOM)?;
        std::hint::black_box(spare);
        Ok(())
    }

    fn take(&mut self, limit: u32) -> Option<u32> {
        if self.freed.len() > RESTING || self.highest == limit {
            return self.freed.pop_front();
        }
        self.highest += 1;
        Some(self.highest)
    }
}

/// An object's number, from 1 to the limit of its kind, and its record. There is no way to have
/// one without the other, and dropping it frees both.
pub(crate) struct Number {
    pub engine: Arc<Engine>,
    pub record: Arc<Record>,
    value: u32,
}

impl Number {
    /// `context` is the number of the context that the object is in.
    pub fn new(
        engine: &Arc<Engine>,
        kind: Kind,
        device: Option<&Device>,
        context: Option<u32>,
    ) -> Result<Self> {
        let numbers = &engine.numbers[kind as usize];
        let mut free = lock(numbers);
        free.check_memory()?;
        let alive = free.highest - free.freed.len() as u32;
        Limit::on(kind).map_or(Ok(()), |limit| faults::check(limit, alive + 1))?;
        let value = free.take(limit(kind)).ok_or(Error::TooMany(kind))?;
        drop(free);
        let id = if kind == Kind::Qp { engine.qpn(value).get() } else { value };
        let label = Label { kind, id: id.into() };
        let record = Record::new(engine, label, device.map(Device::name), context)
            .inspect_err(|_| lock(numbers).freed.push_back(value))?;
        Ok(Self { engine: engine.clone(), record: record.into(), value })
    }

    pub fn get(&self) -> u32 {
        self.value
    }

    /// Refuses to let the object go while any but its own handle holds `shared`.
    pub fn check_unused<T>(&self, shared: &Arc<T>) -> Result<()> {
        if Arc::strong_count(shared) == 1 { Ok(()) } else { Err(self.busy()) }
    }

    /// Names the object's users.
    pub fn busy(&self) -> Error {
        let (object, records) = (self.record.label, self.engine.own_records());
        let users = records.objects.iter().filter(|other| other.uses().any(|used| used == object));
        Error::Busy { users: users.map(|user| user.label).collect() }
    }
}

impl Drop for Number {
    fn drop(&mut self) {
        lock(&self.engine.numbers[self.record.label.kind as usize]).freed.push_back(self.value);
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
