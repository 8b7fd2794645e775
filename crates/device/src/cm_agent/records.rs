//! The record and the GID reference of each id, which follow the manager after each step.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Instant;

use cm::{ConnectionState, IdKey, Manager, QpType};
use control::GidEntry;
use control::records::{CmIdDetail, Detail, Label, Origin};
use control::stats::{Handshake, PendingEvents};
use wire::Qpn;

use super::{Agent, Location};
use crate::diag::{GidRef, Record, Reporter, for_library, say};
use crate::services::Services;
use crate::{Kind, Result, lock};

#[derive(Default)]
pub(super) struct Records {
    by_id: BTreeMap<IdKey, Tracked>,
    /// Under chaos, the QP of each id that has accepted, and is not established yet.
    accepting: BTreeMap<IdKey, Qpn>,
}

/// Only the id holds a reference to its GID, so an event that is never read leaks none.
struct Tracked {
    source: Option<GidRef>,
    record: Record,
    /// Its QP, if that has a peer on loopback.
    loopback_qp: Option<Qpn>,
}

impl Records {
    pub fn follow(&mut self, services: &Services, manager: &mut Manager<Location>) {
        while let Some((key, id)) = manager.next_change() {
            match id.map(|id| self.update(services, key, id)) {
                None => {
                    let qp = self.by_id.remove(&key).and_then(|tracked| tracked.loopback_qp);
                    qp.into_iter().for_each(|qpn| services.host.set_loopback_peer(qpn, None));
                }
                Some(Ok(())) => {}
                Some(Err(error)) => {
                    say(format_args!("a CM id is destroyed, as it can have no record: {error}"));
                    manager.destroy_id(key, Instant::now());
                }
            }
            if services.settings.chaos.is_some() {
                self.follow_accept(manager, key);
            }
        }
    }

    fn follow_accept(&mut self, manager: &Manager<Location>, key: IdKey) {
        match (manager.connection(key), manager.id(key).map(|id| id.qpn)) {
            (Some((ConnectionState::RepSent, _)), Ok(Some(qpn))) => self.accepting.insert(key, qpn),
            _ => self.accepting.remove(&key),
        };
    }

    pub fn hand_over(&self, reporter: &Reporter, key: IdKey) -> Result<()> {
        let Some(Tracked { record, .. }) = self.by_id.get(&key) else { return Ok(()) };
        record.amend(|object| object.origin = Origin::Application);
        record.note_stack(reporter)
    }

    fn update(&mut self, services: &Services, key: IdKey, id: &cm::Id<Location>) -> Result<()> {
        let (label, reporter) = (Label { kind: Kind::CmId, id: key.0 }, &*services.reporter);
        let tracked = match self.by_id.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let record = for_library(|| Record::new(reporter, label, None, None))?;
                entry.insert(Tracked { source: None, record, loopback_qp: None })
            }
        };
        let peer = id.peer.map(|it| it.ip().to_canonical()).filter(|it| it.is_loopback());
        let qp = id.qpn.filter(|_| peer.is_some() && id.qp_type == QpType::Rc);
        if tracked.loopback_qp != qp {
            tracked.loopback_qp.iter().for_each(|qpn| services.host.set_loopback_peer(*qpn, None));
            qp.iter().for_each(|qpn| services.host.set_loopback_peer(*qpn, peer.map(Into::into)));
            tracked.loopback_qp = qp;
        }
        let mut device = None;
        if let Some(port) = &id.port {
            let Location { device: place, gid_index: index } = &port.device;
            let entry = GidEntry { interface: place.interface, index: *index, gid: port.gid };
            if tracked.source.as_ref().is_none_or(|held| held.entry != entry) {
                tracked.source = Some(GidRef::new(reporter, &place.name, entry, label)?);
                device = Some(reporter.record_file.device(&place.name)?);
            }
        } else {
            tracked.source = None;
        }
        tracked.record.amend(|object| {
            object.device = device.or(object.device);
            object.detail = Detail::CmId(CmIdDetail {
                state: id.state.to_string(),
                space: id.space,
                qpn: id.qpn.map(|qpn| qpn.get()),
                qp_type: if id.qp_type == QpType::Rc { "RC" } else { "UD" }.to_owned(),
                source: id.local,
                destination: id.peer,
            });
        });
        Ok(())
    }
}

impl Agent {
    /// Under chaos, whether `qpn` is of an id that has accepted, and is not established yet.
    pub fn is_accepting(&self, qpn: Qpn) -> bool {
        lock(&self.records).accepting.values().any(|it| *it == qpn)
    }

    /// Makes [`Self::is_accepting`] false, for a QP whose peer is slow to send its RTU.
    pub fn forget_accept(&self, qpn: Qpn) {
        lock(&self.records).accepting.retain(|_, it| *it != qpn);
    }

    pub fn handshakes(&self, services: &Services) -> BTreeMap<u64, Handshake> {
        use ConnectionState::*;
        let handshake = |(IdKey(id), state)| match state {
            ReqSent | SidrReqSent => Some((id, Handshake::AwaitsReply)),
            ReqReceived | SidrReqReceived => Some((id, Handshake::MustAccept)),
            RepReceived => Some((id, Handshake::MustEstablish)),
            RepSent => Some((id, Handshake::AwaitsReadyToUse)),
            Established | DreqSent | DreqReceived | Timewait | Idle => None,
        };
        self.step(services, |state| {
            state.manager.connection_states().filter_map(handshake).collect()
        })
    }

    pub fn pending_events(&self, services: &Services) -> Vec<PendingEvents> {
        let mut counts = BTreeMap::<_, (u64, i64)>::new();
        self.step(services, |state| {
            for (id, event, fetched) in state.manager.pending_events() {
                let (unread, unacknowledged) = counts.entry((id, event.name())).or_default();
                if fetched { *unacknowledged += 1 } else { *unread += 1 }
            }
        });
        let pending = |((IdKey(id), event), (unread, unacknowledged)): ((_, &str), _)| {
            let object = Label { kind: Kind::CmId, id };
            PendingEvents { object, event: event.into(), unread, unacknowledged }
        };
        counts.into_iter().map(pending).collect()
    }
}
