//! What all devices of a process share, and the two kinds of thread that keep it going.

mod attachment;
mod background;
mod holds;
mod numbers;
mod peer_watch;
mod poll;
mod port_events;
mod stats;

use std::sync::{Arc, Mutex};

pub(crate) use attachment::Attachment;
use control::{ChaosKind, Client, Settings, Welcome};
pub(crate) use holds::stand_still;
use memory::RegionTable;
pub(crate) use numbers::Numbers;
pub use numbers::limit;
pub(crate) use port_events::Health;
use progress::Work;
use shm::Endpoint;
pub(crate) use stats::Inspect;
#[cfg(feature = "simulation")]
pub(crate) use {
    attachment::peer_info, attachment::shared_memory, background::Background, background::TIMERS,
};

use self::poll::Activity;
use self::port_events::PortEvents;
use self::stats::InspectedObjects;
use crate::Result;
use crate::cm_agent::Agent;
use crate::diag::Reporter;
use crate::link::Links;
use crate::memory::AppMemory;
use crate::monitor::{Held, Monitors};
use crate::qp::{Dispatcher, QpTable};
use crate::schedule::{CaughtUp, Task};
use crate::services::Services;

pub(crate) struct Engine {
    pub services: Arc<Services>,
    pub links: Links,
    pub qps: QpTable,
    pub cm: Agent,
    pub numbers: Numbers,
    pub quotas: Mutex<Quotas>,
    pub inspected: InspectedObjects,
    pub port_events: PortEvents,
    activity: Activity,
}

/// What the application's objects use of the device, besides their numbers.
#[derive(Default)]
pub(crate) struct Quotas {
    /// In bytes.
    pub device_memory: u64,
    /// The pages that a NIC would have pinned.
    pub pinned_pages: u64,
}

impl Engine {
    pub fn new(
        settings: Settings,
        (client, welcome): (Client, Welcome),
        (regions, endpoint): (RegionTable, Arc<Endpoint>),
        seed: u64,
    ) -> Result<Self> {
        let reporter = Arc::new(Reporter::new(client, &welcome, &settings));
        let memory = AppMemory::new(regions, endpoint.clone(), Monitors::new(&settings, &reporter));
        let reuses_qpns = settings.has_chaos(ChaosKind::QpnReuse);
        let services = Arc::new(Services::new(settings, reporter, memory)?);
        let mut random = fastrand::Rng::with_seed(seed);
        let engine = Self {
            links: Links::new(services.clone(), endpoint, random.u32(..)),
            services,
            qps: Default::default(),
            cm: Agent::new(welcome.slot, random.u64(..)),
            numbers: Numbers::new(welcome.slot, random, reuses_qpns),
            quotas: Default::default(),
            inspected: Default::default(),
            port_events: Default::default(),
            activity: Default::default(),
        };
        engine.port_events.follow(&engine, Some(welcome.host));
        Ok(engine)
    }

    #[inline(always)]
    fn dispatcher(&self) -> Dispatcher<'_> {
        Dispatcher { table: &self.qps, links: &self.links }
    }

    /// Handles and acknowledges all that peers have sent so far. No lock may be held.
    pub fn catch_up(&self) -> CaughtUp {
        let caught_up = self.links.catch_up(&self.dispatcher());
        holds::release(self, |hold| hold.held == Held::Completions);
        caught_up
    }

    /// Gives the first task of the run queue its turn.
    #[inline(never)]
    fn run_task(&self) -> Work {
        match self.services.tasks.pop() {
            Some(Task::Transmit(qpn)) => {
                Work::REQUEST
                    + self.qps.with(qpn, |it| it.transmit(&self.links)).unwrap_or_default()
            }
            Some(Task::ServeHosts) => {
                Work::REQUEST + self.links.udp.serve_hosts(&self.dispatcher())
            }
            None => Work::NONE,
        }
    }

    /// For when a fault has begun or ended. No lock may be held.
    pub fn follow_faults(&self) {
        // What was on its way before the fault is not lost to it.
        self.catch_up();
        self.port_events.follow(self, None);
    }
}
