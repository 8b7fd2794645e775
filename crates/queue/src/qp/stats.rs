//! What a QP has done and holds, for whoever inspects it.

use super::Receives;
use crate::{QueuePair, Status};

/// Only failures and retries are counted as they happen. Successes follow from the queues' cursors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ErrorCounters {
    pub timeouts: u64,
    /// Resends on the wire that did not wait for the timeout.
    pub probes: u64,
    pub sequence_naks: u64,
    pub rnr_naks: u64,
    pub retries_exceeded: u64,
    pub rnr_retries_exceeded: u64,
    /// Error completions other than flushes.
    pub failed: u64,
    pub flushed: u64,
    /// The peer's requests that were invalid or not allowed.
    pub refused: u64,
    /// Requests that left their queue without success.
    pub(super) lost_sends: u64,
    pub(super) lost_receives: u64,
}

impl ErrorCounters {
    #[cold]
    pub(super) fn count(&mut self, status: Status) {
        *if status == Status::Flushed { &mut self.flushed } else { &mut self.failed } += 1;
        self.retries_exceeded += u64::from(status == Status::RetryExceeded);
        self.rnr_retries_exceeded += u64::from(status == Status::RnrRetryExceeded);
    }
}

/// The requests of one queue that have succeeded.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub requests: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct QueueDepths {
    pub unfinished_sends: u32,
    /// Finished sends whose slots wait for a signaled one.
    pub unreported_sends: u32,
    /// `None` with an SRQ.
    pub posted_receives: Option<u32>,
}

impl QueuePair {
    #[inline(always)]
    pub fn sent(&self) -> Traffic {
        let requests = self.sends.retired() - self.errors.lost_sends;
        Traffic { requests, bytes: self.send_bytes }
    }

    #[inline(always)]
    pub fn received(&self) -> Traffic {
        let taken = match &self.receives {
            Receives::Own(queue) => queue.taken(),
            Receives::Shared(_) | Receives::Domain(..) => self.shared_claims,
        };
        let requests = taken - u64::from(self.claimed) - self.errors.lost_receives;
        Traffic { requests, bytes: self.receive_bytes }
    }

    pub fn depths(&self) -> QueueDepths {
        let posted_receives = match &self.receives {
            Receives::Own(queue) => Some(queue.posted() + u32::from(self.claimed)),
            Receives::Shared(_) | Receives::Domain(..) => None,
        };
        QueueDepths {
            unfinished_sends: self.sends.unfinished(),
            unreported_sends: self.sends.unreported(),
            posted_receives,
        }
    }
}
