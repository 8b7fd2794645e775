//! An open device, and its asynchronous events.

use std::os::fd::RawFd;
use std::sync::Arc;

use os::tokens::Tokens;

use super::Number;
use crate::completions::EventQueue;
use crate::engine::{Engine, Health};
use crate::monitor::SingleThread;
use crate::{AsyncEvent, Cookie, Device, Error, Identity, Kind, Result};

#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    number: Number,
    events: Arc<EventQueue<AsyncEvent>>,
    health: Arc<Health>,
    device: Device,
}

impl Context {
    /// `tokens` becomes the descriptor for its asynchronous events.
    pub fn open(identity: &Identity, tokens: Tokens) -> Result<Self> {
        Self::on(Device::attach(identity)?, tokens)
    }

    pub(crate) fn on(device: Device, tokens: Tokens) -> Result<Self> {
        let number = Number::new(device.engine(), Kind::Context, Some(&device), None)?;
        let events = Arc::new(EventQueue::on(tokens));
        let Engine { port_events, services, .. } = &**device.engine();
        let health = port_events.watch(&services.host, (number.get(), device.interface()), &events);
        let health = health.ok_or_else(|| Error::DeviceGone(device.name().to_owned()))?;
        Ok(Self(Arc::new(Shared { number, events, health, device })))
    }

    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Refuses if the context has had `DEVICE_FATAL`.
    pub fn check_working(&self) -> Result<()> {
        self.check_present()?;
        if self.0.health.has_failed() { Err(Error::DeviceFailed) } else { Ok(()) }
    }

    /// Refuses if the device has been removed.
    pub fn check_present(&self) -> Result<()> {
        match self.0.health.is_removed() {
            true => Err(Error::DeviceGone(self.device().name().to_owned())),
            false => Ok(()),
        }
    }

    /// Read 8 bytes from this before each [`Self::fetch_event`].
    pub fn event_fd(&self) -> RawFd {
        self.events().fd()
    }

    /// Whether the device has been removed, and its last event has been fetched.
    pub fn events_have_ended(&self) -> bool {
        self.events().has_ended()
    }

    /// `None` if the event has been withdrawn since.
    pub fn fetch_event(&self) -> Option<(Cookie, AsyncEvent)> {
        self.events().fetch()
    }

    pub fn acknowledge_event(&self, source: Cookie, event: AsyncEvent) {
        self.events().acknowledge(source, event, 1);
    }

    /// Names each of the application's objects that is left, from its record alone.
    pub fn report_leaks(&self) {
        self.0.number.engine.services.reporter.report_leaks(self.0.number.get());
    }

    pub(crate) fn events(&self) -> &Arc<EventQueue<AsyncEvent>> {
        &self.0.events
    }

    /// The number and the record for a new object, which a failed context refuses.
    pub(crate) fn number(&self, kind: Kind) -> Result<Number> {
        self.check_working()?;
        Number::new(self.device().engine(), kind, Some(self.device()), Some(self.0.number.get()))
    }

    /// `None` unless the run wants findings.
    pub(crate) fn check_single_thread(&self, object: &Number) -> Option<Arc<SingleThread>> {
        let (device, services) = (self.device(), self.device().services());
        let new = || {
            SingleThread::new(object.record.label, device.name().into(), services.reporter.clone())
        };
        services.settings.audited.then(new)
    }

    /// Refuses an object of `kind` that is in `other`, unless that is this context.
    pub(crate) fn check_owns(&self, kind: Kind, other: &Self) -> Result<()> {
        Arc::ptr_eq(&self.0, &other.0).then_some(()).ok_or(Error::OtherContext(kind))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.number.engine.port_events.forget(self.number.get());
    }
}
