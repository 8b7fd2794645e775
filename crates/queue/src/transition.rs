//! Which state changes exist, and which attributes each takes.

use crate::QpState::{self, Err as Failed, Init, Reset, Rtr, Rts, Sqd, Sqe};
use crate::{Error, Mask as M, QpType};

pub(crate) fn check(qp_type: QpType, from: QpState, to: QpState, mask: M) -> Result<(), Error> {
    // Linux overlooks the bits of the half that an XRC QP lacks.
    let mask = mask.difference(match qp_type {
        QpType::XrcSend => M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER,
        QpType::XrcRecv => M::MAX_QP_RD_ATOMIC | M::RETRY_CNT | M::RNR_RETRY,
        _ => M::empty(),
    });
    let (required, optional) =
        masks(qp_type, from, to).ok_or(Error::NoTransition { qp_type, from, to })?;
    let missing = required.difference(mask);
    let extra = mask.difference(required | optional | M::STATE);
    if !missing.is_empty() {
        Err(Error::MaskLacks { from, to, missing })
    } else if !extra.is_empty() {
        Err(Error::MaskExceeds { from, to, extra })
    } else {
        Ok(())
    }
}

/// The required and the optional attributes. RoCE has no alternate path.
fn masks(qp_type: QpType, from: QpState, to: QpState) -> Option<(M, M)> {
    let none = M::empty();
    let only = |applies: bool, mask: M| if applies { mask } else { none };
    let reliable = |mask| only(qp_type.is_reliable(), mask);
    let asking = |mask| only(matches!(qp_type, QpType::Rc | QpType::XrcSend), mask);
    let answering = |mask| only(matches!(qp_type, QpType::Rc | QpType::XrcRecv), mask);
    let connected = |mask| only(qp_type != QpType::Ud, mask);

    let rights = if qp_type == QpType::Ud { M::QKEY } else { M::ACCESS_FLAGS };
    let initial = M::PKEY_INDEX | M::PORT | rights;
    let running = rights | connected(M::PATH_MIG_STATE) | answering(M::MIN_RNR_TIMER);
    let responder = answering(M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER);
    let requester =
        reliable(M::TIMEOUT) | asking(M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC);
    Some(match (from, to) {
        (Reset, Failed) => return None,
        (_, Reset | Failed) => (none, none),
        (Reset, Init) => (initial, none),
        (Init, Init) => (none, initial),
        (Init, Rtr) => (
            connected(M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN) | responder,
            M::PKEY_INDEX | rights,
        ),
        (Rtr, Rts) => (M::SQ_PSN | requester, M::CUR_STATE | running),
        (Rts | Sqd, Rts) => (none, M::CUR_STATE | running),
        (Rts, Sqd) => (none, M::EN_SQD_ASYNC_NOTIFY),
        (Sqd, Sqd) => {
            let path = M::PKEY_INDEX | connected(M::AV) | reliable(M::PORT);
            (none, path | running | requester | responder)
        }
        (Sqe, Rts) => (none, M::CUR_STATE | rights),
        _ => return None,
    })
}
