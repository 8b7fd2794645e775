//! An engine for a simulator, which plays the broker and decides when each thread runs.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use control::records::RecordFile;
use control::{Client, Host, Notice, Owner, PeerInfo, Settings, Welcome};
use os::mapping::{Mapping, Sharing};
use os::thread::Tid;
use os::tokens::Tokens;
use progress::Poller;
use shm::{Grants, Link};
use wire::Slot;

use crate::engine::{Attachment, Background, Engine, TIMERS, shared_memory};
use crate::schedule::POLLER;
use crate::{Context, Device, Result};

/// A process with one thread of the application, and the background thread.
pub struct Process {
    pub context: Context,
    background: Background,
    poller: Poller,
    files: [OwnedFd; 2],
}

impl Process {
    /// The first device of `host` is opened. `socket` must be readable while packets wait.
    pub fn new(
        slot: Slot,
        host: Host,
        socket: OwnedFd,
        settings: Settings,
        seed: u64,
    ) -> Result<Self> {
        let (regions, endpoint, files) = shared_memory()?;
        let welcome = Welcome {
            slot,
            host,
            owner: Owner::default(),
            record_file: RecordFile::new()?,
            faults: Default::default(),
            ordinal: 1,
            audited: false,
        };
        let broker = (Client::without_broker(&settings)?, welcome);
        let engine = Arc::new(Engine::new(settings, broker, (regions, endpoint), seed)?);
        let mut background = Background::new(engine.clone(), peer_info(&engine, &files)?)?;
        background.on_notice(Notice::Wire(socket));
        let device = Device::all_of(&Attachment::without_thread(engine).into()).remove(0);
        let context = Context::on(device, Tokens::new()?)?;
        Ok(Self { context, background, poller: Poller::NEW, files })
    }

    /// Peers copy directly if the liveness of these is held when they are introduced.
    pub fn grants(&self) -> Grants {
        self.background.engine.links.shm.endpoint.grants.clone()
    }

    pub fn misuses(&self) -> u32 {
        self.background.engine.services.reporter.misuses()
    }

    pub fn introduce(&mut self, other: &mut Self) -> Result<()> {
        let (_, shared) = Mapping::create("softverbs-link", Link::SHARED_LEN, Sharing::Writable)?;
        let (ours, theirs) = os::unix::pair()?;
        self.meet(other, true, ours, shared.try_clone()?)?;
        other.meet(self, false, theirs, shared)
    }

    fn meet(&mut self, peer: &Self, first: bool, socket: OwnedFd, shared: OwnedFd) -> Result<()> {
        let engine = &peer.background.engine;
        let (slot, peer_info) = (engine.numbers.slot, peer_info(engine, &peer.files)?);
        self.background.on_notice(Notice::Peer { slot, first, peer_info, socket, shared });
        Ok(())
    }

    pub fn run_application<T>(&mut self, calls: impl FnOnce() -> T) -> T {
        POLLER.set(self.poller);
        let result = calls();
        self.poller = POLLER.with_borrow(|poller| *poller);
        result
    }

    /// Does one turn, and returns how long the thread then sleeps unless it is woken.
    pub fn run_background(&mut self, timer_is_due: bool) -> Result<Option<Duration>> {
        let ready = os::poller::wait(self.as_fd(), Some(Duration::ZERO))?;
        Ok(self.background.on_wake_up(ready.chain(timer_is_due.then_some(TIMERS))))
    }
}

/// Readable when anything but its timer would wake the background thread.
impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.background.engine.services.epoll.as_fd()
    }
}

fn peer_info(engine: &Engine, files: &[OwnedFd]) -> Result<PeerInfo> {
    let bytes = engine.links.shm.endpoint.peer_info(Tid::current());
    crate::engine::peer_info(bytes, &engine.services.settings, files)
}
