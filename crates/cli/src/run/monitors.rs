//! The run's connections to the broker of each host, which keep it running and bring its findings.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use control::stats::Totals;
use control::{Client, Error, Node, RunEvent, RunMonitor, Scope, Settings};

use crate::complain;

pub struct Monitors {
    hosts: Vec<Watched>,
    is_audited: bool,
}

struct Watched {
    settings: Settings,
    /// `None` while the node is down, or if no broker can be started.
    monitor: Option<RunMonitor>,
    is_down: bool,
    /// The run's counters when the node went down.
    counted: Totals,
}

impl Monitors {
    pub fn start(settings: &Settings, is_audited: bool) -> Result<Self> {
        let watch = |settings| {
            let monitor = match RunMonitor::start(&settings, is_audited, Totals::new()) {
                Err(Error::NodeDown(_)) => None,
                monitor => Some(monitor?),
            };
            Ok(Watched { settings, is_down: monitor.is_none(), monitor, counted: Totals::new() })
        };
        let hosts = settings.of_each_host().into_iter().map(watch).collect::<Result<_>>()?;
        Ok(Self { hosts, is_audited })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.hosts.iter().flat_map(|host| &host.monitor).map(AsFd::as_fd)
    }

    /// Hands over what is waiting, and replaces any broker that has been killed.
    pub fn receive(&mut self, mut hear: impl FnMut(RunEvent)) {
        for host in &mut self.hosts {
            let Some(monitor) = &mut host.monitor else { continue };
            if monitor.receive(&mut hear).is_ok() {
                continue;
            }
            let renewed = monitor.renew(&host.settings);
            host.is_down = matches!(renewed, Err(Error::NodeDown(_)));
            if !host.is_down {
                if self.is_audited {
                    complain(
                        "the broker was killed, so a process that ends just now may go unexamined",
                    );
                }
                renewed.as_ref().err().into_iter().for_each(complain);
            }
            host.monitor = renewed.ok();
        }
    }

    /// Hands over all that is yet to be told of the processes that have ended by now.
    pub fn flush(&mut self, mut hear: impl FnMut(RunEvent)) -> Result<()> {
        self.hosts
            .iter_mut()
            .filter(|host| !host.is_down)
            .try_for_each(|host| host.flush(&mut hear))
    }

    /// The counters of the run's processes on each host.
    pub fn counters(&self) -> Result<Vec<Totals>> {
        self.hosts.iter().map(Watched::counters).collect()
    }

    /// For a node that is about to crash. What its processes hold then is no leak.
    pub fn leave(&mut self, node: Node, hear: impl FnMut(RunEvent)) -> Result<()> {
        let host = self.on(node)?;
        // A node that is frozen must crash all the same.
        match host.flush(hear).and_then(|()| host.counters()) {
            Ok(counted) => host.counted = counted,
            Err(error) => complain(format_args!("{node} crashes unexamined: {error:#}")),
        }
        (host.monitor, host.is_down) = (None, true);
        Ok(())
    }

    pub fn rejoin(&mut self, node: Node) -> Result<()> {
        let (is_audited, host) = (self.is_audited, self.on(node)?);
        host.monitor = Some(RunMonitor::start(&host.settings, is_audited, host.counted.clone())?);
        host.is_down = false;
        Ok(())
    }

    fn on(&mut self, node: Node) -> Result<&mut Watched> {
        let found = self.hosts.iter_mut().find(|host| host.settings.node == Some(node));
        found.with_context(|| format!("there is no {node}"))
    }
}

impl Watched {
    fn flush(&mut self, hear: impl FnMut(RunEvent)) -> Result<()> {
        let flushed = self.monitor.as_mut().ok_or(Error::Lost).and_then(|it| it.flush_events(hear));
        flushed.context("cannot learn what the program has left behind")
    }

    fn counters(&self) -> Result<Totals> {
        let run = self.settings.run.context("there is no run")?;
        match self.is_down {
            true => Ok(self.counted.clone()),
            false => Ok(Client::connect(&self.settings)?.counters(Scope::Run(run))?),
        }
    }
}
