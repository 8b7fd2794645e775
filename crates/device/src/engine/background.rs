//! The one thread that makes progress when the application does not. [`progress::Background`]
//! decides when that is.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use control::{ChaosKind, Injection, LinkChoice, Notice, PeerInfo, PortHolder};
use os::clock::{self, uptime};
use progress::tuning::{ALARMS_PER_TURN, LEASE};
use progress::{Rest, Work};
use rustix::event::epoll::{self, EventData, EventFlags};
use shm::Urgency;
use wire::cm::{Datagram, Message};

use super::peer_watch::{NewPeer, PeerWatch};
use super::{Engine, holds};
use crate::Result;
use crate::diag::say;
use crate::inject::{Arrival, faults};
use crate::link::udp::{self, Acks};
use crate::schedule::Alarm;

const RECONNECT_PAUSE: Duration = Duration::from_secs(1);
const LAST_THREAD_CHECK: Duration = Duration::from_millis(200);

/// Tokens in the epoll set.
const BROKER: u64 = 0;
pub(crate) const TIMERS: u64 = 1;
const FIRST_PEER: u64 = 2;

pub(crate) struct Background {
    pub engine: Arc<Engine>,
    peers: PeerWatch,
    schedule: progress::Background,
    /// Whether peers may be ringing the doorbell without a fence.
    announced_polling: bool,
}

impl Background {
    pub fn new(engine: Arc<Engine>, own_peer_info: PeerInfo) -> Result<Self> {
        let services = &engine.services;
        for (fd, token) in [(services.client.as_fd(), BROKER), (services.timers.as_fd(), TIMERS)] {
            epoll::add(&services.epoll, fd, EventData::new_u64(token), EventFlags::IN)?;
        }
        let peers = PeerWatch::new(&engine, own_peer_info, FIRST_PEER)?;
        Ok(Self { engine, peers, schedule: Default::default(), announced_polling: false })
    }

    pub fn run(mut self, stopping: &AtomicBool) {
        let mut timeout = Some(Duration::ZERO);
        while !stopping.load(Relaxed) {
            let ready = match os::poller::wait(self.engine.services.epoll.as_fd(), timeout) {
                Ok(ready) => ready,
                Err(error) => {
                    return say(format_args!("the program closed our descriptors: {error}"));
                }
            };
            let pass = AssertUnwindSafe(|| self.on_wake_up(ready));
            // After a bug of ours, the other QPs of the process still deserve progress.
            timeout = catch_unwind(pass).unwrap_or(Some(RECONNECT_PAUSE));
        }
    }

    /// Takes the tokens of what is `ready`, and returns how long to sleep.
    pub fn on_wake_up(&mut self, ready: impl Iterator<Item = u64>) -> Option<Duration> {
        let is_woken = ready.fold(false, |is_woken, token| is_woken | self.on_ready(token));
        self.take_turn(is_woken)
    }

    /// Does the work that the application leaves, and returns how long to sleep.
    fn take_turn(&mut self, is_woken: bool) -> Option<Duration> {
        let engine = &*self.engine;
        let (shm, udp, tasks, qps) =
            (&engine.links.shm, &engine.links.udp, &engine.services.tasks, &engine.dispatcher());
        let (plan, doorbell) =
            (self.schedule.look(uptime(), engine.activity.take()), shm.endpoint.doorbell());
        if plan.is_leased {
            self.announced_polling |= doorbell.announce_polling();
        }
        let (mut work, mut found_backlog) = (Work::NONE, false);
        if is_woken || !plan.is_leased {
            let acks = if plan.expects_answers { Acks::MayWait } else { Acks::Now };
            // In a stream the next look is certain, so it can be read in batches.
            let urgency = if self.schedule.serves_stream() { Urgency::Soon } else { Urgency::Now };
            let (local, wire) = (shm.drain(qps, urgency), udp.drain(qps, acks));
            // A local peer that is waiting wakes us, and a remote one cannot.
            (work, found_backlog) = (local + wire, local > Work::FEW_REQUESTS || wire.is_any());
            if tasks.has_any() {
                work += engine.run_task();
            }
        }
        let rest = self.schedule.rest(uptime(), work, found_backlog);
        engine.activity.spare_next_poll(self.schedule.serves_stream());
        // Beside a long stream, the poll would otherwise wait for a whole time slice.
        if rest == Rest::Yield || work.is_any() && engine.activity.waits_for_this_core() {
            rustix::thread::sched_yield();
        }
        match rest {
            Rest::StayAwake | Rest::Yield if self.schedule.serves_stream() => {
                self.announced_polling |= doorbell.announce_polling()
            }
            Rest::StayAwake | Rest::Yield => doorbell.stay_awake(),
            Rest::UntilLeaseEnds => {}
            Rest::UntilWoken => {
                doorbell.ask_for_wake_up(std::mem::take(&mut self.announced_polling))
            }
        }
        if plan.checks_quiet_peers || rest == Rest::UntilWoken {
            shm.dismiss_quiet_peers(self.announced_polling);
        }
        let owes_acks = udp.rest(qps, rest == Rest::UntilWoken);
        match rest {
            Rest::StayAwake | Rest::Yield => Some(Duration::ZERO),
            Rest::UntilLeaseEnds => Some(LEASE),
            Rest::UntilWoken if !tasks.ask_for_wake_up() => Some(Duration::ZERO),
            Rest::UntilWoken => shm.next_look().or(owes_acks.then_some(LEASE)),
        }
    }

    /// Returns whether a peer asks for our attention.
    fn on_ready(&mut self, token: u64) -> bool {
        match token {
            BROKER => self.on_broker(),
            TIMERS => self.on_timers(),
            udp::TOKEN => return true,
            _ => return self.peers.on_ready(&self.engine, token),
        }
        false
    }

    /// Whatever is still due after one turn keeps the timer ready.
    fn on_timers(&self) {
        let (engine, now, mut has_read) = (&*self.engine, clock::now(), false);
        let (Engine { services, links, qps, .. }, dispatcher) = (engine, &engine.dispatcher());
        for alarm in std::iter::from_fn(|| services.timers.take_due(now)).take(ALARMS_PER_TURN) {
            // An answer that waits in our own socket or ring is not silence.
            if let Alarm::Qp(qpn) = alarm
                && !has_read
                && qps.with(qpn, |inner| inner.is_due(now)) == Some(true)
            {
                has_read = true;
                links.shm.drain(dispatcher, Urgency::Now);
                links.udp.drain_all(dispatcher, Acks::MayWait, || {
                    _ = links.shm.drain(dispatcher, Urgency::Now)
                });
            }
            match alarm {
                Alarm::Qp(qpn) => drop(qps.with(qpn, |inner| inner.on_timer(links, now))),
                Alarm::Cm => engine.cm.on_timer(services, now),
                Alarm::Hosts => drop(links.udp.serve_hosts(dispatcher)),
                Alarm::FullSocket => links.udp.flush_sockets(),
                Alarm::Reconnect => self.reconnect(),
                Alarm::Faults => engine.follow_faults(),
                Alarm::Arrivals => services.netem.take_due(now).for_each(|it| self.on_delayed(it)),
                Alarm::Holds => holds::release(engine, |hold| hold.due <= now),
                Alarm::Look => {}
                Alarm::LastThread => self.exit_if_last_thread(),
            }
        }
    }

    /// libc ends a process when its last thread ends, but it counts ours too.
    fn exit_if_last_thread(&self) {
        if !(os::thread_state::is_last_thread() && os::thread::exit_as_last_thread().is_ok()) {
            self.engine
                .services
                .timers
                .schedule(clock::now() + LAST_THREAD_CHECK, Alarm::LastThread);
        }
    }

    fn on_broker(&mut self) {
        let client = self.engine.services.client.clone();
        if client.receive(|notice| self.on_notice(notice)).is_err() {
            self.reconnect();
        }
    }

    /// Finding another broker can take seconds, in which connected QPs must go on working.
    fn reconnect(&self) {
        let (services, timers) = (self.engine.services.clone(), &self.engine.services.timers);
        let spawned = os::thread::spawn("softverbs", move || {
            if let Err(error) = services.client.reconnect() {
                say(format_args!("the broker is gone, so no new connection can be made: {error}"));
                services.timers.schedule(clock::now() + RECONNECT_PAUSE, Alarm::Reconnect);
            }
        });
        if spawned.is_err() {
            timers.schedule(clock::now() + RECONNECT_PAUSE, Alarm::Reconnect);
        }
    }

    pub fn on_notice(&mut self, notice: Notice) {
        let engine = &*self.engine;
        match notice {
            Notice::Host(host) => engine.port_events.follow(engine, Some(host)),
            Notice::Fault(injection) => self.on_fault(injection),
            // Whoever asked may have given up.
            Notice::StatsSnapshot(request) => drop(request.fill(&super::stats::take(engine))),
            Notice::Peer { slot, first, peer_info, socket, shared } => {
                if let Err(error) =
                    self.peers.add(engine, NewPeer { slot, first, peer_info, socket, shared }, None)
                {
                    say(format_args!("cannot share memory with a peer process: {error}"));
                    engine.services.client.forget_introduction(slot);
                    engine.links.shm.note_missed(slot);
                }
            }
            Notice::PeerOfOtherUser(slot) => engine.links.shm.set_other_user(slot, true),
            // Its socket tells us too, unless a child of that process has kept it open.
            Notice::PeerLeft(slot) => {
                engine.links.shm.set_other_user(slot, false);
                self.peers.remove_if(engine, |it| it.peer_slot() == slot && !it.peer_is_alive())
            }
            Notice::MissedPeer { slot } => engine.links.shm.note_missed(slot),
            Notice::Cm { datagram, listener } => self.on_cm_message(datagram, listener),
            Notice::Survivors(slots) => engine.cm.on_survivors(&engine.services, &slots),
            Notice::Wire(socket) => engine.links.udp.rx.adopt(&engine.services, socket),
        }
    }

    /// The fault has taken effect when this returns.
    fn on_fault(&self, injection: Injection) {
        let (fault, settings) = (injection.spec.fault, &self.engine.services.settings);
        // In a cluster, the peers that matter are on other hosts.
        if injection.spec.needs_packets()
            && settings.node.is_none()
            && settings.link != LinkChoice::Udp
        {
            say(format_args!("{fault} spares peers on this host, unless the run has --link udp"));
        }
        faults::hear(injection);
        self.engine.follow_faults();
    }

    fn on_cm_message(&self, datagram: Box<Datagram>, listener: Option<PortHolder>) {
        let (services, mut copies) = (&self.engine.services, 1);
        if services.netem.intercepts() {
            // Data that was sent before it must not begin to wait after it.
            self.engine.catch_up();
            copies = services.netem.intercept(
                Arrival::Cm(datagram.clone(), listener),
                &services.host,
                &services.timers,
            );
        }
        let chaos = &services.monitors().chaos;
        if chaos.has(ChaosKind::CmTiming) && copies == 1 {
            let wait = chaos.choose(ChaosKind::CmTiming).unwrap_or_default();
            return services.netem.hold_in_order(
                Arrival::Cm(datagram, listener),
                wait,
                &services.timers,
            );
        }
        std::iter::repeat_n(*datagram, copies).for_each(|it| self.deliver_cm_message(it, listener));
    }

    fn on_delayed(&self, arrival: Arrival) {
        match arrival {
            Arrival::Packet(received, bytes) => {
                self.engine.links.udp.receive_delayed(&self.engine.dispatcher(), &received, &bytes)
            }
            Arrival::Cm(datagram, listener) => self.deliver_cm_message(*datagram, listener),
        }
    }

    /// CM messages come by way of the broker, and could overtake data. On a NIC both take one path,
    /// so the completions of a connection are there before the event that ends it.
    fn deliver_cm_message(&self, datagram: Datagram, listener: Option<PortHolder>) {
        if matches!(datagram.mad.message, Message::Dreq(_) | Message::Drep(_) | Message::Rej(_)) {
            self.engine.catch_up();
        }
        self.engine.cm.on_datagram(&self.engine.services, datagram, listener);
    }
}
