//! Explaining a wait for completions that a destroy or a RESET has thrown away.
//!
//! Correct programs throw completions away all the time, so nothing is said until one goes on polling.

use std::time::{Duration, Instant};

use control::Rule;
use control::records::Kind;
use os::clock;
use os::lock::Lock;
use os::thread::Tid;
use wire::Qpn;

use super::SharedCq;
use crate::diag::{Misuse, say};

const EXPLAINED_AFTER: Duration = Duration::from_millis(100);
/// The thread that has destroyed a CQ's last QP, and then polls it for so long, is surely mistaken.
const FINDING_AFTER: Duration = Duration::from_secs(3);

struct Discard {
    qpn: Qpn,
    count: u32,
    thread: Tid,
    polled_since: Option<Instant>,
    is_explained: bool,
}

/// The latest of one CQ, until a poll finds a completion.
#[derive(Default)]
pub(crate) struct Discards(Lock<Option<Discard>>);

impl Discards {
    pub fn add(&self, qpn: Qpn, count: u32) {
        let mut latest = self.0.lock();
        let count = count + latest.as_ref().filter(|it| it.qpn == qpn).map_or(0, |it| it.count);
        if count > 0 {
            *latest = Some(Discard {
                qpn,
                count,
                thread: Tid::current(),
                polled_since: None,
                is_explained: false,
            });
        }
    }

    pub fn on_poll(&self, cq: &SharedCq, has_found_any: bool) {
        let mut latest = self.0.lock();
        latest.take_if(|_| has_found_any);
        let Some(Discard { qpn, count, thread, polled_since, is_explained }) = &mut *latest else {
            return;
        };
        let waited = clock::now().duration_since(*polled_since.get_or_insert_with(clock::now));
        let what = || {
            format!(
                "{} has been polled in vain since qp {qpn} was destroyed or reset, which threw away {count} \
                 of its completions; move a QP to ERR and poll them all first",
                cq.name()
            )
        };
        if waited >= EXPLAINED_AFTER && !std::mem::replace(is_explained, true) {
            say(format_args!("{} {}", what(), Rule::DrainQp));
        } else if waited >= FINDING_AFTER {
            if *thread == Tid::current() && !cq.queue.lock().has_work_queues() {
                let misuse =
                    Misuse::in_this_call(Rule::DrainQp, Kind::Cq, Some(&cq.device), &cq.reporter);
                cq.reporter.report(misuse, what());
            }
            *latest = None;
        }
    }
}
