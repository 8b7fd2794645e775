//! Noticing two threads inside what the program has promised to use from one at a time.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use control::records::Label;
use control::{Name, Rule};
use os::thread::Tid;

use crate::diag::{Misuse, Reporter};

const NOBODY: u32 = 0;

pub(crate) struct SingleThread {
    inside: AtomicU32,
    is_reported: AtomicBool,
    label: Label,
    device: Name,
    reporter: Arc<Reporter>,
}

/// The thread leaves when this is dropped, unless it was inside before.
pub(crate) struct Entered<'a>(Option<&'a SingleThread>);

impl SingleThread {
    pub fn new(label: Label, device: Name, reporter: Arc<Reporter>) -> Arc<Self> {
        Arc::new(Self { inside: NOBODY.into(), is_reported: false.into(), label, device, reporter })
    }

    #[cold]
    pub fn enter(&self) -> Entered<'_> {
        let this = Tid::current().0;
        let inside = self.inside.compare_exchange(NOBODY, this, Relaxed, Relaxed);
        if let Err(other) = inside
            && other != this
            && !self.is_reported.swap(true, Relaxed)
        {
            let Self { label, device, reporter, .. } = self;
            reporter.report(
                Misuse::in_this_call(Rule::SingleThread, label.kind, Some(device), reporter),
                format_args!(
                    "{label} on {device} is for one thread at a time, but two are using it at once; \
                     a NIC's provider takes no lock there"),
            );
        }
        Entered(inside.is_ok().then_some(self))
    }

    #[cold]
    pub fn leave(&self) {
        let _ = self.inside.compare_exchange(Tid::current().0, NOBODY, Relaxed, Relaxed);
    }
}

impl Entered<'_> {
    /// The thread stays inside until [`SingleThread::leave`].
    pub fn stay(mut self) {
        self.0 = None;
    }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.inspect(|it| it.leave());
    }
}
