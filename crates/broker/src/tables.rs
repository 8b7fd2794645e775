//! Keeping the GID tables in step with the kernel's addresses.
//!
//! References are counted where they cost no message: in each process's record file. The broker reads
//! those only when an address could take a deleted entry's slot. So a slot is free the moment
//! that its last holder lets go or dies, and a new broker has nothing to be told.

use std::cell::LazyCell;
use std::collections::HashSet;

use control::connection::Delivery;
use control::protocol::FromBroker;
use control::records::{self, Snapshot};
use control::{GidEntry, Host, Stamp};

use crate::clients::ClientId;
use crate::server::Broker;

impl Broker {
    pub fn follow_changes(&mut self) {
        if self.monitor.changed() {
            self.refresh_host(&self.host.clone());
        }
    }

    /// Reads the interfaces afresh, keeping the GID indices of `earlier`, and announces any change.
    pub fn refresh_host(&mut self, earlier: &Host) {
        // If the kernel cannot list them now, the tables stand until its next announcement.
        let Ok(links) = os::netlink::links() else { return };
        let next = Stamp(self.host.stamp.0.wrapping_add(1));
        let held = LazyCell::new(|| self.held_entries(next));
        let is_held = |entry: &GidEntry| held.as_ref().is_none_or(|held| held.contains(entry));
        let mut host = earlier.following_around(links, &is_held);
        host.stamp = if LazyCell::get(&held).is_some() { next } else { self.host.stamp };
        if host != self.host {
            self.clients.broadcast(&FromBroker::Host(host.clone()), Delivery::Latest);
            let had_only_loopback = !self.host.has_outside_address();
            self.host = host;
            if had_only_loopback && self.host.has_outside_address() {
                self.open_port_for_listeners();
            }
        }
    }

    /// A listener that began with only loopback has left the RoCEv2 port closed, and now has a
    /// device on which other hosts may ask for it.
    fn open_port_for_listeners(&mut self) {
        let is_exposed = |slot| {
            let process = self.clients.processes.get(&slot);
            process.is_some_and(|it| it.reach.default_devices && !it.reach.local)
        };
        if self.cm_router.ports.wildcard_listeners().any(is_exposed) {
            // No call is waiting to be told of a failure, and `doctor` names the cause.
            let _ = self.cm_router.qp1.open();
        }
    }

    /// Tells a process that has just come which tables are current.
    pub fn announce_stamp(&self, id: ClientId) {
        if let Some(record_file) = self.clients.record_file(id) {
            let _ = records::announce(record_file, self.host.stamp);
        }
    }

    /// `None` if that cannot be known. Whoever takes a reference too late for this sees `stamp`.
    fn held_entries(&self, stamp: Stamp) -> Option<HashSet<GidEntry>> {
        let record_files =
            || self.clients.members.values().filter_map(|it| it.record_file.as_ref());
        record_files().for_each(|record_file| drop(records::announce(record_file, stamp)));
        let is_away =
            |slot| !self.clients.processes.contains_key(slot) && self.slots.is_leased(*slot);
        if self.inherited.iter().any(is_away) {
            return None;
        }
        let mut held = HashSet::new();
        for record_file in record_files() {
            held.extend(Snapshot::take(record_file).ok()?.holds.iter().map(|hold| hold.entry));
        }
        Some(held)
    }
}
