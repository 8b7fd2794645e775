//! Starting a process's engine at its first use of RDMA, and stopping it after the last.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread::JoinHandle;

use control::{Client, LinkChoice, PeerInfo, Settings};
use memory::RegionTable;
use os::clock;
use os::fork::{Generation, PerProcess};
use os::thread::Tid;
use rustix::rand::GetRandomFlags;
use shm::{Endpoint, Grants};

use super::Engine;
use super::background::Background;
use crate::inject::faults;
use crate::schedule::Alarm;
use crate::{Error, Result, lock};

/// The engine runs while one of these exists.
pub(crate) struct Attachment {
    pub engine: Arc<Engine>,
    thread: Option<JoinHandle<()>>,
    stopping: Arc<AtomicBool>,
    generation: Generation,
}

static CURRENT: PerProcess<Mutex<Weak<Attachment>>> = PerProcess::new();

impl Attachment {
    pub fn current() -> Option<Arc<Self>> {
        lock(CURRENT.get()).upgrade()
    }

    #[cfg(feature = "simulation")]
    pub fn without_thread(engine: Arc<Engine>) -> Self {
        Self { engine, thread: None, stopping: Arc::default(), generation: Generation::current() }
    }

    /// This process's attachment, which is made if there is none.
    pub fn acquire() -> Result<Arc<Self>> {
        if let Some(attachment) = Self::current() {
            return Ok(attachment);
        }
        // These steps take the loader's lock, whose holder may be a constructor that is on its way
        // here. So they come before our own lock.
        os::thread::bind_late_symbols();
        os::memory::recover_from_faults();
        os::barrier::enable();
        os::sanitizer::Sanitizer::of_program();
        let ((regions, endpoint, files), stopping) =
            (shared_memory()?, Arc::<AtomicBool>::default());
        let (thread, tid, give_work) = start_thread(endpoint.grants.clone(), stopping.clone())?;

        let mut current = lock(CURRENT.get());
        if let Some(attachment) = current.upgrade() {
            return Ok(attachment);
        }
        let background = attach(regions, endpoint, files, tid)?;
        let (engine, generation) = (background.engine.clone(), Generation::current());
        give_work.send(background).map_err(|_| Error::Panic)?;
        // Until the calling thread ends, the background thread cannot be the process's last.
        let services = Arc::downgrade(&engine.services);
        os::thread::at_thread_exit(move || {
            if let Some(services) = services.upgrade().filter(|_| !generation.is_inherited()) {
                services.timers.schedule(clock::now(), Alarm::LastThread);
            }
        });
        let attachment = Arc::new(Self { engine, thread: Some(thread), stopping, generation });
        *current = Arc::downgrade(&attachment);
        Ok(attachment)
    }
}

/// The thread comes before the engine, because peers must be told its id. It ends unless it is
/// sent its work.
fn start_thread(
    grants: Grants,
    stopping: Arc<AtomicBool>,
) -> Result<(JoinHandle<()>, Tid, mpsc::Sender<Background>)> {
    let (give_tid, tid) = mpsc::channel();
    let (give_work, work) = mpsc::channel::<Background>();
    let thread = os::thread::spawn("softverbs", move || {
        let _alive = grants.liveness().hold();
        let _ = give_tid.send(Tid::current());
        if let Ok(background) = work.recv() {
            os::lock::never_favour_this_thread();
            background.run(&stopping);
        }
    })?;
    Ok((thread, tid.recv().map_err(|_| Error::Panic)?, give_work))
}

/// What local peers map of this process, and the files for them.
pub(crate) fn shared_memory() -> Result<(RegionTable, Arc<Endpoint>, [OwnedFd; 2])> {
    let (regions, spare, regions_file) = RegionTable::create()?;
    let (endpoint, doorbell_file) = Endpoint::new(spare)?;
    Ok((regions, endpoint.into(), [doorbell_file, regions_file]))
}

fn attach(
    regions: RegionTable,
    endpoint: Arc<Endpoint>,
    files: [OwnedFd; 2],
    thread: Tid,
) -> Result<Background> {
    let mut settings = Settings::of_program()?.clone().with_added_devices();
    if settings.as_other_user().is_some() {
        settings.link = LinkChoice::Udp;
    }
    if os::yama::scope() == Some(1) && os::thread::pid_namespace().is_some() {
        control::outermost_run().into_iter().for_each(os::yama::admit);
    }
    let client = Client::connect(&settings)?;
    let own_peer_info = peer_info(endpoint.peer_info(thread), &settings, &files)?;
    let welcome = client.attach(peer_info(endpoint.peer_info(thread), &settings, &files)?)?;
    // A run has checked its devices, so one that is missing there has been removed since.
    if settings.run.is_none() {
        welcome.host.devices(&settings)?;
    }

    let mut seed = [0; 8];
    rustix::rand::getrandom(&mut seed, GetRandomFlags::empty())?;
    faults::start(&settings, welcome.ordinal, &welcome.faults);
    let engine =
        Engine::new(settings, (client, welcome), (regions, endpoint), u64::from_ne_bytes(seed))?;
    Background::new(engine.into(), own_peer_info)
}

/// Adds to the local link's `bytes` one that says whether we want packets instead.
pub(crate) fn peer_info(
    mut bytes: Vec<u8>,
    settings: &Settings,
    files: &[OwnedFd],
) -> Result<PeerInfo> {
    bytes.push((settings.link == LinkChoice::Udp).into());
    Ok(PeerInfo { bytes, fds: files.iter().map(OwnedFd::try_clone).collect::<Result<_, _>>()? })
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.generation.is_inherited() {
            // The thread is the parent's. Its reference keeps the engine from ever being dropped.
            return std::mem::forget(thread);
        }
        self.stopping.store(true, Relaxed);
        self.engine.services.timers.wake_background();
        if let Some(thread) = thread.filter(|it| it.thread().id() != std::thread::current().id()) {
            let _ = thread.join();
        }
    }
}
