//! The making, moving and destroying of an id.

use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use cm::{IdKey, Port, QpType, Route};
use wire::Gid;
use wire::cm::PortSpace;

use super::address::Lease;
use super::{Channel, Location, Service};
use crate::{Result, lock};

/// The caller's name for an id, which comes back with each of its events.
#[derive(Clone, Copy, Debug)]
pub struct Handle(pub usize);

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
            Ok(())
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

    /// Moves the id and its unread events, calls `moved`, and then waits until the events that
    /// were fetched from the old channel are acknowledged.
    pub fn migrate(&self, to: &Channel, moved: impl FnOnce()) -> Result<()> {
        to.service.engine()?;
        let mark = self.service.with(|state| {
            state.manager.migrate(self.key, to.key)?;
            // Under the lock, so that whoever fetches from the new channel sees its effects.
            moved();
            Ok(state.manager.mark())
        })?;
        self.service.await_acknowledgements(self.key, mark, || "rdma_migrate_id".to_owned());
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
        let Ok(mut local) = self.lock() else { return };
        if self
            .service
            .with(|state| Ok(state.manager.connection(self.key)))
            .is_ok_and(|it| it.is_some())
        {
            self.service.catch_up();
        }
        let destroyed = self.service.with(|state| {
            state.handles.remove(&self.key);
            Ok((state.manager.destroy_id(self.key, Instant::now()), state.manager.mark()))
        });
        local.lease = None;
        drop(local);
        let Ok((on_entry, mark)) = destroyed else { return };
        self.service.await_acknowledgements(self.key, mark, || match on_entry {
            Some(on_entry) => format!("rdma_destroy_id of an id that was in {on_entry}"),
            None => "rdma_destroy_id of an id whose channel is gone".to_owned(),
        });
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        self.destroy();
    }
}
