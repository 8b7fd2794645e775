//! What happens around each entry point: a fault may refuse it, and its failure is explained.

use control::{ChaosKind, FallibleCall, Settings};
use nix::errno::Errno;
use os::thread::NoCancel;

use crate::diag::{Misuse, say};
use crate::engine::Attachment;
use crate::inject::faults;
use crate::objects::check_headroom;
use crate::{Error, Kind, Result};

/// Like [`admit_call`], on the data path.
#[inline(always)]
pub fn admit_post(name: &str) -> Result<()> {
    if faults::watch_posts() { admit_call(name) } else { Ok(()) }
}

/// Counts the entry point `name`, and refuses it if a fault strikes or memory is short.
#[cold]
pub fn admit_call(name: &str) -> Result<()> {
    let Some(call) = FallibleCall::named(name) else { return Ok(()) };
    if call.allocates() {
        check_headroom()?;
    }
    let _no_cancel = NoCancel::begin();
    if faults::need_first_attachment() {
        Attachment::acquire()?;
    }
    faults::count_call(call)
}

/// Explains why the entry point `call` has failed, unless correct programs meet that too.
/// `about` names what it was called on.
pub fn explain_failure(call: &str, about: impl FnOnce() -> Option<String>, error: &Error) {
    if error.is_routine() {
        return;
    }
    let about = about().map(|about| format!("({about})")).unwrap_or_default();
    let message = format_args!("{call}{about}: {:?}: {error}", Errno::from_raw(error.errno()));
    let Some(rule) = error.rule() else { return say(message) };
    let _no_cancel = NoCancel::begin();
    // A forked child, or a process that has closed its devices, has no way to its run yet.
    let is_audited = Settings::of_program().is_ok_and(|settings| settings.audited);
    match is_audited.then(Attachment::acquire) {
        Some(Ok(attached)) => {
            let reporter = &attached.engine.services.reporter;
            reporter.report(Misuse::in_this_call(rule, subject_of(call), None, reporter), message)
        }
        _ => say(format_args!("{message} {rule}")),
    }
}

/// Under chaos, lets another thread fetch the event of a CM call before that call returns.
pub fn pause_after_cm_call() {
    if Settings::of_program().is_ok_and(|it| it.has_chaos(ChaosKind::CmTiming))
        && let Some(attached) = Attachment::current()
        && let Some(time) = attached.engine.services.monitors().chaos.choose(ChaosKind::CmTiming)
    {
        drop(attached);
        os::clock::pause(time / 4);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_about_the_object_that_it_names() {
        let calls = ["ibv_dealloc_pd", "ibv_post_send", "ibv_post_srq_recv", "rdma_connect"];
        assert_eq!(calls.map(subject_of), [Kind::Pd, Kind::Qp, Kind::Srq, Kind::CmId]);
    }
}
