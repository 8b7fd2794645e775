//! Findings: printing them, and passing them to the run for `--report` and `--strict`.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use control::records::{Kind, Ledger, Object, Snapshot};
use control::{Client, Finding, FindingKind, Name, Owner, Settings, Welcome};

use super::say::{say, say_each};

/// A program that fails in a loop has this many of its mistakes reported.
const MOST_MISUSES: u32 = 1000;

pub(crate) struct Reporter {
    pub client: Arc<Client>,
    pub owner: Owner,
    pub ledger: Arc<Ledger>,
    /// Whether the run wants to hear of findings, and of the call that created each object.
    audited: bool,
    pub(super) is_tracing: bool,
    misuses: AtomicU32,
}

impl Reporter {
    pub fn new(client: Client, welcome: &Welcome, settings: &Settings) -> Self {
        Self {
            client: client.into(),
            owner: welcome.owner.clone(),
            ledger: welcome.ledger.clone(),
            audited: welcome.audited,
            is_tracing: welcome.audited && settings.backtrace,
            misuses: AtomicU32::new(0),
        }
    }

    #[cold]
    pub fn report_misuse(&self, device: Option<&Name>, subject: Kind, what: impl Display) {
        self.report_at_once(FindingKind::Misuse, device, subject, what);
    }

    /// For a finding that a program can cause again and again, so both its ways out are limited.
    /// It does not wait for the broker.
    pub fn report_at_once(
        &self,
        kind: FindingKind,
        device: Option<&Name>,
        subject: Kind,
        what: impl Display,
    ) {
        say(&what);
        let next = |count| (count < MOST_MISUSES).then_some(count + 1);
        if self.audited && self.misuses.try_update(Relaxed, Relaxed, next).is_ok() {
            self.client.mention(Finding {
                kind,
                device: device.cloned(),
                subject: subject.to_string(),
                owner: self.owner.clone(),
                message: what.to_string(),
                stack: Vec::new(),
            });
        }
    }

    pub fn own_records(&self) -> Snapshot {
        Snapshot::take(&self.ledger).unwrap_or_else(|error| {
            say(format_args!("cannot read this process's records: {error}"));
            Snapshot::default()
        })
    }

    /// Names each of the application's objects in a context that is about to be closed. May wait
    /// for the broker.
    pub fn report_leaks(&self, context: u32) {
        let is_inside = |object: &Object| object.context == Some(context);
        let findings = self.own_records().leaks(&self.owner, "ibv_close_device", is_inside);
        // Only the run can turn a stack into lines of source.
        say_each(findings.iter().filter(|it| it.stack.is_empty()).map(|it| &it.message));
        if self.audited
            && let Err(error) = self.client.report(&findings)
        {
            say(format_args!("the run's report lacks {} findings: {error}", findings.len()));
        }
    }

    /// Names each holder of a GID of an interface whose device has gone.
    pub fn report_holds(&self, is_gone: impl Fn(u32) -> bool) {
        let (records, owner) = (self.own_records(), &self.owner);
        for hold in records.holds.iter().filter(|hold| is_gone(hold.entry.interface)) {
            let device = records.device(Some(hold.device)).cloned().unwrap_or_default();
            say(format_args!("{device} is gone, and {owner} still has {hold}"));
        }
    }
}
