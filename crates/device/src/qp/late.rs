//! `--fault late`: a request does not begin until its thread waits, or its time is up. A buffer that
//! was reused too early then shows, as it may on a NIC.

use std::time::{Duration, Instant};

use os::thread::Tid;
use queue::{Address, Memory, Piece, SendFlags, Ticket};

use super::Live;
use crate::engine::{Alarm, Engine};
use crate::{Kind, lock};

pub(super) struct Held {
    ticket: Ticket,
    /// Of what it would have sent when it was posted.
    checksum: Option<u32>,
    thread: Tid,
    due: Instant,
}

impl Live {
    pub(super) fn hold_back(&mut self, engine: &Engine, ticket: Ticket, longest: Duration) {
        // Inline data has been read already.
        if self.qp.send(ticket).is_some_and(|send| !send.flags.contains(SendFlags::INLINE)) {
            let (checksum, due) = (self.checksum(engine, ticket), Instant::now() + longest);
            self.qp.hold_send(ticket, true);
            self.held.push_back(Held { ticket, checksum, thread: Tid::current(), due });
            lock(&engine.late_qps).insert(self.qp.qpn());
            engine.timers.schedule(due, Alarm::Late(self.qp.qpn()));
        }
    }

    /// Lets the requests begin that `is_wanted`, given their thread and their time, and all before.
    fn release_held(&mut self, engine: &Engine, is_wanted: impl Fn(Tid, Instant) -> bool) {
        let last = self.held.iter().rposition(|held| is_wanted(held.thread, held.due));
        let released: Vec<_> = self.held.drain(..last.map_or(0, |last| last + 1)).collect();
        for Held { ticket, checksum, due, .. } in released {
            engine.timers.cancel(due, Alarm::Late(self.qp.qpn()));
            self.qp.hold_send(ticket, false);
            if let (Some(send), Some(now)) = (self.qp.send(ticket), self.checksum(engine, ticket))
                && checksum.is_some_and(|then| then != now)
            {
                let what = format_args!(
                    "{}: its buffer of {} bytes changed while it was outstanding; wait for its \
                     completion, or send it inline",
                    self.name_request(send),
                    send.len
                );
                engine.report_misuse(Some(self.device()), Kind::Qp, what);
            }
        }
        self.advance(engine);
    }

    /// `None` if the request sends no data, or that cannot be read.
    fn checksum(&self, engine: &Engine, ticket: Ticket) -> Option<u32> {
        let send = self.qp.send(ticket).filter(|send| !send.operation.fetches())?;
        let (mut sum, mut buffer) = (crc32fast::Hasher::new(), [0; 4096]);
        let read = self.qp.visit(ticket, 0, send.len, engine, |piece| {
            let Piece::Memory { address, len } = piece else { return Ok(()) };
            (0..len).step_by(buffer.len()).try_for_each(|offset| {
                let part = &mut buffer[..((len - offset) as usize).min(4096)];
                engine.read(Address(address.0 + u64::from(offset)), part).map(|()| sum.update(part))
            })
        });
        read.ok().map(|()| sum.finalize())
    }
}

impl Engine {
    pub(crate) fn release_late(&self, is_wanted: impl Fn(Tid, Instant) -> bool) {
        let qpns = lock(&self.late_qps).clone();
        for qpn in qpns {
            let left = self.qps.with(qpn, |live| {
                live.release_held(self, &is_wanted);
                if live.held.is_empty() {
                    lock(&self.late_qps).remove(&qpn);
                }
            });
            if left.is_none() {
                lock(&self.late_qps).remove(&qpn);
            }
        }
    }

    /// For a thread that is waiting for completions.
    pub(crate) fn release_own_late(&self) {
        if crate::faults::watch_posts() {
            self.release_late(|thread, _| thread == Tid::current());
        }
    }
}
