//! The making, moving and destroying of an id.

use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard};

use cm::{IdKey, Port, QpType, Route};
use wire::Gid;
use wire::cm::PortSpace;

use super::address::Lease;
use super::{Channel, Handle, Location, Service, world};
use crate::{Result, lock};

/// Dropping it [destroys](Self::destroy) it.
pub struct Id {
    pub(super) service: Service,
    pub(super) key: IdKey,
    /// Held throughout each call that takes several steps, so that calls cannot interleave.
    /// The background thread never takes it.
    local: Mutex<Local>,
}

#[derive(Default)]
pub(super) struct Local {
    pub lease: Option<Lease>,
    /// Set once the application has been told that the connection failed on our side.
    pub failed: bool,
}

/// Where an id is, and where it leads.
pub struct Addresses {
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub port: Option<Port<Location>>,
    pub peer_gid: Option<Gid>,
    pub route: Option<Route>,
}

/// A look-up of a name that is under way. It does not keep its id alive, so that no destroy waits
/// for a name server.
pub struct Lookup {
    service: Service,
    key: IdKey,
    outcome: Option<Result<(), i32>>,
}

impl Lookup {
    /// Raises the event, unless the id has gone. An error is the resolver's status.
    pub fn finish(mut self, outcome: Result<(), i32>) {
        self.outcome = Some(outcome);
    }
}

impl Drop for Lookup {
    fn drop(&mut self) {
        if let Ok(engine) = self.service.engine() {
            engine
                .cm
                .step(&engine.services, |state| state.manager.end_lookup(self.key, self.outcome));
        }
    }
}

impl Id {
    /// Call [`Self::set_handle`] next.
    pub fn new(channel: &Channel, space: PortSpace, qp_type: QpType) -> Result<Self> {
        let key = channel
            .service
            .with(|state| Ok(state.manager.create_id(channel.key, space, qp_type)?))?;
        Ok(Self::adopt(channel.service.clone(), key))
    }

    pub(super) fn adopt(service: Service, key: IdKey) -> Self {
        Self { service, key, local: Mutex::default() }
    }

    /// A new id has no events until it is used, and must have its handle by then.
    pub fn set_handle(&self, handle: Handle) -> Result<()> {
        self.service.with(|state| {
            state.handles.insert(self.key, handle);
            let engine = self.service.engine()?;
            engine.cm.hand_over(&engine.services, self.key)
        })
    }

    /// Fails for an id that a forked child has inherited.
    pub fn check(&self) -> Result<()> {
        self.service.engine().map(drop)
    }

    pub fn addresses(&self) -> Result<Addresses> {
        self.inspect(|id| {
            let cm::Id { local, peer, peer_gid, route, .. } = *id;
            Ok(Addresses { local, peer, port: id.port.clone(), peer_gid, route })
        })
    }

    pub fn begin_lookup(&self) -> Result<Lookup> {
        self.service.with(|state| Ok(state.manager.begin_lookup(self.key)?))?;
        Ok(Lookup { service: self.service.clone(), key: self.key, outcome: None })
    }

    /// Queues an event of the application's own.
    pub fn write_event(&self, status: i32, argument: u64) -> Result<()> {
        self.service.with(|state| Ok(state.manager.write_event(self.key, status, argument)?))
    }

    /// Whether the id, or its channel, is being destroyed.
    pub fn is_gone(&self) -> bool {
        self.inspect(|_| Ok(())).is_err()
    }

    /// Moves the id and its unread events, calls `moved`, and then waits until the events that
    /// were fetched from the old channel are acknowledged.
    pub fn migrate(&self, to: &Channel, moved: impl FnOnce()) -> Result<()> {
        to.service.engine()?;
        let engine = self.service.engine()?;
        let wait = engine.cm.shared.migrate(&world(engine), self.key, to.key, moved)?;
        engine.cm.shared.wait(&world(engine), wait);
        Ok(())
    }

    pub(super) fn lock(&self) -> Result<MutexGuard<'_, Local>> {
        self.check()?;
        Ok(lock(&self.local))
    }

    pub(super) fn inspect<T>(
        &self,
        look: impl FnOnce(&cm::Id<Location>) -> Result<T>,
    ) -> Result<T> {
        self.service.with(|state| look(state.manager.id(self.key)?))
    }

    /// Stops the id's events, tells its peer and frees its port. It then waits until no thread
    /// holds an event of the id, so other threads may use it meanwhile.
    pub fn destroy(&self) {
        // In a forked child this fails, and leaves the parent's id alone.
        let (Ok(engine), Ok(mut local)) = (self.service.engine(), self.lock()) else { return };
        if engine.cm.step(&engine.services, |state| state.manager.connection(self.key).is_some()) {
            // As in a disconnect, delayed ACKs go first.
            engine.catch_up();
        }
        let wait = engine.cm.shared.destroy_id(&world(engine), self.key);
        local.lease = None;
        drop(local);
        engine.cm.shared.wait(&world(engine), wait);
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        self.destroy();
    }
}
