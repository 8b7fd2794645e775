//! Telling the user why a QP's work has failed, with all that its link knows.

use control::Name;
use queue::{
    Cause, Failure, Key, NakReason, Operation, QpType, QueuePair, Refusal, ResponderError, SendWqe,
};

use crate::Kind;
use crate::diag::say;
use crate::link::{Connection, QpPort, Route};
use crate::services::Services;

/// UCX's mark for a device that has no flush key, which some of its releases use as a key.
const UCX_NO_FLUSH_KEY: Key = Key(0xff);
const UCX_FENCE: &str = "it reads address 0 with rkey 0xff, as UCX's fence does on a device that \
    has no flush key; set UCX_FENCE_MODE=ep_based";

fn is_ucx_fence(send: &SendWqe) -> bool {
    let Operation::Read { remote } = send.operation else { return false };
    remote.iova == 0 && remote.key == UCX_NO_FLUSH_KEY
}

pub(super) struct Explainer<'a> {
    pub services: &'a Services,
    pub qp: &'a QueuePair,
    pub route: Option<&'a Route>,
    pub port: &'a QpPort,
    pub device: &'a Name,
}

impl Explainer<'_> {
    #[cold]
    pub fn report(&self, failure: Failure) {
        let (line, is_misuse) = match failure {
            Failure::Send { send, cause } => {
                let (request, status) = (self.name_request(&send), cause.status());
                let why = self.elaborate(&send, &cause).unwrap_or_else(|| cause.to_string());
                (format!("{request}: {status}: {why}"), cause.is_misuse())
            }
            Failure::Request { responder_error, receive } => {
                let what = match receive {
                    Some((status, wr_id)) => format!("wr_id {wr_id} RECV: {status}"),
                    None => self.name_refusal(&responder_error),
                };
                let (qpn, advice) = (self.qp.qpn(), responder_error.advice());
                (
                    format!("qp {qpn} {what}: {responder_error}; {advice}"),
                    responder_error.reason.is_misuse(),
                )
            }
            Failure::Stalled { send, seconds } => {
                let (request, peer) = (self.name_request(&send), self.qp.attributes().destination);
                let why = format!("the peer, qp {peer}, has no receive posted");
                (format!("{request} has been waiting for {seconds} s: {why}"), false)
            }
        };
        match is_misuse {
            true => self.report_misuse(line),
            false => say(line),
        }
    }

    pub fn report_changed_buffer(&self, send: &SendWqe) {
        self.report_misuse(format!(
            "{}: its buffer of {} bytes changed while it was outstanding; wait for its \
             completion, or send it inline",
            self.name_request(send),
            send.len
        ));
    }

    fn report_misuse(&self, line: String) {
        self.services.reporter.report_misuse(Some(self.device), Kind::Qp, line);
    }

    fn name_request(&self, send: &SendWqe) -> String {
        format!("qp {} wr_id {} {}", self.qp.qpn(), send.wr_id, send.operation.opcode())
    }

    fn name_refusal(&self, responder_error: &ResponderError) -> String {
        let peer = self.qp.attributes().destination;
        match (self.qp.config().qp_type, responder_error.reason) {
            (QpType::Ud, _) => "dropped a datagram".into(),
            (QpType::Uc, _) => format!("dropped a message from qp {peer}"),
            (_, NakReason::Memory(_) | NakReason::Invalidate(..)) => {
                format!("refused a request from qp {peer}: QP_ACCESS_ERR")
            }
            _ => format!("refused a request from qp {peer}: QP_REQ_ERR"),
        }
    }

    /// A better reason than the requester alone can give.
    fn elaborate(&self, send: &SendWqe, cause: &Cause) -> Option<String> {
        match cause {
            Cause::Refused(Refusal::NoReceive) => None,
            Cause::Refused(Refusal::Access) if is_ucx_fence(send) => Some(UCX_FENCE.into()),
            Cause::Refused(refusal) => self.route?.explain_refusal(cause).or_else(|| {
                let remote = send.operation.remote().filter(|_| *refusal == Refusal::Access)?;
                let (len, iova, key) = (send.len, remote.iova, remote.key);
                Some(format!("{len} bytes at {iova:#x} with rkey {key}: {cause}"))
            }),
            Cause::AckTimeout(_) if self.services.host.is_partitioned() => {
                Some("a partition was injected".into())
            }
            Cause::AckTimeout(_) if !self.port.is_up => Some("the port is down".into()),
            Cause::AckTimeout(ack_timeout) => {
                self.route?.explain_timeout(self.services, self.qp, self.port, ack_timeout)
            }
            _ => None,
        }
    }
}
