//! The counts that a QP leaves for `softverbs stat`.

use control::records::Meter;
use control::survey::{Counter, Counters};
use queue::{QueuePair, Traffic, Troubles};

use crate::Result;
use crate::diag::Reporter;

/// Copies a QP's counts to shared memory. That comes before the completion that they include,
/// because the application may exit as soon as it sees one.
pub(crate) struct Counts {
    meter: Meter,
    noted: Troubles,
}

impl Counts {
    pub fn new(reporter: &Reporter, device: &str) -> Result<Self> {
        let meter = Meter::new(&reporter.ledger, device)?;
        Ok(Self { meter, noted: Troubles::default() })
    }

    #[inline(always)]
    pub fn note_sends(&self, qp: &QueuePair) {
        let Traffic { requests, bytes } = qp.sent();
        self.meter.set(Counter::Sends, requests);
        self.meter.set(Counter::SendBytes, bytes);
    }

    #[inline(always)]
    pub fn note_receives(&self, qp: &QueuePair) {
        let Traffic { requests, bytes } = qp.received();
        self.meter.set(Counter::Receives, requests);
        self.meter.set(Counter::ReceiveBytes, bytes);
    }

    #[inline(always)]
    pub fn note_all(&mut self, qp: &QueuePair) {
        self.note_sends(qp);
        self.note_receives(qp);
        if self.noted != qp.troubles {
            self.note_troubles(qp);
        }
    }

    #[cold]
    fn note_troubles(&mut self, qp: &QueuePair) {
        self.noted = qp.troubles;
        let counters = counters(qp);
        Counter::ALL.into_iter().for_each(|(it, _)| self.meter.set(it, counters[it]));
    }
}

pub(crate) fn counters(qp: &QueuePair) -> Counters {
    let (troubles, mut counters) = (&qp.troubles, Counters::default());
    for (counter, _) in Counter::ALL {
        counters[counter] = match counter {
            Counter::Sends => qp.sent().requests,
            Counter::SendBytes => qp.sent().bytes,
            Counter::Receives => qp.received().requests,
            Counter::ReceiveBytes => qp.received().bytes,
            Counter::Timeouts => troubles.timeouts,
            Counter::Probes => troubles.probes,
            Counter::SequenceNaks => troubles.sequence_naks,
            Counter::NotReadyNaks => troubles.not_ready_naks,
            Counter::RetriesExceeded => troubles.retries_exceeded,
            Counter::NotReadyRetriesExceeded => troubles.not_ready_retries_exceeded,
            Counter::Failed => troubles.failed,
            Counter::Flushed => troubles.flushed,
            Counter::Refused => troubles.refused,
        };
    }
    counters
}
