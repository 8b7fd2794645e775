//! What the links and the QPs may use of their process. None of it can reach a QP.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use control::{Client, DeviceName, FaultSpec, Settings};
use os::fork::Private;
use rustix::event::epoll;

use crate::diag::{Capture, Reporter};
use crate::host::HostView;
use crate::inject::Netem;
use crate::memory::AppMemory;
use crate::monitor::Monitors;
use crate::schedule::{Tasks, Timers};

pub(crate) struct Services {
    pub settings: Settings,
    pub client: Arc<Client>,
    pub host: HostView,
    pub memory: AppMemory,
    pub timers: Timers,
    pub tasks: Tasks,
    pub netem: Netem,
    pub reporter: Arc<Reporter>,
    pub capture: Option<Arc<Capture>>,
    /// What the background thread sleeps on.
    pub epoll: Private<OwnedFd>,
    has_fast_paths: AtomicBool,
    has_checked_express_lane: AtomicBool,
}

impl Services {
    pub fn new(settings: Settings, reporter: Arc<Reporter>, memory: AppMemory) -> io::Result<Self> {
        // A process that has outlived its run goes on without it.
        let capture = settings.capture.as_ref().and_then(|it| Capture::open(it).ok()).map(Arc::new);
        Ok(Self {
            settings,
            client: reporter.client.clone(),
            host: HostView::default(),
            memory,
            timers: Timers::new()?,
            tasks: Tasks::default(),
            netem: Netem::new(capture.clone()),
            reporter,
            has_fast_paths: false.into(),
            has_checked_express_lane: false.into(),
            capture,
            epoll: Private::new(epoll::create(epoll::CreateFlags::CLOEXEC)?),
        })
    }

    pub fn devices(&self) -> Vec<DeviceName> {
        self.host.devices(&self.settings)
    }

    /// The one switch for the express lane, direct copies, gathered posts and delayed ACKs.
    #[inline(always)]
    pub fn has_fast_paths(&self) -> bool {
        self.has_fast_paths.load(Relaxed)
    }

    /// Whether the express lane stays open for the checks of `--strict`, which it then calls itself.
    #[inline(always)]
    pub fn has_checked_express_lane(&self) -> bool {
        self.has_checked_express_lane.load(Relaxed)
    }

    #[inline(always)]
    pub fn monitors(&self) -> &Monitors {
        &self.memory.monitors
    }

    pub fn follow(&self, faults: &[FaultSpec]) {
        self.netem.follow(faults);
        self.monitors().follow(faults);
        let is_allowed = !(self.settings.no_fast_paths || self.netem.is_delaying());
        self.has_fast_paths.store(is_allowed && !self.monitors().is_on(), Relaxed);
        self.has_checked_express_lane
            .store(is_allowed && self.monitors().only_check_ownership(), Relaxed);
    }
}
