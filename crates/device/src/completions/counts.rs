//! The counts that a QP leaves for `softverbs stat`.

use control::records::CounterCell;
use control::stats::{Counter, Counters};
use queue::{ErrorCounters, QueuePair, Traffic};

use crate::Result;
use crate::diag::Reporter;

/// Copies a QP's counts to shared memory. That comes before the completion that they include,
/// because the application may exit as soon as it sees one.
pub(crate) struct Counts {
    counter_cell: CounterCell,
    noted: ErrorCounters,
}

impl Counts {
    pub fn new(reporter: &Reporter, device: &str) -> Result<Self> {
        let counter_cell = CounterCell::new(&reporter.record_file, device)?;
        Ok(Self { counter_cell, noted: ErrorCounters::default() })
    }

    #[inline(always)]
    pub fn note_sends(&self, qp: &QueuePair) {
        let Traffic { requests, bytes } = qp.sent();
        self.counter_cell.set(Counter::Sends, requests);
        self.counter_cell.set(Counter::SendBytes, bytes);
    }

    #[inline(always)]
    pub fn note_receives(&self, qp: &QueuePair) {
        let Traffic { requests, bytes } = qp.received();
        self.counter_cell.set(Counter::Receives, requests);
        self.counter_cell.set(Counter::ReceiveBytes, bytes);
    }

    #[inline(always)]
    pub fn note_all(&mut self, qp: &QueuePair) {
        self.note_sends(qp);
        self.note_receives(qp);
        if self.noted != qp.errors {
            self.note_errors(qp);
        }
    }

    #[cold]
    fn note_errors(&mut self, qp: &QueuePair) {
        self.noted = qp.errors;
        let counters = counters(qp);
        Counter::ALL.into_iter().for_each(|(it, _)| self.counter_cell.set(it, counters[it]));
    }
}

pub(crate) fn counters(qp: &QueuePair) -> Counters {
    let (errors, mut counters) = (&qp.errors, Counters::default());
    for (counter, _) in Counter::ALL {
        counters[counter] = match counter {
            Counter::Sends => qp.sent().requests,
            Counter::SendBytes => qp.sent().bytes,
            Counter::Receives => qp.received().requests,
            Counter::ReceiveBytes => qp.received().bytes,
            Counter::Timeouts => errors.timeouts,
            Counter::Probes => errors.probes,
            Counter::SequenceNaks => errors.sequence_naks,
            Counter::RnrNaks => errors.rnr_naks,
            Counter::RetriesExceeded => errors.retries_exceeded,
            Counter::RnrRetriesExceeded => errors.rnr_retries_exceeded,
            Counter::Failed => errors.failed,
            Counter::Flushed => errors.flushed,
            Counter::Refused => errors.refused,
        };
    }
    counters
}
