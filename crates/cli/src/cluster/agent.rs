//! A node's keeper and its agent, which is process 1 there and starts all commands.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Command;

use anyhow::{Context, Result};
use control::agent::{Agent, BrokerConnection, FromAgent, ToAgent};
use control::connection::{Buffer, Connection, Delivery, Envelope};
use control::{Published, Settings};
use os::signals::Signals;
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::device_files::DeviceFiles;
use super::on::Job;
use super::{READY, explain_refusal, files, network};
use crate::entrance::Entrance;

/// Runs `work`, and tells the run of its error. Nobody reads our standard error.
pub fn reporting_to_run(work: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let mut run = &File::from(io::stdin().as_fd().try_clone_to_owned()?);
    work(run).inspect_err(|error| drop(writeln!(run, "{error:#}")))
}

/// Only a child can be in a new pid namespace, so the keeper makes one and waits for the agent.
pub fn keep(nics: u8) -> Result<()> {
    // We are in the run's process group, whose signals must not end the nodes before the run ends.
    let signals = Signals::capture()?;
    let mut agent = Command::new(std::env::current_exe()?);
    os::namespaces::enter_new_host().map_err(explain_refusal)?;
    signals.spawn(agent.args(["node-agent", &nics.to_string()]))?.wait()?;
    Ok(())
}

pub fn serve(mut run: &File, nics: u8) -> Result<()> {
    let settings = Settings::from_env()?;
    let (cluster, node) = settings.cluster.clone().zip(settings.node).context("this is no node")?;
    files::prepare_node(&cluster, node)?;
    let has_ipv6 = network::prepare_ipv6();
    run.write_all(READY.as_bytes())?;
    run.read_exact(&mut [0; READY.len()])?;
    network::configure_node(node, settings.nodes, nics, has_ipv6)
        .context("cannot set up the network")?;
    os::namespaces::drop_lent_capabilities()?;

    let (_published, signals) = (Published::new(&settings)?, Signals::capture()?);
    let devices = DeviceFiles::new(discovery::node_files::root(&cluster, node));
    let listener = Agent { cluster, node }.listen()?;
    let (entrance, user) = (Entrance::open(&settings)?, process::geteuid().as_raw());
    // The nodes start their brokers side by side. The run would wait for each in turn.
    let _broker = BrokerConnection::open(&settings, user)?;
    run.write_all(READY.as_bytes())?;

    let mut server =
        Server { settings, signals, devices, callers: Vec::new(), buffer: Buffer::default() };
    while server.wait(run.as_fd(), [listener.as_fd(), entrance.as_fd()])? {
        entrance.serve();
        // Without a descriptor to spare, the caller waits until a command has ended.
        while let Ok(Some(socket)) = os::unix::accept(&listener) {
            server.callers.push(Caller {
                connection: Connection::new(socket),
                command: None,
                leads_group: false,
            });
        }
        server.hear_callers();
        server.take_signals()?;
    }
    Ok(())
}

struct Server {
    settings: Settings,
    signals: Signals,
    devices: DeviceFiles,
    callers: Vec<Caller>,
    buffer: Buffer,
}

struct Caller {
    connection: Connection,
    /// It has not been reaped.
    command: Option<Pid>,
    /// Unlike the run's own command, it leads a process group.
    leads_group: bool,
}

impl Caller {
    fn signal(&self, number: i32, to_group: bool) {
        self.command
            .iter()
            .for_each(|pid| os::signals::send(*pid, number, to_group && self.leads_group));
    }
}

/// A command does not outlive the `softverbs on` that stands for it.
impl Drop for Caller {
    fn drop(&mut self) {
        self.signal(Signal::KILL.as_raw(), true);
    }
}

impl Server {
    /// Returns false once the node is to end.
    fn wait(&self, run: BorrowedFd, listeners: [BorrowedFd; 2]) -> Result<bool> {
        let callers = self.callers.iter().map(|it| it.connection.as_fd());
        let all = [run, self.signals.as_fd()].into_iter().chain(listeners).chain(callers);
        Ok(os::poller::await_input(all, None)? != Some(0))
    }

    fn hear_callers(&mut self) {
        let mut callers = std::mem::take(&mut self.callers);
        callers.retain_mut(|caller| self.hear(caller).is_ok());
        self.callers = callers;
    }

    /// An error means that the caller has gone.
    fn hear(&mut self, caller: &mut Caller) -> io::Result<()> {
        while let Some(Envelope { message, fds }) = caller.connection.receive(&mut self.buffer)? {
            let done = match message {
                ToAgent::Run => self.start(fds, caller),
                ToAgent::Signal { number, to_group } => {
                    caller.signal(number, to_group);
                    Ok(())
                }
            };
            if let Err(error) = done {
                let errno = error.raw_os_error().unwrap_or_default();
                let failed = FromAgent::Failed { errno, message: error.to_string() };
                caller.connection.send(&failed, &[], Delivery::Reliable)?;
            }
        }
        Ok(())
    }

    fn start(&mut self, fds: Option<Vec<OwnedFd>>, caller: &mut Caller) -> io::Result<()> {
        let fds = fds.and_then(|fds| fds.try_into().ok()).ok_or(Errno::MFILE)?;
        let [job, input, output, errors]: [OwnedFd; 4] = fds;
        let job: Job = serde_json::from_reader(BufReader::new(File::from(job)))?;
        let mut command = job.command(&self.settings)?;
        command.stdin(input).stdout(output).stderr(errors);
        // A node that is given no command is spared the work.
        if !self.devices.are_written() {
            let written = self.devices.refresh(&self.settings);
            written.map_err(|it| io::Error::other(format!("cannot fill the node's /sys: {it}")))?;
        }
        // The child inherits it, and each command sets its own.
        process::umask(Mode::from_raw_mode(job.umask));
        caller.command = Some(Pid::from_child(&self.signals.spawn(&mut command)?));
        caller.leads_group = !job.is_runs_own;
        Ok(())
    }

    /// Collects the commands that have ended and the node's orphans, and serves the leased files.
    fn take_signals(&mut self) -> Result<()> {
        while let Some(received) = self.signals.take()? {
            if received.signal == Signal::IO {
                // Nobody could be told, and the reader gets what the file had.
                let _ = self.devices.refresh(&self.settings);
            }
        }
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            for caller in self.callers.iter_mut().filter(|it| it.command == Some(pid)) {
                caller.command = None;
                // The caller may have gone.
                let _ = caller.connection.send(
                    &FromAgent::Ended(status.as_raw()),
                    &[],
                    Delivery::Reliable,
                );
            }
        }
        Ok(())
    }
}
