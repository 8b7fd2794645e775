//! Tearing ids down underneath the application, when their device goes.

use std::time::Instant;

use super::Manager;
use crate::{EventKind, IdKey, IdState};

impl<D> Manager<D> {
    /// Ends the ids on the devices that are gone, and returns them. Each gets a last event, and can
    /// then only be destroyed. A wildcard listener is on no device, so it goes on.
    pub fn remove_device(&mut self, is_gone: impl Fn(&D) -> bool, now: Instant) -> Vec<IdKey> {
        let bound = self.ids.iter().filter_map(|(key, id)| Some((*key, id.port.as_ref()?)));
        let mut keys: Vec<_> =
            bound.filter(|(_, port)| is_gone(&port.device)).map(|(key, _)| key).collect();
        keys.sort();
        for key in &keys {
            let Some(id) = self.ids.get_mut(key) else { continue };
            (id.state, id.port) = (IdState::DeviceRemoval, None);
            let (connection, muted) = (id.connection.take(), id.muted);
            if let Some(connection) = connection {
                self.drive(connection, |connection| connection.abandon(now));
            }
            if !muted {
                self.report(*key, EventKind::DeviceRemoval);
            }
        }
        keys
    }
}
