//! The event loop: who comes, who goes, and when the broker itself does.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use control::connection::{Buffer, Delivery, Envelope};
use control::protocol::{FromBroker, ToBroker, Version};
use control::{Host, RunId, Settings, Stamp};
use os::netlink::Monitor;
use rustix::event::epoll;
use wire::{Psn, Slot};

use crate::clients::{ClientId, Clients, Source};
use crate::cm_router::CmRouter;
use crate::faults::Underway;
use crate::ports::Ports;
use crate::qp1::Qp1;
use crate::runs::Run;
use crate::slots::Slots;
use crate::{Error, Result};

/// How long the broker waits for its first client, and for another after its last.
const FIRST_WAIT: Duration = Duration::from_secs(2);
const LINGER: Duration = Duration::from_millis(100);
/// How long requests wait for an earlier broker's processes to come back. One may be stopped.
const RECOVERY: Duration = Duration::from_secs(1);
/// How often to look for what raises no event: an absentee's exit, or a descriptor coming free.
const TICK: Duration = Duration::from_millis(20);
/// The most messages from one client before the others have their turn.
const TURN: usize = 64;

pub struct Broker {
    /// Before the listener, so that the RoCEv2 port is free by the time that another broker starts.
    pub cm_router: CmRouter,
    /// Whether the poller reports QP 1's packets.
    receiving: bool,
    listener: OwnedFd,
    /// When to accept again, after running out of descriptors.
    paused_until: Option<Instant>,
    pub monitor: Monitor,
    buffer: Buffer,
    pub clients: Clients,
    pub slots: Slots,
    pub host: Host,
    pub recovery: Option<Recovery>,
    /// The slots of an earlier broker's processes that have not come back. One may be stopped.
    pub inherited: HashSet<Slot>,
    pub runs: HashMap<RunId, Run>,
    pub faults: Vec<Underway>,
    /// The counters of the processes that have gone.
    pub counted: control::stats::Totals,
}

/// The wait for the processes of an earlier broker. Until they are back, this one would deny
/// that they exist and give away their ports.
pub struct Recovery {
    deadline: Instant,
    pub absent: HashSet<Slot>,
    pub postponed: Vec<(ClientId, Envelope<ToBroker>)>,
}

impl Broker {
    pub fn new(settings: &Settings, listener: OwnedFd) -> Result<Self> {
        // Subscribed before the first look, so that no change falls between the two.
        let monitor = Monitor::new().map_err(Error::Interfaces)?;
        let random = || RandomState::new().hash_one(());
        let blank = Host { stamp: Stamp(random()), ..Host::default() };
        let host = blank.following(os::netlink::links().map_err(Error::Interfaces)?);
        let clients = Clients::new()?;
        Source::Listener.watch(&clients.poller, &listener)?;
        Source::Netlink.watch(&clients.poller, &monitor)?;

        let slots = Slots::new(settings)?;
        let absent: HashSet<_> = Slots::all().filter(|slot| slots.is_leased(*slot)).collect();
        let (inherited, deadline) = (absent.clone(), Instant::now() + RECOVERY);
        let recovery =
            (!absent.is_empty()).then(|| Recovery { deadline, absent, postponed: Vec::new() });
        let buffer = Buffer::default();
        let ports = Ports::new(os::route::ephemeral_ports(), random());
        let cm_router = CmRouter::new(ports, Qp1::new(Psn::new(random() as u32)));
        Ok(Self {
            listener,
            paused_until: None,
            monitor,
            buffer,
            clients,
            slots,
            receiving: false,
            cm_router,
            host,
            recovery,
            inherited,
            runs: HashMap::new(),
            faults: Vec::new(),
            counted: Default::default(),
        })
    }

    pub fn run(mut self) -> Result<()> {
        let mut exit_at = Some(Instant::now() + FIRST_WAIT);
        loop {
            let timeout = if self.recovery.is_some() || self.paused_until.is_some() {
                Some(TICK)
            } else {
                let faults = self.faults.iter().map(|fault| fault.deadline);
                let next = faults.chain(exit_at).chain(self.cm_router.deadline()).min();
                next.map(|at| at.saturating_duration_since(Instant::now()))
            };
            for token in os::poller::wait(self.clients.poller.as_fd(), timeout)? {
                self.dispatch(Source::from_token(token))?;
                exit_at.take_if(|_| !self.clients.is_empty());
            }
            self.tick()?;
            self.start_receiving()?;
            while let Some(id) = self.clients.failed.pop() {
                self.dismiss(id);
            }
            self.conclude_faults();
            let now = Instant::now();
            if self.clients.is_empty() && now >= *exit_at.get_or_insert(now + LINGER) {
                return Ok(());
            }
        }
    }

    fn dispatch(&mut self, source: Source) -> io::Result<()> {
        match source {
            Source::Listener => self.accept()?,
            Source::Netlink => self.follow_changes(),
            Source::Qp1 => self.cm_router.receive(&mut self.clients, &self.host),
            Source::Socket(id) => {
                self.clients.flush(id);
                if self.read(id, TURN).is_err() {
                    match self.clients.get(id).and_then(|client| client.slot) {
                        Some(_) => self.remove(id),
                        // A run that is ending waits for this, so its processes' events go first.
                        None => self.clients.failed.push(id),
                    }
                }
            }
            Source::Exit(id) => self.dismiss(id),
        }
        Ok(())
    }

    fn accept(&mut self) -> io::Result<()> {
        match os::unix::accept(&self.listener) {
            Ok(socket) => socket.into_iter().for_each(|socket| self.clients.admit(socket)),
            Err(_) => {
                epoll::delete(&self.clients.poller, &self.listener)?;
                self.paused_until = Some(Instant::now() + TICK);
            }
        }
        Ok(())
    }

    fn tick(&mut self) -> io::Result<()> {
        self.cm_router.expire(&mut self.clients, Instant::now());
        if self.paused_until.take_if(|until| Instant::now() >= *until).is_some() {
            Source::Listener.watch(&self.clients.poller, &self.listener)?;
        }
        let recovered = self.recovery.take_if(|recovery| {
            !recovery.absent.iter().any(|slot| self.slots.is_leased(*slot))
                || Instant::now() >= recovery.deadline
        });
        let Some(Recovery { absent, postponed, .. }) = recovered else { return Ok(()) };
        let stopped = absent.into_iter().filter(|slot| self.slots.is_leased(*slot));
        let survivors = self.clients.processes.keys().copied().chain(stopped).collect();
        self.clients.broadcast(&FromBroker::Survivors(survivors), Delivery::Reliable);
        for (id, envelope) in postponed {
            if self.handle(id, envelope).is_err() {
                self.remove(id);
            }
        }
        Ok(())
    }

    /// Packets wait in the socket until the processes that they may be for are back.
    fn start_receiving(&mut self) -> io::Result<()> {
        if let (false, None, Some(socket)) =
            (self.receiving, &self.recovery, self.cm_router.qp1.socket())
        {
            Source::Qp1.watch(&self.clients.poller, socket)?;
            self.receiving = true;
        }
        Ok(())
    }

    /// Handles up to `limit` messages. An error is the end of the client.
    fn read(&mut self, id: ClientId, limit: usize) -> io::Result<()> {
        for _ in 0..limit {
            let Some(client) = self.clients.get(id) else { break };
            if client.greeted {
                let Some(envelope) = client.connection.receive(&mut self.buffer)? else { break };
                self.handle(id, envelope)?;
            } else {
                let Some(theirs) = client.connection.receive::<Version>(&mut self.buffer)? else {
                    break;
                };
                client.greeted = true;
                self.clients.send(id, &Version::ours(), &[], Delivery::Reliable);
                if theirs.message != Version::ours() {
                    return Err(io::ErrorKind::Unsupported.into());
                }
            }
        }
        Ok(())
    }

    /// Removes a client, after acting on the last things that it said.
    pub fn dismiss(&mut self, id: ClientId) {
        if let Some(client) = self.clients.get(id) {
            let _ = rustix::net::shutdown(&client.connection, rustix::net::Shutdown::Read);
        }
        // This ends in an error, at the end of the stream.
        let _ = self.read(id, usize::MAX);
        self.remove(id);
    }

    fn remove(&mut self, id: ClientId) {
        if let Some(record_file) = self.clients.record_file(id) {
            self.cm_router.qp1.send_owed_acks(record_file);
        }
        self.leave_run(id);
        if let Some((slot, reach)) = self.clients.remove(id) {
            self.slots.release(slot, Instant::now());
            self.cm_router.clean_up_process(&mut self.clients, &self.host, slot, reach);
        }
    }
}
