//! `softverbs run`: stays as the program's parent, keeps a broker for it, and is otherwise unseen.

mod audit;
mod child;
mod monitors;
mod nodes;
mod pcap;
mod process_handle;
pub mod questions;
mod symbols;
mod timeout;
mod trace;
mod traffic;

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use control::{LinkChoice, Settings};
use os::poller::await_input;
use os::signals::Signals;
use rustix::process::Pid;

use self::audit::Audit;
pub use self::audit::Ignored;
use self::child::Child;
use self::monitors::Monitors;
use self::nodes::Nodes;
use self::pcap::Capture;
use self::questions::Questions;
use self::trace::Trace;
use crate::cluster::{Cluster, Shape};
use crate::entrance::Entrance;
use crate::session::{self, NO_DEVICES, Session};
use crate::{complain, fault, scratch, stand_in};

// The exit codes of `timeout` and its kind.
pub const TIMED_OUT: u8 = 124;
pub const OWN_FAILURE: u8 = 125;
/// For a program that has succeeded, but not by the standard of `--strict` or `--require-rdma`.
pub const FINDINGS: u8 = 99;

#[derive(Args)]
pub struct Request {
    #[command(flatten)]
    options: audit::AuditOptions,
    #[command(flatten)]
    shape: Shape,
    /// Exit with 99 if the command succeeds, but no RDMA request has completed
    #[arg(long)]
    require_rdma: bool,
    /// After this long (60s, 5m), say what looks stuck, end the run and exit with 124
    #[arg(long, value_name = "TIME", value_parser = control::duration::parse)]
    timeout: Option<Duration>,
    /// Write the run's RoCEv2 and CM packets to this file, for Wireshark; implies --link udp
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Write each request's way from post to poll to this file, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn run(settings: Settings, request: Request) -> Result<ExitCode> {
    let Request { options, shape, require_rdma, timeout, pcap, trace, command } = request;
    let (program, arguments) = command.split_first().context("there is no command to run")?;
    let mut settings = Settings { backtrace: settings.backtrace || options.backtrace, ..settings };
    let cluster = Cluster::enter(shape, &mut settings)?;
    let mut capture = pcap.map(Capture::create).transpose()?;
    if let Some(capture) = &capture {
        (settings.capture, settings.link) = (Some(capture.address()), LinkChoice::Udp);
        crate::check_link(&settings)?;
    }
    let trace = trace.map(Trace::create).transpose()?;
    settings.trace = trace.as_ref().map(Trace::events_path).or(settings.trace);
    let mut audit = Audit::begin(options, settings.quiet)?;
    settings.audited |= audit.is_some();
    for spec in &settings.faults {
        ensure!(
            cluster.is_some() || !spec.fault.is_of_power(),
            "--fault {spec} is only for a run that has --nodes"
        );
        fault::check_nodes(spec, settings.nodes).map_err(|cause| anyhow!(cause))?;
    }
    if audit.is_some() && cluster.is_none() {
        // Only the cluster's own run knows when another node crashes or starts.
        (settings.cluster, settings.nodes) = (None, 0);
    }
    // The run carries these out itself, so its processes are not told of them.
    let of_power: Vec<_> = settings.faults.extract_if(.., |it| it.fault.is_of_power()).collect();
    // A cluster has a folder for this already, and an entrance on each node.
    let is_shared =
        rustix::process::geteuid().is_root() && cluster.is_none() && settings.node.is_none();
    let shared = is_shared.then(scratch::shared_folder).transpose()?;
    settings.shared = shared.as_ref().map(|it| it.path().to_owned()).or(settings.shared);
    let (session, signals) = (Session::without_broker(settings)?, Signals::capture()?);
    let mut nodes =
        cluster.map(|it| Nodes::start(it, &of_power, &session, &signals)).transpose()?;
    let mut monitors = Monitors::start(&session.settings, audit.is_some())?;
    let entrance = is_shared.then(|| Entrance::open(&session.settings)).transpose()?;
    // A cluster's run is in a network namespace that none of its programs can reach.
    let is_asked = audit.is_some() && nodes.is_none();
    let mut questions = is_asked.then(|| Questions::open(&session.settings)).transpose()?;
    check_devices(&session.settings)?;

    capture.as_mut().map(Capture::start).transpose()?;
    let mut command = match &nodes {
        Some(nodes) => nodes.cluster.command(&session, program)?,
        None => session.command(program)?,
    };
    let mut child = match signals.spawn(command.args(arguments).env_remove(audit::EXPECT)) {
        Ok(child) => Child::new(Pid::from_child(&child)),
        Err(error) => return Ok(stand_in::cannot_run(program, &error)),
    };
    stand_in::release_streams()?;

    let (started, mut diagnosis) = (Instant::now(), None);
    let status = loop {
        let limit = timeout.filter(|_| diagnosis.is_none());
        let (end, requests) =
            (limit.and_then(|it| started.checked_add(it)), nodes.as_ref().map(|it| &it.requests));
        let sources = (monitors.descriptors().chain([signals.as_fd()]))
            .chain(entrance.iter().map(AsFd::as_fd))
            .chain(requests.iter().flat_map(|it| it.descriptors()))
            .chain(questions.iter().flat_map(Questions::descriptors));
        await_input(sources, end.into_iter().chain(requests.and_then(|it| it.next_due())).min())?;
        let mut hear = |event| audit.as_mut().map_or((), |audit| audit.hear(event));
        monitors.receive(&mut hear);
        entrance.iter().for_each(Entrance::serve);
        if let Some(nodes) = &mut nodes {
            nodes.serve(&mut monitors, hear)?;
        }
        if let Some((questions, audit)) = questions.as_mut().zip(audit.as_mut()) {
            questions.serve(audit, &mut monitors);
        }
        while let Some(received) = signals.take()? {
            child.relay(received);
        }
        if let Some(status) = child.reap()? {
            break status;
        }
        if let Some(limit) = limit.filter(|limit| started.elapsed() >= *limit) {
            diagnosis = Some(timeout::expire(&session.settings, child.pid, nodes.is_some(), limit));
            audit.iter_mut().for_each(Audit::stop_printing);
        }
        child.mirror_stop(&signals);
    };

    let succeeded = diagnosis.is_none() && status.success();
    let traced = trace.map(Trace::finish).transpose();
    let verdict = capture.map(Capture::finish).transpose().and(traced).and_then(|_| {
        let is_clean = audit.map_or(Ok(true), |audit| conclude(audit, &mut monitors, succeeded))?;
        let is_proven = !(require_rdma && succeeded) || traffic::check(&monitors)?;
        Ok(is_clean && is_proven)
    });
    // A signal may end us next.
    drop((monitors, nodes));
    drop((session, shared));
    if let Some(diagnosis) = diagnosis {
        verdict.err().into_iter().for_each(|error| complain(format_args!("{error:#}")));
        diagnosis.into_iter().for_each(complain);
        return Ok(ExitCode::from(TIMED_OUT));
    }
    Ok(if verdict? { stand_in::end_like(status, &signals) } else { ExitCode::from(FINDINGS) })
}

/// Refuses a device that does not exist, also as a fault's aim. The nodes of a cluster are all alike.
fn check_devices(settings: &Settings) -> Result<()> {
    let first = settings.of_each_host().into_iter().next().filter(|_| settings.node.is_none());
    let devices = session::host(first.as_ref().unwrap_or(settings))?.devices(settings)?;
    if devices.is_empty() && !settings.quiet {
        complain(NO_DEVICES);
    }
    let names: Vec<_> = devices.iter().map(|device| control::Name::from(&*device.name)).collect();
    let check = |spec| fault::check_device(spec, &names);
    settings.faults.iter().try_for_each(check).map_err(|cause| anyhow!(cause))
}

/// Whether the run passes, as far as its findings go.
fn conclude(mut audit: Audit, monitors: &mut Monitors, succeeded: bool) -> Result<bool> {
    monitors.flush(|event| audit.hear(event))?;
    Ok(!audit.conclude(succeeded)?)
}
