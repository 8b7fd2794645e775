//! What all devices of a process share: its slot, its peers, its QPs and its background thread.

mod background;
pub(crate) mod capture;
mod drain;
mod life_cycle;
mod mischief;
pub(crate) mod multicast;
pub(crate) mod network;
mod peers;
mod polling;
pub(crate) mod survey;
mod timers;

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread::JoinHandle;
use std::time::Instant;

use control::records::Ledger;
use control::{Card, Client, LinkChoice, Owner, Settings};
pub(crate) use life_cycle::Health;
use os::fork::{Generation, PerProcess, Private};
use os::thread::Tid;
use queue::Path;
use rustix::event::epoll;
use rustix::process::PidfdFlags;
use rustix::rand::GetRandomFlags;
use shm::{Endpoint, Epoch, Grants, Link};
pub(crate) use timers::Alarm;
use wire::{Qpn, Slot};

use self::background::Background;
use self::capture::Capture;
use self::life_cycle::LifeCycle;
use self::network::{Network, Outlet};
use self::peers::Peers;
use self::polling::Activity;
use self::timers::Timers;
use crate::mw::Windows;
use crate::numbers::{Numbers, limit};
use crate::qp::QpTable;
use crate::xrcd::Domains;
use crate::{Error, Kind, Result, cm, lock};

pub(crate) struct Engine {
    pub settings: Settings,
    pub client: Client,
    pub slot: Slot,
    pub owner: Owner,
    pub ledger: Arc<Ledger>,
    /// Whether the run wants to hear of findings.
    pub audited: bool,
    /// How many it has heard of that are misuse.
    pub misuses: AtomicU32,
    pub gauges: survey::Gauges,
    pub endpoint: Arc<Endpoint>,
    pub peers: Peers,
    pub network: Network,
    groups: multicast::Groups,
    pub qps: QpTable,
    pub timers: Timers,
    pub windows: Windows,
    pub xrc_domains: Domains,
    /// The bytes that are allocated.
    pub device_memory: AtomicU64,
    /// The pages that a NIC would have pinned.
    pub pinned: Mutex<u64>,
    /// The QPs that may have requests held by `--fault late`.
    pub late_qps: Mutex<BTreeSet<Qpn>>,
    pub capture: Option<Arc<Capture>>,
    mischief: mischief::Mischief,
    pub numbers: [Mutex<Numbers>; Kind::ALL.len()],
    pub cm: cm::Agent,
    /// What the background thread sleeps on.
    poller: Private<OwnedFd>,
    activity: Activity,
    life_cycle: LifeCycle,
    random: Mutex<fastrand::Rng>,
    /// Random, so that the next process in this slot does not use the same QPNs.
    first_qp_index: u32,
    epochs: AtomicU32,
    stopping: AtomicBool,
}

/// The link that was chosen for a peer.
pub(crate) enum Way {
    /// `None` if no process has the peer's QPN.
    Local(Option<Arc<Link>>),
    Wire(Arc<Outlet>),
}

impl Engine {
    pub fn random(&self) -> u32 {
        lock(&self.random).u32(..)
    }

    pub fn qpn(&self, number: u32) -> Qpn {
        Qpn::in_slot(self.slot, ((self.first_qp_index + number) % limit(Kind::Qp)) as usize)
    }

    pub fn next_epoch(&self) -> Epoch {
        Epoch::new(self.epochs.fetch_add(1, Relaxed))
    }

    /// Whether `path` takes the wire, whichever QP it leads to.
    #[inline]
    pub fn always_needs_packets(&self, path: &Path) -> bool {
        path.interface.is_none() || self.settings.link == LinkChoice::Udp
    }

    /// Whether `path` takes the wire to a QP in `slot`, as far as we know that process.
    #[inline]
    pub fn needs_packets(&self, path: &Path, slot: Slot) -> bool {
        self.always_needs_packets(path) || self.peers.wants_packets(slot)
    }

    /// Chooses the link to `qpn`, and makes it ready. May wait for the broker.
    pub fn choose_way(&self, path: &Path, qpn: Qpn) -> Result<Way> {
        if path.vector.destination.is_multicast() {
            return Err(multicast::MulticastError::NotUd(path.vector.destination).into());
        }
        let link = if self.always_needs_packets(path) { None } else { self.reach(qpn.slot())? };
        Ok(match self.needs_packets(path, qpn.slot()) {
            true => Way::Wire(self.open_wire(path, qpn)?),
            false => Way::Local(link),
        })
    }

    /// The link to the process in `slot`, if there is one.
    fn reach(&self, slot: Slot) -> Result<Option<Arc<Link>>> {
        let known = || self.peers.with_link(slot, Arc::clone);
        if let Some(link) = known().filter(|link| !link.peer_has_ended()) {
            return Ok(Some(link));
        }
        if !self.client.introduce(slot, Link::SHARED_LEN)? {
            return Ok(None);
        }
        match known() {
            None if self.peers.take_missed(slot) => Err(Error::PeerNotLinked),
            link => Ok(link),
        }
    }

    /// Makes the background thread look for work now.
    fn wake_background(&self) {
        self.peers.with_link(self.slot, |link| link.wake_peer());
    }
}

impl transport::Clock for Engine {
    fn now(&self) -> Instant {
        Instant::now()
    }
}

/// The engine runs while one of these exists.
pub(crate) struct Attachment {
    pub engine: Arc<Engine>,
    thread: Option<JoinHandle<()>>,
    generation: Generation,
}

static CURRENT: PerProcess<Mutex<Weak<Attachment>>> = PerProcess::new();

impl Attachment {
    pub fn current() -> Option<Arc<Self>> {
        lock(CURRENT.get()).upgrade()
    }

    /// This process's attachment, which is made if there is none.
    pub fn acquire() -> Result<Arc<Self>> {
        if let Some(attachment) = Self::current() {
            return Ok(attachment);
        }
        // These steps take the loader's lock, whose holder may be a constructor that is on its way
        // here. So they come before our own lock.
        os::thread::bind_preloaded_wrappers();
        os::memory::recover_from_faults();
        os::barrier::enable();
        let (endpoint, files) = Endpoint::new()?;
        let (thread, tid, give_work) = start_thread(endpoint.grants.clone())?;

        let mut current = lock(CURRENT.get());
        if let Some(attachment) = current.upgrade() {
            return Ok(attachment);
        }
        let background = attach(endpoint, files, tid)?;
        let (engine, generation) = (background.engine().clone(), Generation::current());
        give_work.send(background).map_err(|_| Error::Panic)?;
        // The application has a thread for at least as long as it has this one.
        let weak = Arc::downgrade(&engine);
        os::thread::at_thread_exit(move || {
            if let Some(engine) = weak.upgrade().filter(|_| !generation.is_inherited()) {
                engine.timers.schedule(Instant::now(), Alarm::LastThread);
            }
        });
        let attachment = Arc::new(Self { engine, thread: Some(thread), generation });
        *current = Arc::downgrade(&attachment);
        Ok(attachment)
    }
}

/// The thread comes before the engine, because peers must be told its id. It ends unless it is
/// sent its work.
fn start_thread(grants: Grants) -> Result<(JoinHandle<()>, Tid, mpsc::Sender<Background>)> {
    let (give_tid, tid) = mpsc::channel();
    let (give_work, work) = mpsc::channel::<Background>();
    let thread = os::thread::spawn("softverbs", move || {
        let _alive = grants.liveness().hold();
        let _ = give_tid.send(Tid::current());
        if let Ok(background) = work.recv() {
            os::lock::never_favour_this_thread();
            background.run();
        }
    })?;
    Ok((thread, tid.recv().map_err(|_| Error::Panic)?, give_work))
}

fn attach(endpoint: Endpoint, files: [OwnedFd; 2], thread: Tid) -> Result<Background> {
    let settings = Settings::of_program()?.clone();
    let client = Client::connect(&settings)?;
    // A card is the local link's, and a byte that says whether we want packets instead.
    let bytes = [endpoint.card(thread), vec![(settings.link == LinkChoice::Udp).into()]].concat();
    let card = Card { bytes, fds: files.into() };

    // A pidfd shows peers our death even if some child holds our sockets open.
    let pidfd = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty());
    let mut fds = card.fds.iter().map(|fd| fd.try_clone()).collect::<Result<Vec<_>, _>>()?;
    fds.extend(pidfd);
    let welcome = client.attach(Card { bytes: card.bytes.clone(), fds })?;

    // A run has checked its devices, so one that is missing there has been removed since.
    if settings.run.is_none() {
        welcome.host.devices(&settings)?;
    }

    let mut seed = [0; 8];
    rustix::rand::getrandom(&mut seed, GetRandomFlags::empty())?;
    let mut random = fastrand::Rng::with_seed(u64::from_ne_bytes(seed));
    // A process that has outlived its run goes on without it.
    let capture = settings.capture.as_ref().and_then(|it| Capture::open(it).ok()).map(Arc::new);
    crate::faults::start(&settings, welcome.ordinal, &welcome.faults);
    let engine = Engine {
        settings,
        client,
        slot: welcome.slot,
        owner: welcome.owner,
        ledger: welcome.ledger,
        audited: welcome.audited,
        misuses: AtomicU32::new(0),
        gauges: survey::Gauges::default(),
        endpoint: endpoint.into(),
        peers: Peers::default(),
        network: Network::default(),
        poller: Private::new(epoll::create(epoll::CreateFlags::CLOEXEC)?),
        groups: Default::default(),
        qps: QpTable::default(),
        timers: Timers::new()?,
        windows: Windows::default(),
        xrc_domains: Domains::default(),
        device_memory: AtomicU64::new(0),
        pinned: Mutex::new(0),
        late_qps: Mutex::default(),
        capture,
        mischief: Default::default(),
        numbers: Default::default(),
        cm: cm::Agent::new(welcome.slot, random.u64(..)),
        activity: Activity::default(),
        life_cycle: LifeCycle::default(),
        first_qp_index: random.u32(..limit(Kind::Qp)),
        epochs: AtomicU32::new(random.u32(..)),
        random: Mutex::new(random),
        stopping: AtomicBool::new(false),
    };
    engine.on_host(welcome.host);
    Background::new(Arc::new(engine), card)
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.generation.is_inherited() {
            // The thread is the parent's. Its reference keeps the engine from ever being dropped.
            return std::mem::forget(thread);
        }
        self.engine.stopping.store(true, Relaxed);
        self.engine.wake_background();
        if let Some(thread) = thread.filter(|it| it.thread().id() != std::thread::current().id()) {
            let _ = thread.join();
        }
    }
}
