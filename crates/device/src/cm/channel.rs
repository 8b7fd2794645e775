//! Event channels, and the events that come out of them.

use std::os::fd::RawFd;

use cm::{ChannelKey, Event, Receipt};
use control::trace::{Track, What};
use os::tokens::Tokens;

use super::{Handle, Id, Service, world};
use crate::cm_agent::{Descriptor, release_ports};
use crate::objects::Number;
use crate::{Kind, Result};

/// Dropping it destroys the ids on it, as closing its descriptor does on Linux.
pub struct Channel {
    pub(super) service: Service,
    pub(super) key: ChannelKey,
    fd: RawFd,
    _number: Number,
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
        let _number = Number::new(&service.attachment.engine, Kind::CmChannel, None, None)?;
        let tokens = Tokens::new()?;
        let fd = tokens.fd();
        let key = service.engine()?.cm.shared.create_channel(Descriptor(tokens));
        Ok(Self { service, key, fd, _number })
    }

    /// Holds a token for each unread event. Take one before each [`Self::fetch`].
    pub fn fd(&self) -> RawFd {
        self.fd
    }

    /// The oldest unread event. There may be none even after a token, if it was withdrawn.
    pub fn fetch(&self) -> Result<Option<Fetched>> {
        let engine = self.service.engine()?;
        let fetched = engine.cm.shared.fetch(&world(engine), self.key);
        if let (Some(trace), Some((_, event, _))) = (&engine.services.monitors().trace, &fetched) {
            trace.add(Track::Process, || What::Cm {
                id: event.id.0,
                event: event.kind.name().into(),
            });
        }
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
        // In a forked child this fails, and leaves the parent's channel alone.
        let Ok(engine) = self.service.engine() else { return };
        engine.catch_up();
        let ids = engine.cm.shared.destroy_channel(&world(engine), self.key);
        release_ports(&engine.services, &ids);
    }
}

impl Drop for Acknowledgement {
    fn drop(&mut self) {
        if let (Some(receipt), Ok(engine)) = (self.receipt.take(), self.service.engine()) {
            engine.cm.shared.acknowledge(receipt);
        }
    }
}
