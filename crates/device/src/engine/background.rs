//! The one thread that makes progress when the application does not.
//!
//! Nobody announces their last poll, so polling holds a lease: while it lasts, peers do not wake
//! us, and this thread only checks on a timer that the polls go on.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use control::{Card, Notice};
use os::fork::Private;
use os::mapping::{Mapping, Sharing};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use shm::{Introduction, Link};
use wire::Slot;

use super::drain::Budget;
use super::network::{self, Acks};
use super::peers::Inlet;
use super::{Alarm, Engine};
use crate::{Result, say};

pub(super) const LEASE: Duration = Duration::from_millis(1);
/// How long to stay awake for a peer's next request, while the application is away.
const LINGER: Duration = Duration::from_micros(30);
/// Reads of the socket between two looks at everything else.
const READS_PER_LOOK: usize = 16;
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);
const LAST_THREAD_CHECK: Duration = Duration::from_millis(200);

const BROKER: u64 = 0;
const TIMERS: u64 = 1;
/// The tokens of a link are its serial number, from 1, times two, plus this for its pidfd.
const EXITED: u64 = 1;

/// A link, and the descriptors that are watched for it besides its socket.
struct Watched {
    link: Arc<Link>,
    /// Where our own wake-up calls arrive, on the link to ourselves.
    loop_end: Option<Private<OwnedFd>>,
    pidfd: Option<Private<OwnedFd>>,
}

pub(super) struct Background {
    engine: Arc<Engine>,
    links: HashMap<u64, Watched>,
    last_serial: u64,
    /// Looks in a row that found the application polling, and that found it doing nothing.
    polling: u32,
    absent: u32,
    last_poll: Instant,
    last_work: Instant,
    /// Whether peers may be ringing without a fence.
    announced_polling: bool,
}

impl Background {
    pub fn new(engine: Arc<Engine>, own_card: Card) -> Result<Self> {
        let (links, last_work) = (HashMap::new(), Instant::now());
        let mut this = Self {
            engine,
            links,
            last_serial: 0,
            polling: 0,
            absent: 0,
            last_poll: last_work,
            announced_polling: false,
            last_work,
        };
        this.watch(&this.engine.client, BROKER)?;
        this.watch(&this.engine.timers, TIMERS)?;

        let (socket, loop_end) = os::unix::pair()?;
        let (_, shared) = Mapping::create("softverbs-link", Link::SHARED_LEN, Sharing::Writable)?;
        this.add_link(this.engine.slot, true, own_card, socket, shared, Some(loop_end))?;
        Ok(this)
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    fn watch(&self, fd: impl AsFd, token: u64) -> Result<()> {
        Ok(epoll::add(&self.engine.poller, fd, EventData::new_u64(token), EventFlags::IN)?)
    }

    pub fn run(mut self) {
        let mut timeout = Some(Duration::ZERO);
        while !self.engine.stopping.load(Relaxed) {
            let ready = match os::poller::wait(self.engine.poller.as_fd(), timeout) {
                Ok(ready) => ready,
                Err(error) => {
                    return say(format_args!("the program closed our descriptors: {error}"));
                }
            };
            let pass = AssertUnwindSafe(|| {
                let mut woken = false;
                for token in ready {
                    woken |= self.on_ready(token);
                }
                self.attend(woken)
            });
            // After a bug of ours, the other QPs of the process still deserve progress.
            timeout = catch_unwind(pass).unwrap_or(Some(RECONNECT_PAUSE));
        }
    }

    /// Does the work that the application leaves, and returns how long to sleep.
    fn attend(&mut self, woken: bool) -> Option<Duration> {
        let engine = &*self.engine;
        let polled = engine.activity.polled.swap(false, Relaxed);
        let armed = engine.activity.armed.swap(false, Relaxed);
        // Timers and the broker also cause looks, and one poll may take long.
        if armed || !polled && self.last_poll.elapsed() >= LEASE {
            self.polling = 0;
        } else if polled {
            (self.polling, self.last_poll) = (self.polling.saturating_add(1), Instant::now());
        }
        self.absent = if armed || self.polling > 0 { 0 } else { self.absent.saturating_add(1) };
        // One look could see the last poll of a program that has gone on to wait for an event.
        let leased = self.polling >= 2;

        let bell = engine.endpoint.bell();
        if leased {
            self.announced_polling |= bell.announce_polling();
        }
        // An application that polled a moment ago may be about to answer.
        let acks = if polled && !armed || leased { Acks::MayWait } else { Acks::Now };
        if (woken || !leased) && engine.drain_peers() | engine.drain_wire(READS_PER_LOOK, acks) {
            self.last_work = Instant::now();
        }
        if self.absent >= 2 && self.last_work.elapsed() < LINGER {
            bell.stay_awake();
            engine.rest_wire(true);
            return Some(Duration::ZERO);
        }
        self.dismiss_quiet_peers();
        let owes_acks = engine.rest_wire(leased);
        if leased {
            return Some(LEASE);
        }
        bell.ask_for_wake_up(std::mem::take(&mut self.announced_polling));
        let pauses = bell.active(engine.peers.highest()).filter_map(|slot| self.pause_for(slot));
        pauses.min().or(owes_acks.then_some(LEASE))
    }

    /// How soon a peer needs another look, if it has work.
    fn pause_for(&self, slot: Slot) -> Option<Duration> {
        let mut inlet = self.engine.peers.inlet(slot).lock();
        let inlet = inlet.as_deref_mut()?;
        inlet.has_work().then_some(if inlet.held_back { LEASE } else { Duration::ZERO })
    }

    fn dismiss_quiet_peers(&self) {
        let (bell, peers) = (self.engine.endpoint.bell(), &self.engine.peers);
        for slot in bell.active(peers.highest()) {
            // Waiting for a poller that we have just taken the core from would cost it dearly.
            let Some(mut inlet) = peers.inlet(slot).try_lock() else { continue };
            if !inlet.as_mut().is_some_and(|inlet| std::mem::take(&mut inlet.stirred)) {
                bell.dismiss(slot, self.announced_polling, || {
                    inlet.as_deref_mut().is_some_and(Inlet::has_work)
                });
            }
        }
    }

    /// Returns whether a peer asks for our attention.
    fn on_ready(&mut self, token: u64) -> bool {
        match token {
            BROKER => self.on_broker(),
            TIMERS => self.on_timers(),
            network::TOKEN => return true,
            _ if token & EXITED == 0 && self.take_wake_ups(token / 2) => return true,
            _ => self.remove_link(token / 2),
        }
        false
    }

    /// Returns false if the peer's end of the socket is closed.
    fn take_wake_ups(&self, serial: u64) -> bool {
        let Some(watched) = self.links.get(&serial) else { return false };
        let socket = watched.loop_end.as_ref().map_or(watched.link.as_fd(), AsFd::as_fd);
        let taken = rustix::net::recv(socket, &mut [0], RecvFlags::DONTWAIT);
        matches!(taken, Ok((1.., _)) | Err(Errno::AGAIN))
    }

    fn on_timers(&mut self) {
        let (engine, now) = (self.engine.clone(), Instant::now());
        // An answer that waits in our own socket is not silence.
        engine.drain_wire(READS_PER_LOOK, Acks::MayWait);
        while let Some(alarm) = engine.timers.take_due(now) {
            match alarm {
                Alarm::Qp(qpn) => drop(engine.qps.with(qpn, |live| live.on_timer(&engine, now))),
                Alarm::Cm => engine.cm.on_timer(&engine, now),
                Alarm::Turns => engine.give_all_turns(),
                Alarm::Reconnect => self.reconnect(),
                Alarm::Faults => engine.follow_faults(),
                Alarm::Arrivals => engine.release_arrivals(now),
                Alarm::Look => {}
                Alarm::LastThread => self.exit_if_last_thread(),
                Alarm::Late(_) => engine.release_late(|_, due| due <= now),
            }
        }
    }

    /// libc ends a process when its last thread ends, but it counts ours too.
    fn exit_if_last_thread(&self) {
        if !(os::thread_state::is_last_thread() && os::thread::exit_as_last_thread().is_ok()) {
            self.engine.timers.schedule(Instant::now() + LAST_THREAD_CHECK, Alarm::LastThread);
        }
    }

    fn on_broker(&mut self) {
        let engine = self.engine.clone();
        if engine.client.receive(|notice| self.on_notice(notice)).is_err() {
            self.reconnect();
        }
    }

    fn reconnect(&self) {
        if let Err(error) = self.engine.client.reconnect() {
            say(format_args!("the broker is gone, so no new connection can be made: {error}"));
            self.engine.timers.schedule(Instant::now() + RECONNECT_PAUSE, Alarm::Reconnect);
        }
    }

    fn on_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Host(host) => self.engine.on_host(host),
            Notice::Fault(injection) => self.engine.on_fault(injection),
            // Whoever asked may have given up.
            Notice::Survey(form) => drop(form.fill(&self.engine.survey())),
            Notice::Peer { slot, first, card, socket, shared } => {
                if let Err(error) = self.add_link(slot, first, card, socket, shared, None) {
                    say(format_args!("cannot share memory with a peer process: {error}"));
                    self.engine.client.forget_introduction(slot);
                    self.engine.peers.note_missed(slot);
                }
            }
            Notice::Cm { datagram, listener } => self.engine.on_cm_message(datagram, listener),
            Notice::Survivors(slots) => self.engine.cm.on_survivors(&self.engine, &slots),
            Notice::Wire(socket) => self.engine.adopt_socket(socket),
            Notice::MissedPeer { slot } => self.engine.peers.note_missed(slot),
        }
    }

    fn add_link(
        &mut self,
        slot: Slot,
        first: bool,
        mut card: Card,
        socket: OwnedFd,
        shared: OwnedFd,
        loop_end: Option<OwnedFd>,
    ) -> Result<()> {
        let earlier = self.links.iter().find(|(_, watched)| watched.link.peer_slot() == slot);
        if let Some((&serial, _)) = earlier {
            self.remove_link(serial);
        }
        let wants_packets = card.bytes.pop() == Some(1);
        let (own_slot, files) = (self.engine.slot, &card.fds);
        let peer = Introduction {
            own_slot,
            peer_slot: slot,
            first,
            card: &card.bytes,
            files,
            socket,
            shared,
        };
        let link = self.engine.endpoint.link(peer)?;
        let pidfd = card.fds.drain(2..).next().map(Private::new);
        let loop_end = loop_end.map(Private::new);

        self.last_serial += 1;
        let token = 2 * self.last_serial;
        self.watch(loop_end.as_ref().map_or(link.as_fd(), AsFd::as_fd), token)?;
        let pidfd = pidfd.filter(|pidfd| self.watch(pidfd, token + EXITED).is_ok());
        self.engine.peers.set_wants_packets(slot, wants_packets);
        self.engine.peers.set(slot, Some(link.clone()));
        self.links.insert(self.last_serial, Watched { link, loop_end, pidfd });
        // The peer may have sent, and been dismissed as unknown, before this.
        let _ = self.engine.endpoint.bell().ring(slot);
        Ok(())
    }

    fn remove_link(&mut self, serial: u64) {
        let Some(Watched { link, pidfd, .. }) = self.links.remove(&serial) else { return };
        let engine = &*self.engine;
        // Other processes hold these files too, so closing them would not end the watch.
        for fd in pidfd.iter().map(AsFd::as_fd).chain([link.as_fd()]) {
            let _ = epoll::delete(&engine.poller, fd);
        }
        link.close();
        if let Some(inlet) = engine.peers.inlet(link.peer_slot()).lock().as_deref_mut() {
            engine.drain(inlet, Budget::BACKLOG);
        }
        engine.peers.set(link.peer_slot(), None);
        engine.peers.set_wants_packets(link.peer_slot(), false);
        engine.qps.for_each(|live| live.on_link_closed(engine, &link));
    }
}
