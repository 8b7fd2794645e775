//! `softverbs on`: stands for a command that a node's agent has started.

use std::env;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use control::agent::{Agent, FromAgent, ToAgent};
use control::connection::{Buffer, Connection, Delivery};
use control::{Node, Settings};
use os::signals::{Received, Signals};
use rustix::fs::Mode;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::power;
use crate::stand_in::{self, STOP_SIGNALS};

/// As `ssh` has for a host that it cannot reach.
pub const OWN_FAILURE: u8 = 255;

/// They go to the command's children too, which a shell would otherwise leave running.
const FOR_WHOLE_JOB: [Signal; 5] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::CONT];

#[derive(Args)]
pub struct Request {
    /// Its name, such as node2, or an address of it
    node: String,
    /// The command and its arguments
    #[arg(
        required = true,
        trailing_var_arg = true,
        allow_hyphen_values = true,
        value_name = "CMD"
    )]
    command: Vec<OsString>,
}

impl Request {
    pub fn run(self, settings: &Settings) -> Result<ExitCode> {
        run(settings, &self.node, self.command)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    words: Vec<OsString>,
    environment: Vec<(OsString, OsString)>,
    folder: OsString,
    pub umask: u32,
    /// The command of `run` stays in that process group, and so in the terminal's job.
    pub is_runs_own: bool,
}

impl Job {
    /// For the agent, which has these `settings`.
    pub fn command(&self, settings: &Settings) -> io::Result<Command> {
        let (program, arguments) = self.words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut command = Command::new(program);
        command.args(arguments).current_dir(&self.folder).env_clear();
        if !self.is_runs_own {
            os::signals::in_new_session(&mut command);
        }
        // A caller that has cleared its environment still starts the command on softverbs.
        command
            .envs(settings.to_env())
            .envs(env::var_os("LD_PRELOAD").map(|it| ("LD_PRELOAD", it)));
        command.envs(self.environment.iter().cloned());
        let own =
            Settings { node: settings.node, sysfs: settings.sysfs.clone(), ..Settings::default() };
        command.envs(own.to_env());
        Ok(command)
    }
}

pub fn run(settings: &Settings, node: &str, words: Vec<OsString>) -> Result<ExitCode> {
    ensure!(
        settings.node.is_none() || settings.cluster.is_some(),
        "a --strict or --report inside a cluster covers only its own node; give it to the run that has --nodes"
    );
    let node = Node::find(node, settings.nodes).map_err(|cause| anyhow!(cause))?;
    let cluster = settings.cluster.clone().context("this is not a `run --nodes`")?;
    ensure!(
        settings.as_other_user().is_none(),
        "in root's cluster, only root can run commands on a node"
    );
    let mut agent = Agent { cluster: cluster.clone(), node }.connect()?;
    let signals = Signals::capture()?;
    let folder = env::current_dir().context("cannot find the current folder")?.into();
    let (umask, is_runs_own) =
        (rustix::process::umask(Mode::empty()).as_raw_mode(), settings.node.is_none());
    let job = Job { words, environment: env::vars_os().collect(), folder, umask, is_runs_own };
    let file = crate::json::in_memory(&job)?;
    let (input, output, errors) = (io::stdin(), io::stdout(), io::stderr());
    let fds: [BorrowedFd; 4] = [file.as_fd(), input.as_fd(), output.as_fd(), errors.as_fd()];
    let ended = agent.send(&ToAgent::Run, &fds, Delivery::Reliable).and_then(|()| {
        stand_in::release_streams()?;
        await_end(&job, &mut agent, &signals)
    });
    match ended {
        Ok(code) => Ok(code),
        Err(_) if power::is_run_ending(&cluster) => Ok(ExitCode::from(OWN_FAILURE)),
        Err(_) => Err(anyhow!("{node} has gone down")),
    }
}

/// An error means that the agent has gone.
fn await_end(job: &Job, agent: &mut Connection, signals: &Signals) -> io::Result<ExitCode> {
    let mut buffer = Buffer::default();
    loop {
        os::poller::await_input([agent.as_fd(), signals.as_fd()], None)?;
        match agent.receive(&mut buffer)?.map(|it| it.message) {
            Some(FromAgent::Ended(status)) => {
                return Ok(stand_in::end_like(ExitStatus::from_raw(status), signals));
            }
            Some(FromAgent::Failed { errno, message }) => {
                let error = io::Error::new(io::Error::from_raw_os_error(errno).kind(), message);
                return Ok(stand_in::cannot_run(&job.words[0], &error));
            }
            Some(FromAgent::Broker) | None => {}
        }
        while let Some(received) = signals.take()? {
            relay(received, job, agent, signals)?;
        }
    }
}

fn relay(
    received: Received,
    job: &Job,
    agent: &mut Connection,
    signals: &Signals,
) -> io::Result<()> {
    let Received { signal, from_kernel, .. } = received;
    if os::signals::is_ignored(signal) {
        return Ok(());
    }
    let stops = STOP_SIGNALS.contains(&signal);
    // The run's own command has had what a terminal sends. Any other is in a session of its own,
    // where the kernel discards a terminal's stop signals.
    if !(job.is_runs_own && from_kernel) {
        let number = if stops && !job.is_runs_own { Signal::STOP } else { signal }.as_raw();
        let to_group = from_kernel || stops || FOR_WHOLE_JOB.contains(&signal);
        agent.send(&ToAgent::Signal { number, to_group }, &[], Delivery::Reliable)?;
    }
    if stops {
        signals.act_by_default(signal.as_raw());
    }
    Ok(())
}
