//! Following the host's interfaces, with the user's faults laid over them.
//!
//! A real change and an injected one take the same way: each open context is compared with what
//! it should see now. The lock that this takes comes before the CM's and the QPs'.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use control::records::Label;
use control::survey::PendingEvents;
use control::{DeviceName, Fault, Host, Injection, Interface, Standing};
use os::fork::PerProcess;
use wire::Gid;

use super::Engine;
use crate::events::EventQueue;
use crate::{AsyncEvent, Cookie, Device, Error, Kind, Port, Result, lock};

/// Outlasts an engine, which ends when the program closes its devices.
static FAULTS: PerProcess<Mutex<Standing>> = PerProcess::new();

/// What has become of a context. Neither is ever undone.
#[derive(Default)]
pub(crate) struct Health {
    failed: AtomicBool,
    removed: AtomicBool,
}

impl Health {
    pub fn has_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    pub fn is_removed(&self) -> bool {
        self.removed.load(Relaxed)
    }
}

#[derive(Default)]
pub(super) struct LifeCycle {
    state: Mutex<State>,
    /// The real host, less what the faults take from it.
    view: Mutex<Arc<Host>>,
    unplugged: AtomicBool,
    ports_down: AtomicBool,
}

#[derive(Default)]
struct State {
    real: Host,
    contexts: BTreeMap<u32, Watched>,
}

struct Watched {
    /// As its events have told it so far.
    seen: Interface,
    events: Arc<EventQueue<AsyncEvent>>,
    health: Arc<Health>,
}

impl Engine {
    /// The interfaces and GID tables, as the broker last told them and the faults leave them.
    pub fn host(&self) -> Arc<Host> {
        lock(&self.life_cycle.view).clone()
    }

    pub fn devices(&self) -> Vec<DeviceName> {
        match self.is_unplugged() {
            true => Vec::new(),
            false => self.host().remaining_devices(&self.settings),
        }
    }

    /// Whether a fault has removed every device.
    pub fn is_unplugged(&self) -> bool {
        self.life_cycle.unplugged.load(Relaxed)
    }

    /// Whether nothing can leave from or arrive at this address of the host. A loopback address
    /// may be on any device, so its own interface does not count.
    pub fn is_cut_off(&self, address: Gid) -> bool {
        self.life_cycle.ports_down.load(Relaxed)
            || self.host().owner(address).is_some_and(|it| !it.up && !it.loopback)
    }

    /// From now on, the context with this number gets its device's events.
    pub fn watch_context(
        &self,
        number: u32,
        device: &Device,
        events: &Arc<EventQueue<AsyncEvent>>,
    ) -> Result<Arc<Health>> {
        let mut state = lock(&self.life_cycle.state);
        let seen =
            self.host().interface(device.interface()).filter(|_| !self.is_unplugged()).cloned();
        let seen = seen.ok_or_else(|| Error::DeviceGone(device.name().to_owned()))?;
        let health = Arc::<Health>::default();
        state
            .contexts
            .insert(number, Watched { seen, events: events.clone(), health: health.clone() });
        Ok(health)
    }

    pub fn forget_context(&self, number: u32) {
        lock(&self.life_cycle.state).contexts.remove(&number);
    }

    pub(super) fn pending_async_events(&self) -> Vec<PendingEvents> {
        let label = |number: &u32| Label { kind: Kind::Context, id: (*number).into() };
        let state = lock(&self.life_cycle.state);
        state
            .contexts
            .iter()
            .flat_map(|(number, it)| it.events.pending(label(number), None))
            .collect()
    }

    pub(super) fn start_with(&self, host: Host, faults_of_run: &Standing) {
        lock(FAULTS.get()).merge(faults_of_run);
        self.on_host(host);
    }

    pub(super) fn on_host(&self, host: Host) {
        let mut state = lock(&self.life_cycle.state);
        state.real = host;
        self.follow(&mut state);
    }

    /// The fault has taken effect when this returns.
    pub(super) fn on_fault(&self, injection: Injection) {
        // What was on its way before the fault is not lost to it.
        self.catch_up();
        let mut state = lock(&self.life_cycle.state);
        lock(FAULTS.get()).add(injection);
        match injection.fault {
            Fault::Fatal => state.contexts.values().for_each(|context| self.fail(context, false)),
            Fault::Remove | Fault::PortDown | Fault::PortUp => self.follow(&mut state),
        }
    }

    /// Queries show a change before its event comes.
    fn follow(&self, state: &mut State) {
        let faults = lock(FAULTS.get()).clone();
        let (unplugged, ports_down) = (faults.has(Fault::Remove), faults.has(Fault::PortDown));
        let mut host = state.real.clone();
        host.interfaces.iter_mut().for_each(|interface| interface.up &= !ports_down);
        let host = Arc::new(host);
        let before = std::mem::replace(&mut *lock(&self.life_cycle.view), host.clone());
        let was_unplugged = self.life_cycle.unplugged.swap(unplugged, Relaxed);
        self.life_cycle.ports_down.store(ports_down, Relaxed);

        let is_gone = |interface| unplugged || host.interface(interface).is_none();
        for context in state.contexts.values_mut() {
            match host.interface(context.seen.index).filter(|_| !unplugged) {
                Some(now) if !context.health.has_failed() => self.update(context, now),
                Some(_) => {}
                None => self.fail(context, true),
            }
        }
        let has_just_gone =
            |index| !was_unplugged && before.interface(index).is_some() && is_gone(index);
        if before.interfaces.iter().any(|interface| has_just_gone(interface.index)) {
            self.cm.on_removal(self, is_gone);
            self.report_holds(has_just_gone);
        }
    }

    fn update(&self, context: &mut Watched, now: &Interface) {
        let (before, port) = (std::mem::replace(&mut context.seen, now.clone()), Port::of(now));
        if port != Port::of(&before) {
            self.qps.for_each(|live| {
                if live.reports_to(&context.events) {
                    live.follow_port(self, port);
                }
            });
        }
        let raise = |event| context.events.push(Cookie::NONE, event);
        if now.up != before.up {
            raise(if now.up { AsyncEvent::PortActive } else { AsyncEvent::PortError });
        }
        // One for each entry that has been deleted, and one for each that has been added.
        for index in 0..before.gids.len().max(now.gids.len()) {
            let entries = [before.gid(index), now.gid(index)];
            if entries[0] != entries[1] {
                entries.iter().flatten().for_each(|_| raise(AsyncEvent::GidChange));
            }
        }
    }

    /// Whoever sees the event finds every request flushed.
    fn fail(&self, context: &Watched, removed: bool) {
        let Watched { events, health, .. } = context;
        health.removed.fetch_or(removed, Relaxed);
        if health.failed.swap(true, Relaxed) {
            return;
        }
        self.qps.for_each(|live| {
            if live.reports_to(events) {
                live.fail_with_device(self);
            }
        });
        match removed {
            true => events.push_last(Cookie::NONE, AsyncEvent::DeviceFatal),
            false => events.push(Cookie::NONE, AsyncEvent::DeviceFatal),
        }
    }
}
