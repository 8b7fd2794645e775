//! The faults `crash` and `start`, which the run that owns the cluster carries out.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use control::connection::{Connection, Delivery};
use control::{FaultSpec, Settings, When, agent};

use crate::askers::Askers;

const SOCKET: &str = "power";

/// Returns once the run has done it, or has begun to wait for its time.
pub fn ask(settings: &Settings, spec: FaultSpec) -> Result<()> {
    ensure!(
        settings.as_other_user().is_none(),
        "in root's cluster, only root can crash or start a node"
    );
    let cluster = settings.cluster.as_ref().context("there is no cluster")?;
    let mut run = agent::connect_in(cluster, SOCKET)?.context("the cluster has ended")?;
    run.send(&spec, &[], Delivery::Reliable)?;
    // The run may first wait for a broker that is stopped.
    os::poller::await_input([run.as_fd()], None)?;
    let outcome: Result<(), String> = agent::await_message(&run)?.message;
    outcome.map_err(|cause| anyhow!(cause))
}

pub fn is_run_ending(cluster: &Path) -> bool {
    !matches!(agent::connect_in(cluster, SOCKET), Ok(Some(_)))
}

/// What the run has been asked for.
pub struct Requests {
    askers: Askers,
    waiting: Vec<(Instant, FaultSpec)>,
}

impl Requests {
    /// With the `faults` that the run starts with.
    pub fn listen(cluster: &Path, faults: &[FaultSpec]) -> Result<Self> {
        let askers = Askers::new(os::unix::listen_in(cluster, SOCKET)?);
        let now = Instant::now();
        Ok(Self {
            askers,
            waiting: faults.iter().map(|spec| (now + wait_of(spec), *spec)).collect(),
        })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.askers.descriptors()
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.waiting.iter().map(|(due, _)| *due).min()
    }

    /// Calls `perform` for each that is due.
    pub fn serve(&mut self, mut perform: impl FnMut(FaultSpec) -> Result<()>) -> Result<()> {
        for socket in self.askers.take_ready() {
            // The asker can go at any time, as when it is on the node that crashes.
            let mut asker = Connection::new(socket);
            let Ok(spec) = agent::await_message(&asker).map(|it| it.message) else { continue };
            let outcome = match wait_of(&spec) {
                Duration::ZERO => perform(spec).map_err(|error| format!("{error:#}")),
                wait => {
                    self.waiting.push((Instant::now() + wait, spec));
                    Ok(())
                }
            };
            let _ = asker.send(&outcome, &[], Delivery::Reliable);
        }
        self.waiting.sort_by_key(|(due, _)| *due);
        let due = self.waiting.partition_point(|(due, _)| *due <= Instant::now());
        self.waiting.drain(..due).try_for_each(|(_, spec)| perform(spec))
    }
}

fn wait_of(spec: &FaultSpec) -> Duration {
    if let When::After(time) = spec.when { time } else { Duration::ZERO }
}
