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
use control::{DeviceName, Fault, Host, Injection, Interface, LinkChoice};
use wire::Gid;

use super::{Alarm, Engine};
use crate::events::EventQueue;
use crate::faults::{self, Outlook};
use crate::{AsyncEvent, Cookie, Device, Error, Kind, Port, Result, lock, say};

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
    partitioned: AtomicBool,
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

    /// Whether a fault loses all traffic, while the ports stay up.
    pub fn is_partitioned(&self) -> bool {
        self.life_cycle.partitioned.load(Relaxed)
    }

    /// Whether nothing can leave from or arrive at this address of the host. A loopback address
    /// may be on any device, so its own interface does not count.
    pub fn is_cut_off(&self, address: Gid) -> bool {
        self.life_cycle.ports_down.load(Relaxed)
            || self.is_partitioned()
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

    pub(super) fn on_host(&self, host: Host) {
        let mut state = lock(&self.life_cycle.state);
        state.real = host;
        self.follow(&mut state);
    }

    /// The fault has taken effect when this returns.
    pub(super) fn on_fault(&self, injection: Injection) {
        if injection.spec.fault.is_random() && self.settings.link != LinkChoice::Udp {
            let fault = injection.spec.fault;
            say(format_args!("{fault} spares peers on this host, unless the run has --link udp"));
        }
        faults::hear(injection);
        self.follow_faults();
    }

    /// For when a fault has begun or ended. No lock may be held.
    pub fn follow_faults(&self) {
        // What was on its way before the fault is not lost to it.
        self.catch_up();
        self.follow(&mut lock(&self.life_cycle.state));
    }

    /// Queries show a change before its event comes.
    fn follow(&self, state: &mut State) {
        let Outlook { active: faults, fatal, next_change } = faults::outlook();
        next_change.into_iter().for_each(|time| self.timers.schedule(time, Alarm::Faults));
        if fatal {
            state.contexts.values().for_each(|context| self.fail(context, false));
        }
        self.plan_mischief(&faults);
        if !faults.iter().any(|fault| matches!(fault, Fault::Late(_))) {
            self.release_late(|_, _| true);
        }
        let [unplugged, ports_down, partitioned] =
            [Fault::Remove, Fault::PortDown, Fault::Partition].map(|it| faults.contains(&it));
        let host = state.real.under(&faults, &self.settings);
        let host = Arc::new(host);
        let before = std::mem::replace(&mut *lock(&self.life_cycle.view), host.clone());
        let was_unplugged = self.life_cycle.unplugged.swap(unplugged, Relaxed);
        self.life_cycle.ports_down.store(ports_down, Relaxed);
        if self.life_cycle.partitioned.swap(partitioned, Relaxed) != partitioned {
            self.qps.for_each(|live| {
                let port = host.interface(live.device().interface()).map(Port::of);
                port.into_iter().for_each(|port| live.follow_port(self, port));
            });
        }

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
        for index in 0..now.table_len() {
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
