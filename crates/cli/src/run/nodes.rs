//! The cluster of a run with `--nodes`, whose nodes crash and start as the run is asked.

use std::fs::File;

use anyhow::{Context, Result};
use control::{Fault, FaultSpec, Node, RunEvent};
use os::signals::Signals;

use super::monitors::Monitors;
use crate::cluster::Cluster;
use crate::cluster::power::Requests;
use crate::session::Session;

pub struct Nodes<'a> {
    /// It goes first, which tells `softverbs on` that the nodes end with the run.
    pub requests: Requests,
    pub cluster: Cluster,
    session: &'a Session,
    signals: &'a Signals,
    _foreground: Option<Foreground>,
}

/// The terminal that we had in the foreground. A shell on a node takes it, and cannot give it back
/// to a process group outside its pid namespace.
struct Foreground(File);

impl Foreground {
    fn note() -> Option<Self> {
        let terminal = File::open("/dev/tty").ok()?;
        os::signals::is_foreground(&terminal).then_some(Self(terminal))
    }
}

impl Drop for Foreground {
    fn drop(&mut self) {
        os::signals::take_abandoned_terminal(&self.0);
    }
}

impl<'a> Nodes<'a> {
    pub fn start(
        mut cluster: Cluster,
        of_power: &[FaultSpec],
        session: &'a Session,
        signals: &'a Signals,
    ) -> Result<Self> {
        let (settings, _foreground) = (&session.settings, Foreground::note());
        cluster.start(&Node::all(settings.nodes).collect::<Vec<_>>(), session, signals)?;
        let folder = settings.cluster.as_ref().context("there is no cluster")?;
        Ok(Self {
            cluster,
            requests: Requests::listen(folder, of_power)?,
            session,
            signals,
            _foreground,
        })
    }

    /// Does what is due. A node that is already as it is asked to be is left alone.
    pub fn serve(&mut self, monitors: &mut Monitors, mut hear: impl FnMut(RunEvent)) -> Result<()> {
        let Self { cluster, requests, session, signals, .. } = self;
        requests.serve(|spec| {
            let node = spec.aim.node.context("the fault names no node")?;
            match (spec.fault, cluster.is_running(node)) {
                (Fault::Crash, true) => {
                    monitors.leave(node, &mut hear)?;
                    cluster.crash(node)
                }
                (Fault::Start, false) => {
                    cluster.start(&[node], session, signals).and_then(|()| monitors.rejoin(node))
                }
                _ => Ok(()),
            }
        })
    }
}
