//! Following the host's interfaces, with the user's faults laid over them.
//!
//! A real change and an injected one take the same way: each open context is compared with what
//! it should see now. The lock that this takes comes before the CM's and the QPs'.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use control::records::{Kind, Label};
use control::stats::PendingEvents;
use control::{ChaosKind, Host, Interface};

use super::{Engine, holds};
use crate::completions::{AsyncEvent, Cookie, EventQueue};
use crate::host::{HostView, Port};
use crate::inject::faults::{self, FaultState};
use crate::lock;
use crate::qp::QpInner;
use crate::schedule::Alarm;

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
pub(crate) struct PortEvents(Mutex<State>);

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

impl PortEvents {
    /// From now on, the context with this number gets the events of its interface, if that exists.
    pub fn watch(
        &self,
        host: &HostView,
        (number, interface): (u32, u32),
        events: &Arc<EventQueue<AsyncEvent>>,
    ) -> Option<Arc<Health>> {
        let mut state = lock(&self.0);
        let seen = host.get().interface(interface).filter(|_| !host.is_unplugged())?.clone();
        let health = Arc::<Health>::default();
        state
            .contexts
            .insert(number, Watched { seen, events: events.clone(), health: health.clone() });
        Some(health)
    }

    pub fn forget(&self, number: u32) {
        lock(&self.0).contexts.remove(&number);
    }

    pub(super) fn pending(&self) -> Vec<PendingEvents> {
        let label = |number: &u32| Label { kind: Kind::Context, id: (*number).into() };
        let state = lock(&self.0);
        state
            .contexts
            .iter()
            .flat_map(|(number, it)| it.events.pending(label(number), None))
            .collect()
    }

    /// For when the faults have changed, or the `real` host. Queries show a change before its event comes.
    pub(super) fn follow(&self, engine: &Engine, real: Option<Host>) {
        let (Engine { services, links, qps, .. }, state) = (engine, &mut *lock(&self.0));
        real.into_iter().for_each(|real| state.real = real);
        let FaultState { active: faults, fatal, next_change } = faults::current_state();
        next_change.into_iter().for_each(|time| services.timers.schedule(time, Alarm::Faults));
        let devices = state.real.remaining_devices(&services.settings);
        for context in state.contexts.values() {
            if fatal.iter().any(|aim| aim.includes_interface(&devices, context.seen.index)) {
                context.fail(engine, false);
            }
        }
        let open_ways = || (services.has_fast_paths(), services.has_checked_express_lane());
        let before = open_ways();
        services.follow(&faults);
        if open_ways() != before {
            qps.for_each(QpInner::revoke);
        }
        if services.monitors().late_fault().is_none() {
            holds::release(engine, |hold| hold.kind == ChaosKind::Late);
        }

        let view = &services.host;
        let (before, was_unplugged) = (view.get(), view.is_unplugged());
        let has_other_partitions = view.set(&state.real, &faults, &services.settings);
        let host = view.get();
        if has_other_partitions {
            qps.for_each(|inner| {
                let port = host.interface(inner.port.interface).map(Port::of);
                port.into_iter().for_each(|port| inner.follow_port(links, port));
            });
        }
        let present = |index| host.interface(index).filter(|_| !view.is_unplugged());
        for context in state.contexts.values_mut() {
            match present(context.seen.index) {
                Some(now) if !context.health.has_failed() => context.update(engine, now),
                Some(_) => {}
                None => context.fail(engine, true),
            }
        }
        let has_just_gone =
            |index| !was_unplugged && before.interface(index).is_some() && present(index).is_none();
        if before.interfaces.iter().any(|interface| has_just_gone(interface.index)) {
            engine.cm.on_removal(services, |index| present(index).is_none());
            services.reporter.report_holds(has_just_gone);
        }
    }
}

impl Watched {
    fn for_each_qp(&self, engine: &Engine, work: impl Fn(&mut QpInner)) {
        engine.qps.for_each(|inner| {
            if Arc::ptr_eq(&inner.results.events, &self.events) {
                work(inner);
            }
        });
    }

    fn update(&mut self, engine: &Engine, now: &Interface) {
        let (before, port) = (std::mem::replace(&mut self.seen, now.clone()), Port::of(now));
        if port != Port::of(&before) {
            self.for_each_qp(engine, |inner| inner.follow_port(&engine.links, port));
        }
        let raise = |event| self.events.push(Cookie::NONE, event);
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
    fn fail(&self, engine: &Engine, removed: bool) {
        self.health.removed.fetch_or(removed, Relaxed);
        if self.health.failed.swap(true, Relaxed) {
            return;
        }
        self.for_each_qp(engine, |inner| inner.fail_with_device(&engine.links));
        match removed {
            true => self.events.push_last(Cookie::NONE, AsyncEvent::DeviceFatal),
            false => self.events.push(Cookie::NONE, AsyncEvent::DeviceFatal),
        }
    }
}
