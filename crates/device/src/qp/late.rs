//! `--fault late`: a request does not begin until its thread waits, or its time is up. A buffer that
//! was reused too early then shows, as it may on a NIC.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Mutex;
use std::time::Instant;

use os::thread::Tid;
use queue::{Address, Memory, Piece, QueuePair, SendFlags, SendWqe, SqIndex};
use wire::Qpn;

use super::QpTable;
use crate::link::Links;
use crate::lock;
use crate::memory::AppMemory;
use crate::schedule::Alarm;
use crate::services::Services;

struct Held {
    index: SqIndex,
    /// Of what it would have sent when it was posted.
    checksum: Option<u32>,
    thread: Tid,
    due: Instant,
}

/// One QP's, oldest first.
#[derive(Default)]
pub(super) struct HeldSends(VecDeque<Held>);

impl HeldSends {
    pub fn hold(&mut self, services: &Services, qp: &mut QueuePair, index: SqIndex, due: Instant) {
        // Inline data has been read already.
        if qp.send(index).is_some_and(|send| !send.flags.contains(SendFlags::INLINE)) {
            let checksum = checksum(&services.memory, qp, index);
            qp.hold_send(index, true);
            self.0.push_back(Held { index, checksum, thread: Tid::current(), due });
            services.timers.schedule(due, Alarm::Late(qp.qpn()));
        }
    }

    /// Lets the requests begin that `is_wanted`, given their thread and their time, and all before.
    /// Returns those whose buffers have changed meanwhile.
    fn release(
        &mut self,
        services: &Services,
        qp: &mut QueuePair,
        is_wanted: impl Fn(Tid, Instant) -> bool,
    ) -> Vec<SendWqe> {
        let last = self.0.iter().rposition(|held| is_wanted(held.thread, held.due));
        let release_one = |Held { index, checksum: then, due, .. }| {
            services.timers.cancel(due, Alarm::Late(qp.qpn()));
            qp.hold_send(index, false);
            (then? != checksum(&services.memory, qp, index)?).then_some(*qp.send(index)?)
        };
        self.0.drain(..last.map_or(0, |last| last + 1)).filter_map(release_one).collect()
    }
}

/// `None` if the request sends no data, or that cannot be read.
fn checksum(memory: &AppMemory, qp: &QueuePair, index: SqIndex) -> Option<u32> {
    let send = qp.send(index).filter(|send| !send.operation.is_rd_atomic())?;
    let (mut sum, mut buffer) = (crc32fast::Hasher::new(), [0; 4096]);
    let read = qp.visit(index, 0, send.len, memory, |piece| {
        let Piece::Memory(bytes) = piece else { return Ok(()) };
        let (address, len) = (bytes.start(), bytes.size() as u32);
        (0..len).step_by(buffer.len()).try_for_each(|offset| {
            let part = &mut buffer[..((len - offset) as usize).min(4096)];
            memory.read(Address(address.0 + u64::from(offset)), part).map(|()| sum.update(part))
        })
    });
    read.ok().map(|()| sum.finalize())
}

/// The QPs that may have held requests.
#[derive(Default)]
pub(crate) struct LateQps(Mutex<BTreeSet<Qpn>>);

impl LateQps {
    /// The QP's lock is held.
    pub fn insert(&self, qpn: Qpn) {
        lock(&self.0).insert(qpn);
    }

    pub fn release(&self, links: &Links, qps: &QpTable, is_wanted: impl Fn(Tid, Instant) -> bool) {
        let qpns = lock(&self.0).clone();
        for qpn in qpns {
            let found = qps.with(qpn, |inner| {
                for send in inner.held.release(&links.services, &mut inner.qp, &is_wanted) {
                    inner.explainer(&links.services).report_changed_buffer(&send);
                }
                inner.transmit(links);
                if inner.held.0.is_empty() {
                    lock(&self.0).remove(&qpn);
                }
            });
            if found.is_none() {
                lock(&self.0).remove(&qpn);
            }
        }
    }
}
