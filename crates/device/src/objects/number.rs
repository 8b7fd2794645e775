//! What every object has: a number, and a record for `softverbs res`.

use std::sync::Arc;

use control::records::{Kind, Label};

use super::Device;
use crate::diag::Record;
use crate::engine::Engine;
use crate::{Error, Result};

/// An object that messages can name.
pub trait Labelled {
    fn label(&self) -> Label;
}

macro_rules! labelled {
    ($($type:ident)+) => {$(
        impl Labelled for super::$type {
            fn label(&self) -> Label {
                self.number().record.label
            }
        }
    )+};
}

labelled!(Ah Channel Cq Dm Mr Mw Pd Qp Srq Td Xrcd);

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
        let value = engine.numbers.take(kind)?;
        let id = if kind == Kind::Qp { engine.numbers.qpn(value).get() } else { value };
        let label = Label { kind, id: id.into() };
        let record =
            Record::new(&engine.services.reporter, label, device.map(Device::name), context)
                .inspect_err(|_| engine.numbers.give_back(kind, value))?;
        let number = Self { engine: engine.clone(), record: record.into(), value };
        check_headroom().map(|()| number)
    }

    pub fn get(&self) -> u32 {
        self.value
    }

    /// Records that this object keeps another busy.
    pub fn uses(&self, other: &Self) {
        self.record.uses(&other.record);
    }

    /// Refuses to let the object go while any but its own handle holds `shared`.
    pub fn check_unused<T>(&self, shared: &Arc<T>) -> Result<()> {
        if Arc::strong_count(shared) == 1 { Ok(()) } else { Err(self.busy()) }
    }

    /// Names the object's users.
    pub fn busy(&self) -> Error {
        let (object, records) = (self.record.label, self.engine.services.reporter.own_records());
        let users = records.objects.iter().filter(|other| other.uses().any(|used| used == object));
        Error::Busy { users: users.map(|user| user.label).collect() }
    }
}

/// Refuses to begin or finish an object if the allocations so far have left too little memory.
pub(crate) fn check_headroom() -> Result<()> {
    Ok(os::reserve::has_headroom().then_some(()).ok_or(queue::Error::OutOfMemory)?)
}

impl Drop for Number {
    fn drop(&mut self) {
        self.engine.numbers.give_back(self.record.label.kind, self.value);
    }
}
