//! The records that objects and GID references own.

use std::cell::Cell;
use std::sync::{Mutex, OnceLock};

use control::GidEntry;
use control::records::{self, Detail, Entry, Hold, Label, Object, Origin};

use super::Reporter;
use crate::{Result, lock};

thread_local! {
    static ORIGIN: Cell<Origin> = const { Cell::new(Origin::Application) };
}

/// Calls `make`, whose objects are librdmacm's own and so are never reported as leaks.
pub fn for_library<T>(make: impl FnOnce() -> T) -> T {
    struct Restore(Origin);
    impl Drop for Restore {
        fn drop(&mut self) {
            ORIGIN.set(self.0);
        }
    }
    let _restore = Restore(ORIGIN.replace(Origin::Library));
    make()
}

/// An object's record, which goes when this is dropped.
pub(crate) struct Record {
    pub label: Label,
    entry: Mutex<Entry>,
    stack: OnceLock<Entry>,
}

impl Record {
    pub fn new(
        reporter: &Reporter,
        label: Label,
        device: Option<&str>,
        context: Option<u32>,
    ) -> Result<Self> {
        let device = device.map(|name| reporter.record_file.device(name)).transpose()?;
        let (origin, detail, also_uses) = (ORIGIN.get(), Detail::None, Vec::new());
        let object = Object { label, origin, device, context, detail, also_uses };
        let entry = reporter.record_file.add(&records::Record::Object(object))?;
        let record = Self { label, entry: entry.into(), stack: OnceLock::new() };
        if ORIGIN.get() == Origin::Application {
            record.note_stack(reporter)?;
        }
        Ok(record)
    }

    /// Notes the application's call as the one that has created the object.
    pub fn note_stack(&self, reporter: &Reporter) -> Result<()> {
        if reporter.takes_stacks {
            let _ = self.stack.set(reporter.record_file.trace(self.label)?);
        }
        Ok(())
    }

    pub fn amend(&self, change: impl FnOnce(&mut Object)) {
        lock(&self.entry).amend(|record| {
            if let records::Record::Object(object) = record {
                change(object);
            }
        });
    }

    pub fn uses(&self, other: &Self) {
        self.amend(|object| object.also_uses.push(other.label));
    }

    pub fn describe(&self, detail: Detail) {
        self.amend(|object| object.detail = detail);
    }
}

/// A reference to an entry of a GID table. If the address is deleted, no other takes its index
/// until every one of these in every process has been dropped. Making one costs no message.
pub(crate) struct GidRef {
    pub entry: GidEntry,
    _record: Entry,
}

impl GidRef {
    /// One that outlives the object that `holder` names is reported as a leak.
    pub fn new(reporter: &Reporter, device: &str, entry: GidEntry, holder: Label) -> Result<Self> {
        let hold = Hold { device: reporter.record_file.device(device)?, entry, holder };
        Ok(Self { entry, _record: reporter.record_file.add(&records::Record::Hold(hold))? })
    }
}
