//! Telling the user why a QP's work has failed, with all that its link knows.

use control::{Name, Rule};
use queue::{
    AckTimeout, Cause, Failure, Key, NakReason, Operation, QpType, QueuePair, Refusal,
    ResponderError, SendWqe, SqIndex,
};

use super::monitored::Monitored;
use crate::Kind;
use crate::diag::{Misuse, say};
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
    pub monitored: Option<&'a Monitored>,
}

impl Explainer<'_> {
    #[cold]
    pub fn report(&self, failure: Failure) {
        match failure {
            Failure::Send { index, send, cause } => self.report_request(index, &send, &cause),
            Failure::Request { responder_error, receive } => {
                let what = match receive {
                    Some((status, wr_id)) => format!("wr_id {wr_id} RECV: {status}"),
                    None => self.name_refusal(&responder_error),
                };
                let (qpn, advice, reason) =
                    (self.qp.qpn(), responder_error.advice(), responder_error.reason);
                let line = format!("qp {qpn} {what}: {responder_error}; {advice}");
                match reason.is_misuse() {
                    true => self.report_misuse(reason.rule(), None, line),
                    false => say(format_args!("{line} {}", reason.rule())),
                }
            }
            Failure::Stalled { send, seconds } => {
                let (request, peer) = (self.name_request(&send), self.qp.attributes().destination);
                say(format_args!(
                    "{request} has been waiting for {seconds} s: the peer, qp {peer}, has no receive posted"
                ));
            }
        }
    }

    fn report_request(&self, index: SqIndex, send: &SendWqe, cause: &Cause) {
        let (rule, why) = self.elaborate(send, cause).unwrap_or_else(|| (None, cause.to_string()));
        let line = format!("{}: {}: {why}", self.name_request(send), cause.status());
        let ownership = &self.services.monitors().ownership;
        let is_explained = matches!(cause, Cause::Buffer(_))
            && ownership.explains_failure(self.qp.qpn(), send.wr_id);
        match (cause, rule.or(cause.rule())) {
            (Cause::Refused(Refusal::NoReceive), _) => {
                say(format_args!("{line} {}", Rule::ReceiveFirst))
            }
            // The peer's receive is at fault, and its own process reports that.
            (Cause::Refused(Refusal::Operation), _) | (_, None) => say(line),
            _ if is_explained => say(line),
            (_, Some(rule)) => self.report_misuse(rule, Some(index), line),
        }
    }

    fn report_misuse(&self, rule: Rule, request: Option<SqIndex>, line: String) {
        let stack = request.and_then(|index| self.monitored?.stack_of(index));
        let misuse = Misuse { rule, subject: Kind::Qp, device: Some(self.device), stack };
        self.services.reporter.report(misuse, line);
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

    /// A better reason than the requester alone can give, and the rule if that shows one.
    fn elaborate(&self, send: &SendWqe, cause: &Cause) -> Option<(Option<Rule>, String)> {
        let mtu = self.qp.attributes().mtu;
        let why = match cause {
            Cause::Refused(Refusal::NoReceive) => return None,
            Cause::Refused(Refusal::Access) if is_ucx_fence(send) => UCX_FENCE.into(),
            Cause::Refused(refusal) => {
                if let Some(explained) = self.route?.explain_refusal(cause) {
                    return Some(explained);
                }
                let remote = send.operation.remote().filter(|_| *refusal == Refusal::Access)?;
                let (len, iova, key) = (send.len, remote.iova, remote.key);
                format!("{len} bytes at {iova:#x} with rkey {key}: {cause}")
            }
            Cause::AckTimeout(_) if self.port.is_partitioned => "a partition was injected".into(),
            Cause::AckTimeout(_) if !self.port.is_up() => "the port is down".into(),
            Cause::AckTimeout(AckTimeout { psns: None, .. })
                if !self.port.carries(mtu, send.len) =>
            {
                let (ours, ports) = (mtu.bytes(), self.port.mtu.bytes());
                let why = format!(
                    "path_mtu is {ours} bytes, but the port carries only {ports}; use the port's active_mtu"
                );
                return Some((Some(Rule::PathMtu), why));
            }
            Cause::AckTimeout(ack_timeout) => {
                self.route?.explain_timeout(self.services, self.port, ack_timeout)?
            }
            _ => return None,
        };
        Some((None, why))
    }
}
