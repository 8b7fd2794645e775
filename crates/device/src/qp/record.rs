//! Keeping a QP's record up to date. Posts and polls write it only when the QP fails.

use std::sync::Arc;

use control::Name;
use control::records::{Detail, Peer};
use queue::{QpState, QueuePair};

use crate::diag::Record;
use crate::host::HostView;
use crate::link::Route;

pub(crate) struct QpRecord {
    record: Arc<Record>,
    pub(super) device: Name,
    /// The state that the record shows.
    pub(super) state: QpState,
}

impl QpRecord {
    pub fn new(record: Arc<Record>, device: Name) -> Self {
        Self { record, device, state: QpState::Reset }
    }

    #[cold]
    pub(super) fn update(&mut self, host: &HostView, qp: &QueuePair, route: Option<&Route>) {
        let now = qp.attributes();
        let peer = route.map(Route::uses_packets).map(|by_packets| Peer {
            qpn: now.destination.get(),
            gid: now.vector.destination,
            by_packets,
            is_remote: by_packets && host.get().owner(now.vector.destination).is_none(),
        });
        self.record.amend(|object| {
            let Detail::Qp(detail) = &mut object.detail else { return };
            (detail.sq_psn, detail.rq_psn) = (now.sq_psn.get(), now.rq_psn.get());
            (detail.state, detail.peer) = (now.state.to_string(), peer);
        });
        self.state = now.state;
    }
}
