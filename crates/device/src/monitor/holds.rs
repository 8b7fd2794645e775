//! The requests and completions that chaos is keeping back, in the order in which it took them.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use control::ChaosKind;
use os::thread::Tid;
use queue::SqIndex;
use wire::Qpn;

use crate::lock;
use crate::schedule::{Alarm, Timers};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Held {
    /// With the thread that has posted it.
    Request(SqIndex, Tid),
    /// All those of the QP's send queue.
    Completions,
}

#[derive(Clone, Copy)]
pub(crate) struct Hold {
    pub qpn: Qpn,
    pub held: Held,
    pub kind: ChaosKind,
    pub due: Instant,
}

#[derive(Default)]
pub(crate) struct Holds {
    list: Mutex<Vec<Hold>>,
    /// Lets a poll skip the lock.
    has_any: AtomicBool,
}

impl Holds {
    pub fn add(&self, hold: Hold, timers: &Timers) {
        let mut list = lock(&self.list);
        list.push(hold);
        self.has_any.store(true, Relaxed);
        timers.schedule_by(hold.due, Alarm::Holds);
    }

    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Relaxed)
    }

    /// When the latest hold of `kind` ends, if there is one.
    pub fn due(&self, kind: ChaosKind) -> Option<Instant> {
        lock(&self.list).iter().rfind(|hold| hold.kind == kind).map(|hold| hold.due)
    }

    /// Takes those that are wanted. Late requests keep their order, so one brings all before it.
    pub fn take(&self, is_wanted: impl Fn(&Hold) -> bool, timers: &Timers) -> Vec<Hold> {
        let mut list = lock(&self.list);
        let is_late = |hold: &Hold| hold.kind == ChaosKind::Late;
        let late_end =
            list.iter().rposition(|it| is_late(it) && is_wanted(it)).map_or(0, |at| at + 1);
        let mut seen = 0;
        let is_taken = |hold: &mut Hold| {
            seen += 1;
            is_wanted(hold) || is_late(hold) && seen <= late_end
        };
        let taken = list.extract_if(.., is_taken).collect();
        self.has_any.store(!list.is_empty(), Relaxed);
        list.iter()
            .map(|hold| hold.due)
            .min()
            .inspect(|due| timers.schedule_by(*due, Alarm::Holds));
        taken
    }
}
