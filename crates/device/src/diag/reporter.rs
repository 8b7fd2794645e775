//! Findings: printing them, and passing them to the run for `--report` and `--strict`.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use control::records::{Kind, Object, RecordFile, Snapshot};
use control::{Client, Finding, FindingKind, Frame, Name, Owner, Rule, Settings, Welcome};
use os::stack::Stack;

use super::say::{say, say_each};

/// A program that fails in a loop has this many of its mistakes reported.
const MOST_MISUSES: u32 = 1000;

const MOST_FRAMES: usize = 10;

pub(crate) struct Misuse<'a> {
    pub rule: Rule,
    pub subject: Kind,
    pub device: Option<&'a Name>,
    /// Under `--backtrace`, that of the call which is at fault.
    pub stack: Option<Arc<Stack>>,
}

impl<'a> Misuse<'a> {
    pub fn in_this_call(
        rule: Rule,
        subject: Kind,
        device: Option<&'a Name>,
        reporter: &Reporter,
    ) -> Self {
        Self { rule, subject, device, stack: reporter.stack() }
    }
}

pub(crate) struct Reporter {
    pub client: Arc<Client>,
    pub owner: Owner,
    pub record_file: Arc<RecordFile>,
    /// Whether the run wants to hear of findings, and of the call that created each object.
    audited: bool,
    pub(super) takes_stacks: bool,
    misuses: AtomicU32,
}

impl Reporter {
    pub fn new(client: Client, welcome: &Welcome, settings: &Settings) -> Self {
        Self {
            client: client.into(),
            owner: welcome.owner.clone(),
            record_file: welcome.record_file.clone(),
            audited: welcome.audited,
            takes_stacks: welcome.audited && settings.backtrace,
            misuses: AtomicU32::new(0),
        }
    }

    /// This thread's, under `--backtrace`.
    pub fn stack(&self) -> Option<Arc<Stack>> {
        self.takes_stacks.then(|| Stack::of_this_thread().into())
    }

    #[cfg(feature = "simulation")]
    pub fn misuses(&self) -> u32 {
        self.misuses.load(Relaxed)
    }

    #[cold]
    pub fn report(&self, misuse: Misuse, what: impl Display) {
        self.report_as(FindingKind::Misuse, misuse, what);
    }

    /// A program can cause such a finding again and again, so only so many are printed, and only so
    /// many reach the run. It does not wait for the broker.
    pub fn report_as(&self, kind: FindingKind, misuse: Misuse, what: impl Display) {
        let Misuse { rule, subject, device, stack } = misuse;
        let next = |count| (count < MOST_MISUSES).then_some(count + 1);
        let is_wanted = self.misuses.try_update(Relaxed, Relaxed, next).is_ok() && self.audited;
        let frame = |(path, address): (std::path::PathBuf, u64)| Frame {
            module: path.to_string_lossy().into(),
            address: address.try_into().unwrap_or(0),
        };
        let callers = stack.iter().filter(|_| is_wanted).flat_map(|stack| stack.callers());
        let (message, stack) =
            (format!("{what} {rule}"), callers.take(MOST_FRAMES).map(frame).collect::<Vec<_>>());
        // Only the run can turn a stack into lines of source.
        if stack.is_empty() {
            say(&message);
        }
        if is_wanted {
            let (rule, device, subject) = (rule.id().into(), device.cloned(), subject.to_string());
            self.client.mention(Finding {
                kind,
                rule,
                device,
                subject,
                owner: self.owner.clone(),
                message,
                stack,
            });
        }
    }

    pub fn own_records(&self) -> Snapshot {
        Snapshot::take(&self.record_file).unwrap_or_else(|error| {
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
