//! An open device, and its asynchronous events.

use std::os::fd::RawFd;
use std::sync::Arc;

use crate::events::EventQueue;
use crate::numbers::Number;
use crate::{AsyncEvent, Cookie, Device, Error, Kind, Result};

#[derive(Clone)]
pub struct Context {
    device: Device,
    pub(crate) events: Arc<EventQueue<AsyncEvent>>,
}

impl Context {
    pub fn open(device: &Device) -> Result<Self> {
        Ok(Self { device: device.for_this_process()?, events: Arc::new(EventQueue::new()?) })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Read 8 bytes from this before each [`Self::fetch_event`].
    pub fn event_fd(&self) -> RawFd {
        self.events.fd()
    }

    /// `None` if the event has been withdrawn since.
    pub fn fetch_event(&self) -> Option<(Cookie, AsyncEvent)> {
        self.events.fetch()
    }

    pub fn acknowledge_event(&self, source: Cookie) {
        self.events.acknowledge(source, 1);
    }

    pub(crate) fn number(&self, kind: Kind) -> Result<Number> {
        Number::new(self.device.engine(), kind)
    }

    /// Refuses an object of `kind` whose context has these `events`, unless that is this one.
    pub(crate) fn check_owns(
        &self,
        kind: Kind,
        events: &Arc<EventQueue<AsyncEvent>>,
    ) -> Result<()> {
        Arc::ptr_eq(&self.events, events).then_some(()).ok_or(Error::OtherContext(kind))
    }
}
