//! What a request owns until a completion covers it: its buffer, its regions and its address handle.
//!
//! A program may also know from its peer that a request is over. So before it gets anything that could
//! be an answer, by RDMA or otherwise, the requests that have left are checked for the last time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use control::records::{Kind, Label};
use control::{Name, Rule};
use os::fork::PerProcess;
use os::input::Inputs;
use os::lock::{Guard, Lock};
use os::sanitizer::Unreported;
use os::stack::Stack;
use os::thread::Tid;
use queue::{Completion, Key, Occupancy, Operation, SendWqe, Span, Stretch};
use wire::Qpn;

use super::checksum::{ENDS, checksum};
use crate::diag::{Misuse, Reporter, say};

/// Beyond this many, the oldest request is checked early.
const MOST_REQUESTS: usize = 1024;
/// The lock is held while a buffer is read, so the middle of a longer one is left out.
const MOST_READ: u64 = 1 << 20;
/// After this many bytes, a process reads only one in `SHARE` of its buffers, and the two ends of
/// the others.
const READ_IN_FULL: u64 = 256 << 20;
const SHARE: u64 = 16;

/// The requests that are checked before an input.
static OBSERVED: PerProcess<Lock<Option<Arc<Lock<Requests>>>>> = PerProcess::new();

/// What all the requests of a QP have in common.
pub(crate) struct Poster {
    pub qpn: Qpn,
    pub device: Name,
    pub slots: Arc<Occupancy>,
}

pub(crate) struct Posted {
    pub poster: Arc<Poster>,
    pub slot: u32,
    pub send: SendWqe,
    pub peer: Qpn,
    pub buffer: Vec<Stretch>,
    pub ah: Option<u32>,
    /// It has not left, so nothing can be its answer.
    pub is_held: bool,
    pub stack: Option<Arc<Stack>>,
}

impl Posted {
    fn name(&self) -> String {
        let SendWqe { wr_id, operation, .. } = self.send;
        format!("qp {} wr_id {wr_id} {}", self.poster.qpn, operation.opcode())
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Released {
    Region(Key),
    Ah(u32),
}

struct Request {
    posted: Posted,
    /// How many bytes of each stretch the checksum covers.
    reach: u64,
    /// `None` after the last check.
    checksum: Option<u32>,
    changed: Option<Moment>,
    thread: Tid,
    /// [`os::input::count`] from before it left.
    inputs: Inputs,
    calls_for_input: u32,
    /// It is a WRITE that this process has begun to place, so its threads can see that.
    is_visible: bool,
    /// Programs that are shutting down release things in any order, and never poll again. So this
    /// is reported only if the completion is polled.
    released: Option<(Label, Moment)>,
}

/// When the program has touched what a request owns.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Moment {
    BeforeItLeft,
    AfterItLeft,
    /// And after a call that may or may not have brought the answer.
    AfterAsking,
}

impl Request {
    /// `None` if an input may have told the program that the request is over.
    fn moment(&self) -> Option<Moment> {
        match os::input::count() {
            _ if self.posted.is_held => Some(Moment::BeforeItLeft),
            now if now == self.inputs => Some(Moment::AfterItLeft),
            now => (now.heard == self.inputs.heard).then_some(Moment::AfterAsking),
        }
    }

    /// It neither allocates nor waits.
    fn compare(&mut self) {
        let _unreported = os::sanitizer::is_under_valgrind().then(Unreported::begin);
        let differs =
            |then| checksum(&self.posted.buffer, self.reach).is_some_and(|now| now != then);
        if self.checksum.is_some_and(differs) {
            (self.checksum, self.changed) = (None, self.moment());
        }
    }
}

#[derive(Default)]
pub(crate) struct Requests {
    list: VecDeque<Request>,
    bytes_posted: u64,
    bytes_read: u64,
}

pub(crate) struct Ownership {
    requests: Arc<Lock<Requests>>,
    /// It changes only under the lock.
    arrivals: AtomicU64,
    reporter: Arc<Reporter>,
    /// Whether we know that the program may hear answers that we do not.
    misses_answers: AtomicBool,
    has_explained: AtomicBool,
}

impl Ownership {
    pub fn new(reporter: Arc<Reporter>) -> Self {
        Self {
            requests: Arc::default(),
            arrivals: 0.into(),
            reporter,
            misses_answers: true.into(),
            has_explained: false.into(),
        }
    }

    pub fn observe_input(&self) {
        let _earlier = OBSERVED.get().lock().replace(self.requests.clone());
        self.misses_answers.store(!os::input::observe(before_input), Relaxed);
    }

    /// For [`Self::add`].
    pub fn arrivals(&self) -> u64 {
        let Inputs { heard, asked } = os::input::count();
        self.arrivals.load(Relaxed) + heard + asked
    }

    /// A request that has left already comes with the count of `arrivals` from before it did, since
    /// its answer may have come meanwhile.
    pub fn add(&self, posted: Posted, arrivals: Option<u64>) {
        let _unreported = os::sanitizer::is_under_valgrind().then(Unreported::begin);
        let inputs = os::input::count();
        let Requests { list, bytes_posted, bytes_read } = &mut *self.requests.lock();
        if arrivals.is_some_and(|before| before != self.arrivals()) {
            return;
        }
        let len = u64::from(posted.send.len).min(MOST_READ);
        *bytes_posted += len;
        let is_read_in_full = *bytes_read + len <= READ_IN_FULL + *bytes_posted / SHARE;
        *bytes_read += if is_read_in_full { len } else { 0 };
        let reach =
            if is_read_in_full { MOST_READ / posted.buffer.len().max(1) as u64 } else { ENDS };
        if list.len() == MOST_REQUESTS {
            list.pop_front().iter_mut().for_each(|oldest| self.check_buffer(oldest));
        }
        let is_behind_held = || {
            list.iter()
                .rfind(|it| it.posted.poster.qpn == posted.poster.qpn)
                .is_some_and(|it| it.posted.is_held)
        };
        let posted = Posted { is_held: posted.is_held || is_behind_held(), ..posted };
        list.push_back(Request {
            checksum: checksum(&posted.buffer, reach),
            posted,
            reach,
            changed: None,
            thread: Tid::current(),
            inputs,
            calls_for_input: 0,
            is_visible: false,
            released: None,
        });
    }

    /// Checks the requests that `are_over` for the last time.
    fn end(&self, requests: &mut Requests, are_over: impl Fn(&Posted) -> bool) {
        requests.list.retain_mut(|request| {
            let is_over = are_over(&request.posted);
            if is_over {
                self.check_buffer(request);
            }
            // What was released early is still reported at the poll.
            !is_over || request.released.is_some()
        });
    }

    pub fn on_send_polled(&self) {
        self.requests.lock().list.retain_mut(|request| {
            let is_over = request.posted.poster.slots.has_freed(request.posted.slot);
            if is_over {
                self.check_buffer(request);
                self.check_release(request);
            }
            !is_over
        });
    }

    /// Something of the QP `from` is about to reach `qpn`. No request is its own answer.
    /// While the result lives, no request is added.
    pub fn on_arrival(&self, qpn: Qpn, from: Qpn) -> Guard<'_, Requests> {
        let is_itself = |it: &Posted| from != qpn && (it.poster.qpn, it.peer) == (from, qpn);
        let mut requests = self.requests.lock();
        self.arrivals.store(self.arrivals.load(Relaxed) + 1, Relaxed);
        self.end(&mut requests, |it| !it.is_held && !is_itself(it));
        for request in requests.list.iter_mut().filter(|it| is_itself(&it.posted)) {
            request.is_visible =
                matches!(request.posted.send.operation, Operation::Write { immediate: None, .. });
        }
        requests
    }

    /// A receive shows that this process's own requests to that QP have arrived. And datagrams cross,
    /// so UCX takes one for the answer to its own even if it had come before that left.
    pub fn on_receive_polled(&self, receive: &Completion) {
        let is_answered =
            |it: &Posted| it.peer == receive.qpn || receive.origin.is_some() && it.ah.is_some();
        self.end(&mut self.requests.lock(), |it| !it.is_held && is_answered(it));
    }

    /// The device writes `bytes` while the result lives, so that no checksum sees half of that.
    pub fn before_write(&self, bytes: Span) -> Guard<'_, Requests> {
        let mut requests = self.requests.lock();
        self.end(&mut requests, |it| it.buffer.iter().any(|own| own.bytes.overlaps(bytes)));
        requests
    }

    /// The QP's requests may leave from now on.
    pub fn on_let_go(&self, qpn: Qpn) {
        let mut requests = self.requests.lock();
        let is_held = |it: &&mut Request| it.posted.is_held && it.posted.poster.qpn == qpn;
        for request in requests.list.iter_mut().filter(is_held) {
            request.compare();
            (request.posted.is_held, request.inputs) = (false, os::input::count());
        }
    }

    pub fn on_released(&self, released: Released) {
        for request in &mut self.requests.lock().list {
            let Posted { buffer, ah, .. } = &request.posted;
            let (is_used, kind, id) = match released {
                Released::Region(key) => {
                    (buffer.iter().any(|it| it.key == key), Kind::Mr, key.place())
                }
                Released::Ah(number) => (*ah == Some(number), Kind::Ah, number),
            };
            if is_used {
                let label = Label { kind, id: id.into() };
                (request.checksum, request.released) = (None, Some(label).zip(request.moment()));
            }
        }
    }

    /// Reports the release that has made a request fail, if that is the cause.
    pub fn explains_failure(&self, qpn: Qpn, wr_id: u64) -> bool {
        let requests = self.requests.lock();
        let is_it = |it: &&Request| {
            (it.posted.poster.qpn, it.posted.send.wr_id) == (qpn, wr_id) && it.released.is_some()
        };
        let Some(Request { posted, released: Some((label, _)), .. }) =
            requests.list.iter().find(is_it)
        else {
            return false;
        };
        self.report(posted, Rule::ReleaseInFlight, label.kind, release_message(*label));
        true
    }

    /// The QP has failed or been reset, so it owns nothing any more.
    pub fn forget(&self, qpn: Qpn) {
        self.requests.lock().list.retain_mut(|request| {
            let is_own = request.posted.poster.qpn == qpn;
            if is_own && request.posted.is_held {
                self.check_buffer(request);
            }
            !is_own
        });
    }

    pub fn forget_all(&self) {
        self.requests.lock().list.clear();
    }

    fn check_buffer(&self, request: &mut Request) {
        request.compare();
        if let Some(moment) = request.changed.take() {
            let SendWqe { len, operation, .. } = request.posted.send;
            let inline = if operation.is_rd_atomic() { "" } else { ", or send it inline" };
            let what = format!(
                "its buffer of {len} bytes changed while it was outstanding; wait for its completion{inline}"
            );
            self.report_if_sure((request, moment), Rule::BufferOwnership, Kind::Qp, what);
        }
    }

    fn check_release(&self, request: &Request) {
        if let Some((label, moment)) = request.released {
            let what = release_message(label);
            self.report_if_sure((request, moment), Rule::ReleaseInFlight, label.kind, what);
        }
    }

    /// Where an answer may have come unseen, the first such case is explained and none is a finding.
    #[cold]
    fn report_if_sure(
        &self,
        (Request { posted, is_visible, .. }, moment): (&Request, Moment),
        rule: Rule,
        subject: Kind,
        what: String,
    ) {
        let may_miss_answer = || {
            let misses_answers = self.misses_answers.load(Relaxed) || os::input::may_go_uncounted();
            self.misses_answers.store(misses_answers, Relaxed);
            misses_answers || *is_visible && os::thread::program_has_several()
        };
        // No peer can tell the program that a result has been placed here.
        if moment == Moment::BeforeItLeft
            || posted.send.operation.is_rd_atomic()
            || moment == Moment::AfterItLeft && !may_miss_answer()
        {
            self.report(posted, rule, subject, what);
        } else if !self.has_explained.swap(true, Relaxed) {
            say(format_args!(
                "{}: {what}. That is no finding, since the peer may have answered through \
                 memory, a file, a signal or a stdio stream; --fault late decides {rule}",
                posted.name()
            ));
        }
    }

    #[cold]
    fn report(&self, posted: &Posted, rule: Rule, subject: Kind, what: String) {
        let (device, stack) = (Some(&posted.poster.device), posted.stack.clone());
        let misuse = Misuse { rule, subject, device, stack };
        self.reporter.report(misuse, format_args!("{}: {what}", posted.name()));
    }
}

fn release_message(label: Label) -> String {
    format!("its {label} was released while it was outstanding; wait for its completion first")
}

/// Checks this thread's requests while that can still show a mistake. What it finds is reported by a later call.
fn before_input() {
    let Some(observed) = OBSERVED.existing().and_then(Lock::try_lock) else { return };
    let Some(mut requests) = observed.as_deref().and_then(Lock::try_lock) else { return };
    let thread = Tid::current();
    let is_open =
        |it: &&mut Request| it.thread == thread && it.moment() == Some(Moment::AfterItLeft);
    for request in requests.list.iter_mut().filter(is_open) {
        // A program may spin on a socket, so this grows rarer.
        request.calls_for_input = request.calls_for_input.wrapping_add(1);
        if request.calls_for_input.is_power_of_two() {
            request.compare();
        }
    }
}
