//! Event channels, and the events that come out of them.

use std::os::fd::RawFd;
use std::time::Instant;

use cm::{ChannelKey, Event, Receipt};
use control::{CmAction, PortHolder};
use os::tokens::Tokens;

use super::{Handle, Id, Service};
use crate::Result;

/// Dropping it destroys the ids on it, as closing its descriptor does on Linux.
pub struct Channel {
    pub(super) service: Service,
    pub(super) key: ChannelKey,
    fd: RawFd,
}

pub struct Fetched {
    pub event: Event,
    /// That of the event's id, or for a request that of the listener. It stays valid while
    /// `acknowledgement` lives.
    pub handle: Handle,
    /// For a request, its new id.
    pub request: Option<Id>,
    pub acknowledgement: Acknowledgement,
}

/// Dropping it acknowledges an event.
pub struct Acknowledgement {
    service: Service,
    receipt: Option<Receipt>,
}

impl Channel {
    pub fn new() -> Result<Self> {
        let service = Service::current()?;
        let tokens = Tokens::new()?;
        let fd = tokens.fd();
        let key = service.with(|state| {
            let key = state.manager.create_channel();
            state.tokens.insert(key, tokens);
            Ok(key)
        })?;
        Ok(Self { service, key, fd })
    }

    /// Holds a token for each unread event. Take one before each [`Self::fetch`].
    pub fn fd(&self) -> RawFd {
        self.fd
    }

    /// The oldest unread event. There may be none even after a token, if it was withdrawn.
    pub fn fetch(&self) -> Result<Option<Fetched>> {
        let fetched = self.service.with(|state| {
            let fetched = state.manager.fetch(self.key);
            Ok(fetched.map(|(event, receipt)| (state.handles[&event.charged_to()], event, receipt)))
        })?;
        Ok(fetched.map(|(handle, event, receipt)| Fetched {
            handle,
            request: event.listener.map(|_| Id::adopt(self.service.clone(), event.id)),
            acknowledgement: Acknowledgement {
                service: self.service.clone(),
                receipt: Some(receipt),
            },
            event,
        }))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.service.catch_up();
        // In a forked child this fails, and leaves the parent's channel alone.
        let _ = self.service.with(|state| {
            for id in state.manager.destroy_channel(self.key, Instant::now()) {
                state.actions.push(CmAction::Port(PortHolder(id.0), None));
            }
            state.tokens.remove(&self.key);
            Ok(())
        });
    }
}

impl Drop for Acknowledgement {
    fn drop(&mut self) {
        if let Some(receipt) = self.receipt.take() {
            self.service.acknowledge(receipt);
        }
    }
}
