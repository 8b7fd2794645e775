//! A QP as a survey shows it.

use control::survey::{Counter, Counters, QpGauge, Unfinished};

use super::Live;

impl Live {
    pub fn gauge(&mut self) -> QpGauge {
        let (attributes, gauge, troubles) = (self.attributes(), self.qp.gauge(), self.qp.troubles);
        let mut counters = Counters::default();
        for (counter, _) in Counter::ALL {
            counters[counter] = match counter {
                Counter::Sends => gauge.sends,
                Counter::SendBytes => gauge.send_bytes,
                Counter::Receives => gauge.receives,
                Counter::ReceiveBytes => gauge.receive_bytes,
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
        QpGauge {
            sq_psn: attributes.sq_psn.get(),
            rq_psn: attributes.rq_psn.get(),
            unfinished_sends: gauge.unfinished_sends,
            unreported_sends: gauge.unreported_sends,
            posted_receives: gauge.posted_receives,
            oldest: self.qp.send(self.qp.oldest_send()).map(|send| Unfinished {
                wr_id: send.wr_id,
                operation: send.operation.opcode().to_string().as_str().into(),
                len: send.len,
            }),
            awaits_receive: self.route.transport().is_some_and(|(it, _)| it.awaits_receive()),
            port_up: self.port_up,
            counters,
        }
    }
}
