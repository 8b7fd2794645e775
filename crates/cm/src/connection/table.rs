//! All of a process's connections, and the indices that follow from their states.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use wire::cm::{Addressee, CommId, Datagram, EndKey, Role};
use wire::{Gid, Qpn, Slot};

use super::{Connection, State};
use crate::Output;

/// A QP of a peer. Linux tells hosts apart by GUID alone, but ours follows from the interface, so
/// hosts on ipvlan, tun or WireGuard can have the same one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PeerQp {
    pub address: Gid,
    pub guid: u64,
    pub qpn: Qpn,
}

/// Trees give their memory back, so a burst of connections in timewait leaves none behind.
pub(crate) struct Connections {
    slot: Slot,
    last_serial: u32,
    by_id: BTreeMap<CommId, Box<Connection>>,
    /// Passive ends, through timewait, so that a repeated request is known for what it is.
    by_request: BTreeMap<EndKey, CommId>,
    /// Until timewait. A second connection to one of these QPs shows the first to be stale.
    by_peer_qp: BTreeMap<PeerQp, CommId>,
    deadlines: BTreeSet<(Instant, CommId)>,
}

impl Connections {
    pub fn new(slot: Slot, first_serial: u32) -> Self {
        Self {
            slot,
            last_serial: first_serial,
            by_id: BTreeMap::new(),
            by_request: BTreeMap::new(),
            by_peer_qp: BTreeMap::new(),
            deadlines: BTreeSet::new(),
        }
    }

    /// Ids are used in turn, so that a late message is unlikely to find a new end.
    pub fn unused_id(&mut self) -> CommId {
        loop {
            self.last_serial = self.last_serial.wrapping_add(1);
            let id = CommId::in_slot(self.slot, self.last_serial);
            if !self.by_id.contains_key(&id) {
                return id;
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
            && self.by_request.is_empty()
            && self.by_peer_qp.is_empty()
            && self.deadlines.is_empty()
    }

    pub fn get(&self, id: CommId) -> Option<&Connection> {
        self.by_id.get(&id).map(Box::as_ref)
    }

    /// The end that `datagram` is for.
    pub fn find(&self, datagram: &Datagram) -> Option<CommId> {
        let id = match datagram.addressee() {
            Addressee::Id(id) => id,
            Addressee::Passive(key) => *self.by_request.get(&key)?,
        };
        self.by_id.get(&id)?.is_from_peer(datagram).then_some(id)
    }

    pub fn connected_to(&self, qp: PeerQp) -> Option<CommId> {
        self.by_peer_qp.get(&qp).copied()
    }

    /// The ends whose peer is known, and passes `test` by its address and id.
    pub fn with_peer(&self, test: impl Fn(Gid, CommId) -> bool) -> Vec<CommId> {
        let known = self.by_id.values().filter(|end| end.ids.receiver != CommId::UNKNOWN);
        known
            .filter(|end| test(end.peer_address, end.ids.receiver))
            .map(|end| end.ids.sender)
            .collect()
    }

    pub fn next_deadline(&self) -> Option<(Instant, CommId)> {
        self.deadlines.first().copied()
    }

    pub fn insert(&mut self, connection: Connection, outputs: &mut Vec<Output>) {
        outputs.push(Output::OnExitMessage(connection.key, connection.farewell()));
        self.file(Box::new(connection));
    }

    /// The only way to change a connection, so that its index entries and its on-exit message cannot lag.
    pub fn update<T>(
        &mut self,
        id: CommId,
        outputs: &mut Vec<Output>,
        change: impl FnOnce(&mut Connection) -> T,
    ) -> Option<T> {
        let mut connection = self.take(id)?;
        let on_exit_message = connection.farewell();
        let result = change(&mut connection);
        if connection.farewell() != on_exit_message {
            outputs.push(Output::OnExitMessage(connection.key, connection.farewell()));
        }
        if connection.owner.is_some() || connection.state != State::Idle {
            self.file(connection);
        }
        Some(result)
    }

    fn file(&mut self, connection: Box<Connection>) {
        let id = connection.ids.sender;
        self.by_request.extend(connection.request_entry().map(|key| (key, id)));
        self.by_peer_qp.extend(connection.peer_qp_entry().map(|key| (key, id)));
        self.deadlines.extend(connection.deadline().map(|due| (due, id)));
        self.by_id.insert(id, connection);
    }

    fn take(&mut self, id: CommId) -> Option<Box<Connection>> {
        let connection = self.by_id.remove(&id)?;
        connection.request_entry().map(|key| self.by_request.remove(&key));
        connection.peer_qp_entry().map(|key| self.by_peer_qp.remove(&key));
        connection.deadline().map(|due| self.deadlines.remove(&(due, id)));
        Some(connection)
    }
}

impl Connection {
    fn request_entry(&self) -> Option<EndKey> {
        (self.key.role == Role::Passive && self.state != State::Idle).then_some(self.key)
    }

    fn peer_qp_entry(&self) -> Option<PeerQp> {
        let guid =
            self.peer_guid.filter(|_| !matches!(self.state, State::Timewait | State::Idle))?;
        Some(PeerQp { address: self.peer_address, guid, qpn: self.terms.peer_qpn })
    }
}
