//! Telling the program's own mistakes from bad luck, for `softverbs run --report` and `--strict`.
//!
//! Whatever a fault, a peer or a probe for a limit can cause is not misuse.

use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;

use cm::IdState;
use control::{Finding, FindingKind};
use nix::errno::Errno;
use queue::QpState;

use crate::cm::Refusal;
use crate::engine::{Attachment, Engine};
use crate::{Device, Error, Kind, say};

/// A program that fails in a loop has this many of its mistakes reported.
const MOST: u32 = 1000;

/// Explains why the entry point `call` has failed, unless correct programs meet that too.
/// `about` names what it was called on.
pub fn explain_failure(call: &str, about: impl FnOnce() -> Option<String>, error: &Error) {
    // Correct programs, such as Open MPI, post until a queue is full.
    let is_full = matches!(error, Error::Queue(queue::Error::QueueFull { .. }));
    if error.is_routine() || is_full {
        return;
    }
    let about = about().map(|about| format!("({about})")).unwrap_or_default();
    let message = format_args!("{call}{about}: {:?}: {error}", Errno::from_raw(error.errno()));
    match error.is_misuse().then(Attachment::current).flatten() {
        Some(attached) => attached.engine.report_misuse(None, subject_of(call), message),
        None => say(message),
    }
}

/// The kind of object that an entry point is about.
fn subject_of(call: &str) -> Kind {
    let has = |word: &str| call.contains(&format!("_{word}"));
    let named = Kind::ALL.into_iter().find(|kind| has(kind.name()));
    named.unwrap_or(match () {
        () if has("post") || has("wr") => Kind::Qp,
        () if call.starts_with("rdma_") => Kind::CmId,
        () => Kind::Context,
    })
}

impl Engine {
    /// Waits for nothing, so any lock may be held.
    #[cold]
    pub(crate) fn report_misuse(&self, device: Option<&Device>, subject: Kind, what: impl Display) {
        self.report_at_once(Finding {
            kind: FindingKind::Misuse,
            device: device.map(|device| device.name().into()),
            subject: subject.to_string(),
            owner: self.owner.clone(),
            message: what.to_string(),
            stack: Vec::new(),
        });
    }

    /// For a finding that a program can cause again and again, so both its ways out are limited.
    pub(crate) fn report_at_once(&self, finding: Finding) {
        say(&finding.message);
        if self.audited && self.misuses.try_update(Relaxed, Relaxed, next).is_ok() {
            self.client.mention(finding);
        }
    }
}

fn next(count: u32) -> Option<u32> {
    (count < MOST).then_some(count + 1)
}

impl Error {
    fn is_misuse(&self) -> bool {
        use queue::Error as Queue;
        match self {
            Self::Queue(
                Queue::QueueFull { .. }
                | Queue::OutOfMemory
                | Queue::NoTransition { from: QpState::Err, .. }
                | Queue::WrongCurrentState { actual: QpState::Err, .. }
                | Queue::SendBeforeRts(QpState::Err),
            ) => false,
            Self::Queue(Queue::OutOfRange { name, .. }) => {
                !(name.starts_with("max_") || ["cqe", "the GID index"].contains(name))
            }
            Self::Cm(Refusal::State(cm::Error::IdState { state, .. })) => {
                !matches!(state, IdState::Connect | IdState::Disconnect)
            }
            Self::Queue(_)
            | Self::Null(_)
            | Self::Invalid { .. }
            | Self::OtherContext(_)
            | Self::Inherited
            | Self::Destroyed(_)
            | Self::Acknowledged
            | Self::Busy { .. }
            | Self::Inaccessible { .. }
            | Self::NotStarted(_)
            | Self::BuiltBeforeRts(QpState::Reset | QpState::Init | QpState::Rtr)
            | Self::ParentDomain { .. }
            | Self::WindowType
            | Self::XrcSrq
            | Self::Advice(_)
            | Self::NotHostMemory
            | Self::DeviceMemoryAccess
            | Self::OutsideDeviceMemory { .. }
            | Self::UnalignedCopy { .. }
            | Self::NoGid
            | Self::GidMismatch { .. }
            | Self::Cm(
                Refusal::State(cm::Error::PrivateData { .. })
                | Refusal::NoScope(_)
                | Refusal::MixedFamilies(_)
                | Refusal::NoQp
                | Refusal::AlreadyHas(_)
                | Refusal::TooDeep { most: queue::limits::MAX_RD_ATOMIC, .. },
            ) => true,
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_about_the_object_that_it_names() {
        let calls = ["ibv_dealloc_pd", "ibv_post_send", "ibv_post_srq_recv", "rdma_connect"];
        assert_eq!(calls.map(subject_of), [Kind::Pd, Kind::Qp, Kind::Srq, Kind::CmId]);
    }
}
