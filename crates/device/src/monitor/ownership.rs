//! What a request owns until a completion covers it: its buffer, its regions and its address handle.
//!
//! A program may also know from its peer that a request is over. So once anything arrives that could
//! be an answer, the requests that have left are checked for the last time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use control::records::{Kind, Label};
use control::{Name, Rule};
use os::lock::{Guard, Lock};
use os::sanitizer::Unreported;
use os::stack::Stack;
use queue::{Address, Key, Occupancy, SendWqe, Span, Stretch};
use wire::Qpn;

use crate::diag::{Misuse, Reporter};

/// Beyond this many, the oldest request is checked early.
const MOST_REQUESTS: usize = 1024;
/// The lock is held while a buffer is read, so the middle of a longer one is left out.
const MOST_READ: u64 = 1 << 20;
/// After this many bytes, a process reads only one in `SHARE` of its buffers, and the two ends of
/// the others.
const READ_IN_FULL: u64 = 256 << 20;
const SHARE: u64 = 16;
const ENDS: u64 = 256;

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

#[derive(Clone, Copy)]
pub(crate) enum Released {
    Region(Key),
    Ah(u32),
}

struct Request {
    posted: Posted,
    /// How many bytes of each stretch the checksum covers.
    reach: u64,
    checksum: Option<u32>,
    /// Programs that are shutting down release things in any order, and never poll again. So this
    /// is reported only if the completion is polled.
    released: Option<Label>,
}

#[derive(Default)]
pub(crate) struct Requests {
    list: VecDeque<Request>,
    bytes_posted: u64,
    bytes_read: u64,
}

pub(crate) struct Ownership {
    requests: Lock<Requests>,
    /// It changes only under the lock.
    arrivals: AtomicU64,
    reporter: Arc<Reporter>,
    is_under_valgrind: bool,
}

impl Ownership {
    pub fn new(reporter: Arc<Reporter>) -> Self {
        Self {
            requests: Lock::default(),
            arrivals: 0.into(),
            reporter,
            is_under_valgrind: os::sanitizer::is_under_valgrind(),
        }
    }

    /// For [`Self::add`].
    pub fn arrivals(&self) -> u64 {
        self.arrivals.load(Relaxed)
    }

    /// A request that has left already comes with the count of `arrivals` from before it did, since
    /// its answer may have come meanwhile.
    pub fn add(&self, posted: Posted, arrivals: Option<u64>) {
        let _unreported = self.is_under_valgrind.then(Unreported::begin);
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
            list.pop_front().inspect(|oldest| self.check_buffer(oldest));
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
            released: None,
        });
    }

    /// Checks the requests that `are_over` for the last time.
    fn end(&self, requests: &mut Requests, are_over: impl Fn(&Posted) -> bool) {
        requests.list.retain(|request| {
            let is_over = are_over(&request.posted);
            if is_over {
                self.check_buffer(request);
            }
            // What was released early is still reported at the poll.
            !is_over || request.released.is_some()
        });
    }

    pub fn on_send_polled(&self) {
        self.requests.lock().list.retain(|request| {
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
        self.arrivals.store(self.arrivals() + 1, Relaxed);
        self.end(&mut requests, |it| !it.is_held && !is_itself(it));
        requests
    }

    /// Datagrams cross, so UCX takes one for the answer to its own even if it had come before that left.
    pub fn on_datagram_polled(&self) {
        self.end(&mut self.requests.lock(), |it| !it.is_held && it.ah.is_some());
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
        let own = requests.list.iter_mut().filter(|it| it.posted.poster.qpn == qpn);
        own.for_each(|request| request.posted.is_held = false);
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
                (request.checksum, request.released) = (None, Some(Label { kind, id: id.into() }));
            }
        }
    }

    /// Reports the release that has made a request fail, if that is the cause.
    pub fn explains_failure(&self, qpn: Qpn, wr_id: u64) -> bool {
        let requests = self.requests.lock();
        let is_it = |it: &&Request| {
            (it.posted.poster.qpn, it.posted.send.wr_id) == (qpn, wr_id) && it.released.is_some()
        };
        requests.list.iter().find(is_it).inspect(|it| self.check_release(it)).is_some()
    }

    /// The QP has failed or been reset, so it owns nothing any more.
    pub fn forget(&self, qpn: Qpn) {
        self.requests.lock().list.retain(|request| {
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

    fn check_buffer(&self, Request { posted, reach, checksum: then, .. }: &Request) {
        let _unreported = self.is_under_valgrind.then(Unreported::begin);
        if then.is_some_and(|then| checksum(&posted.buffer, *reach).is_some_and(|now| now != then))
        {
            let (len, has_result) = (posted.send.len, posted.send.operation.is_rd_atomic());
            let inline = if has_result { "" } else { ", or send it inline" };
            let what = format!(
                "its buffer of {len} bytes changed while it was outstanding; wait for its completion{inline}"
            );
            self.report(posted, Rule::BufferOwnership, Kind::Qp, what);
        }
    }

    fn check_release(&self, Request { posted, released, .. }: &Request) {
        if let Some(label) = released {
            let what = format!(
                "its {label} was released while it was outstanding; wait for its completion first"
            );
            self.report(posted, Rule::ReleaseInFlight, label.kind, what);
        }
    }

    #[cold]
    fn report(
        &self,
        Posted { poster, send, stack, .. }: &Posted,
        rule: Rule,
        subject: Kind,
        what: String,
    ) {
        let (qpn, wr_id, opcode) = (poster.qpn, send.wr_id, send.operation.opcode());
        let misuse = Misuse { rule, subject, device: Some(&poster.device), stack: stack.clone() };
        self.reporter.report(misuse, format_args!("qp {qpn} wr_id {wr_id} {opcode}: {what}"));
    }
}

/// Of the first and the last bytes of each stretch, `reach` in all. `None` if they cannot be read.
fn checksum(buffer: &[Stretch], reach: u64) -> Option<u32> {
    let (mut sum, _pages_stay) = (crc32fast::Hasher::new(), os::memory::Access::begin());
    for Stretch { bytes, .. } in buffer {
        let (Address(start), len) = (bytes.start(), bytes.size());
        let head = if len <= reach { len } else { reach / 2 };
        let tail = len.min(reach) - head;
        for (start, len) in [(start, head), (start + len - tail, tail)] {
            match len {
                0 => {}
                1..=ENDS => add_bytes::<{ ENDS as usize }>(&mut sum, start, len)?,
                _ => add_bytes::<8192>(&mut sum, start, len)?,
            }
        }
    }
    Some(sum.finalize())
}

fn add_bytes<const STEP: usize>(sum: &mut crc32fast::Hasher, start: u64, len: u64) -> Option<()> {
    let mut copy = [0; STEP];
    (0..len).step_by(STEP).try_for_each(|offset| {
        let part = &mut copy[..STEP.min((len - offset) as usize)];
        memory::read(Address(start + offset), part).ok().map(|()| sum.update(part))
    })
}
