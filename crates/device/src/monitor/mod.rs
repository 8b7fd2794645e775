//! What `--strict`, `--chaos` and `--trace` add to the data path. While any is on there are no
//! direct copies, so that no write to this process escapes them.

mod chaos;
mod checksum;
mod holds;
mod marks;
mod ownership;
mod single_thread;
mod stall;
mod trace;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

pub(crate) use chaos::Chaos;
use control::{ChaosKinds, Fault, FaultSpec, Settings};
pub(crate) use holds::{Held, Hold, Holds};
pub(crate) use marks::{Marks, ReceiveQueueId};
use os::sanitizer::Sanitizer;
pub(crate) use ownership::{Ownership, Posted, Poster, Released};
pub(crate) use single_thread::{Entered, SingleThread};
pub(crate) use trace::Trace;

use crate::diag::Reporter;

pub(crate) struct Monitors {
    pub chaos: Chaos,
    pub holds: Holds,
    pub ownership: Ownership,
    pub marks: Option<Marks>,
    pub trace: Option<Trace>,
    is_asked_for: bool,
    is_on: AtomicBool,
    /// The time of `--fault late` plus one, or 0 without it.
    late_nanoseconds: AtomicU64,
}

impl Monitors {
    pub fn new(settings: &Settings, reporter: &Arc<Reporter>) -> Self {
        let kinds = settings.chaos.unwrap_or_default();
        // A process that has outlived its run goes on without a trace.
        let trace =
            settings.trace.as_ref().and_then(|path| Trace::open(path, &reporter.owner).ok());
        let is_asked_for = settings.audited || kinds != ChaosKinds::NONE || trace.is_some();
        let ownership = Ownership::new(reporter.clone());
        if is_asked_for {
            ownership.observe_input();
        }
        Self {
            chaos: Chaos::new(kinds, settings.seed.unwrap_or_default()),
            holds: Holds::default(),
            ownership,
            marks: settings.audited.then(Sanitizer::of_program).flatten().map(Marks::new),
            trace,
            is_asked_for,
            is_on: is_asked_for.into(),
            late_nanoseconds: 0.into(),
        }
    }

    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub fn only_check_ownership(&self) -> bool {
        self.is_on()
            && !self.watch_deliveries()
            && self.marks.is_none()
            && self.late_fault().is_none()
    }

    /// Whether a QP must show them its completions before it delivers those.
    #[inline(always)]
    pub fn watch_deliveries(&self) -> bool {
        self.is_on() && (self.chaos.is_on() || self.trace.is_some())
    }

    pub fn follow(&self, faults: &[FaultSpec]) {
        let late = faults.iter().find_map(|spec| match spec.fault {
            Fault::Late(time) => Some(time.as_nanos() as u64 + 1),
            _ => None,
        });
        self.late_nanoseconds.store(late.unwrap_or(0), Relaxed);
        self.is_on.store(self.is_asked_for || late.is_some(), Relaxed);
        if !self.is_on() {
            self.ownership.forget_all();
        }
    }

    /// The longest that `--fault late` holds a request.
    pub fn late_fault(&self) -> Option<Duration> {
        self.late_nanoseconds.load(Relaxed).checked_sub(1).map(Duration::from_nanos)
    }
}
