//! The records that objects and GID references own, and what is reported from them.

use std::cell::Cell;
use std::sync::{Mutex, OnceLock};

use control::records::{self, Detail, Entry, Hold, Label, Object, Origin, Snapshot};
use control::{Finding, GidEntry};

use crate::engine::Engine;
use crate::numbers::Number;
use crate::report::say_each;
use crate::{Result, lock, say};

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
    written: Mutex<(Entry, Object)>,
    trace: OnceLock<Entry>,
}

impl Record {
    pub fn new(
        engine: &Engine,
        label: Label,
        device: Option<&str>,
        context: Option<u32>,
    ) -> Result<Self> {
        let device = device.map(|name| engine.ledger.device(name)).transpose()?;
        let (origin, detail, also_uses) = (ORIGIN.get(), Detail::None, Vec::new());
        let object = Object { label, origin, device, context, detail, also_uses };
        let entry = engine.ledger.add(&records::Record::Object(object.clone()))?;
        let record = Self { label, written: Mutex::new((entry, object)), trace: OnceLock::new() };
        if ORIGIN.get() == Origin::Application {
            record.trace(engine)?;
        }
        Ok(record)
    }

    /// Notes the application's call as the one that has created the object.
    pub fn trace(&self, engine: &Engine) -> Result<()> {
        if engine.is_tracing() {
            let _ = self.trace.set(engine.ledger.trace(self.label)?);
        }
        Ok(())
    }

    pub fn amend(&self, change: impl FnOnce(&mut Object)) {
        let (entry, object) = &mut *lock(&self.written);
        change(object);
        entry.rewrite(&records::Record::Object(object.clone()));
    }

    pub fn uses(&self, other: &Number) {
        self.amend(|object| object.also_uses.push(other.record.label));
    }

    pub fn describe(&self, detail: Detail) {
        self.amend(|object| object.detail = detail);
    }
}

/// A reference to an entry of a GID table. If the address is deleted, no other takes its slot
/// until every one of these in every process has been dropped. Making one costs no message.
pub(crate) struct GidRef {
    pub entry: GidEntry,
    _record: Entry,
}

impl GidRef {
    /// One that outlives the object that `holder` names is reported as a leak.
    pub fn new(engine: &Engine, device: &str, entry: GidEntry, holder: Label) -> Result<Self> {
        let hold = Hold { device: engine.ledger.device(device)?, entry, holder };
        Ok(Self { entry, _record: engine.ledger.add(&records::Record::Hold(hold))? })
    }
}

impl Engine {
    fn is_tracing(&self) -> bool {
        self.audited && self.settings.backtrace
    }

    pub(crate) fn own_records(&self) -> Snapshot {
        Snapshot::take(&self.ledger).unwrap_or_else(|error| {
            say(format_args!("cannot read this process's records: {error}"));
            Snapshot::default()
        })
    }

    /// Names each of the application's objects in a context that is about to be closed.
    pub(crate) fn report_leaks(&self, context: u32) {
        let is_inside = |object: &Object| object.context == Some(context);
        self.report(&self.own_records().leaks(&self.owner, "ibv_close_device", is_inside));
    }

    /// Names each holder of a GID of an interface whose device has gone.
    pub(crate) fn report_holds(&self, is_gone: impl Fn(u32) -> bool) {
        let (records, owner) = (self.own_records(), &self.owner);
        for hold in records.holds.iter().filter(|hold| is_gone(hold.entry.interface)) {
            let device = records.device(Some(hold.device)).cloned().unwrap_or_default();
            say(format_args!("{device} is gone, and {owner} still has {hold}"));
        }
    }

    /// Prints findings, and passes them to the run if that wants them. May wait for the broker.
    fn report(&self, findings: &[Finding]) {
        // Only the run can turn a stack into lines of source.
        say_each(findings.iter().filter(|it| it.stack.is_empty()).map(|it| &it.message));
        if self.audited
            && let Err(error) = self.client.report(findings)
        {
            say(format_args!("the run's report lacks {} findings: {error}", findings.len()));
        }
    }
}
