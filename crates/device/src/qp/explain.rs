//! Telling the user why a QP's work has failed, with all that its link knows.

use queue::{Cause, Failure, Ground, Key, Objection, Operation, Posted, QpType, Refusal, Silence};

use super::Live;
use super::live::Route;
use crate::engine::Engine;
use crate::{Kind, say};

/// UCX's mark for a device that has no flush key, which some of its releases use as a key.
const UCX_NO_FLUSH_KEY: Key = Key(0xff);
const UCX_FENCE: &str = "it reads address 0 with rkey 0xff, as UCX's fence does on a device that \
    has no flush key; set UCX_FENCE_MODE=ep_based";

fn is_ucx_fence(send: &Posted) -> bool {
    let Operation::Read { remote } = send.operation else { return false };
    remote.iova == 0 && remote.key == UCX_NO_FLUSH_KEY
}

impl Live {
    #[cold]
    pub(super) fn explain_failures(&mut self, engine: &Engine) {
        for failure in std::mem::take(&mut self.qp.failures) {
            let (line, is_misuse) = match failure {
                Failure::Send { send, cause } => {
                    let (request, status) = (self.name_request(&send), cause.status());
                    let why = self.elaborate(&send, &cause).unwrap_or_else(|| cause.to_string());
                    (format!("{request}: {status}: {why}"), cause.is_misuse())
                }
                Failure::Request { objection, receive } => {
                    let what = match receive {
                        Some((status, wr_id)) => format!("wr_id {wr_id} RECV: {status}"),
                        None => self.name_refusal(&objection),
                    };
                    let (qpn, advice) = (self.qp.qpn(), objection.advice());
                    (
                        format!("qp {qpn} {what}: {objection}; {advice}"),
                        objection.ground.is_misuse(),
                    )
                }
                Failure::Stalled { send, seconds } => {
                    let (request, peer) =
                        (self.name_request(&send), self.qp.attributes().destination);
                    let why = format!("the peer, qp {peer}, has no receive posted");
                    (format!("{request} has been waiting for {seconds} s: {why}"), false)
                }
            };
            match is_misuse {
                true => engine.report_misuse(Some(self.device()), Kind::Qp, line),
                false => say(line),
            }
        }
    }

    pub(super) fn name_request(&self, send: &Posted) -> String {
        format!("qp {} wr_id {} {}", self.qp.qpn(), send.wr_id, send.operation.opcode())
    }

    fn name_refusal(&self, objection: &Objection) -> String {
        let peer = self.qp.attributes().destination;
        match (self.qp.config().qp_type, objection.ground) {
            (QpType::Ud, _) => "dropped a datagram".into(),
            (QpType::Uc, _) => format!("dropped a message from qp {peer}"),
            (_, Ground::Memory(_) | Ground::Invalidate(..)) => {
                format!("refused a request from qp {peer}: QP_ACCESS_ERR")
            }
            _ => format!("refused a request from qp {peer}: QP_REQ_ERR"),
        }
    }

    /// A better reason than the requester alone can give.
    fn elaborate(&self, send: &Posted, cause: &Cause) -> Option<String> {
        match (cause, &self.route) {
            (Cause::Refused(Refusal::NoReceive), _) => None,
            (Cause::Refused(Refusal::Access), _) if is_ucx_fence(send) => Some(UCX_FENCE.into()),
            (Cause::Refused(_), Route::Local(route)) => route.peer_says.clone(),
            (Cause::Refused(Refusal::Access), _) => send.operation.remote().map(|remote| {
                format!(
                    "{} bytes at {:#x} with rkey {}: {cause}",
                    send.len, remote.iova, remote.key
                )
            }),
            (Cause::Silence(silence), _) => self.explain_silence(silence),
            _ => None,
        }
    }

    fn explain_silence(&self, silence: &Silence) -> Option<String> {
        let (peer, mtu) = (self.qp.attributes().destination, self.qp.attributes().mtu);
        match &self.route {
            _ if self.device().engine().is_partitioned() => Some("a partition was injected".into()),
            _ if !self.port_up => Some("the port is down".into()),
            Route::Local(route) if route.peer_has_ended => {
                Some(format!("the process of the peer, qp {peer}, has ended"))
            }
            Route::Local(route) if route.link.is_none() => {
                Some(format!("no process on this host has a qp {peer}; check dest_qp_num"))
            }
            _ if silence.psns.is_some() => None,
            Route::Local(route) => route.peer_says.clone(),
            Route::Wire(_) if mtu > self.port_mtu => Some(format!(
                "path_mtu is {} bytes, but the port carries only {}; use the port's active_mtu",
                mtu.bytes(),
                self.port_mtu.bytes()
            )),
            Route::Wire(route) => route.bounce(silence.timeout * silence.tries.into()),
            Route::None => None,
        }
    }
}
