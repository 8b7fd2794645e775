//! `softverbs run`: stays as the program's parent, keeps a broker for it, and is otherwise unseen.

mod audit;
mod pcap;
mod symbols;
mod timeout;
mod trace;
mod traffic;
mod victim;

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use control::{LinkChoice, RunMonitor, Settings};
use os::signals::{Received, Signals};
use rustix::event::{PollFd, PollFlags};
use rustix::io::retry_on_intr;
use rustix::process::{self, DumpableBehavior, Pid, Signal, WaitOptions, WaitStatus};

use self::audit::Audit;
pub use self::audit::Ignored;
use self::pcap::Capture;
use self::trace::Trace;
use crate::complain;
use crate::session::{self, NO_DEVICES, Session};

// The exit codes of `env`, `timeout` and their kind.
pub const TIMED_OUT: u8 = 124;
pub const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
/// For a program that has succeeded, but not by the standard of `--strict` or `--require-rdma`.
pub const FINDINGS: u8 = 99;

const STOP_SIGNALS: [Signal; 3] = [Signal::TSTP, Signal::TTIN, Signal::TTOU];

#[derive(Args)]
pub struct Request {
    #[command(flatten)]
    options: audit::AuditOptions,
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
    let Request { options, require_rdma, timeout, pcap, trace, command } = request;
    let (program, arguments) = command.split_first().context("there is no command to run")?;
    let mut settings = Settings { backtrace: settings.backtrace || options.backtrace, ..settings };
    let mut capture = pcap.map(Capture::create).transpose()?;
    if let Some(capture) = &capture {
        (settings.capture, settings.link) = (Some(capture.address()), LinkChoice::Udp);
        crate::check_link(&settings)?;
    }
    let trace = trace.map(Trace::create).transpose()?;
    settings.trace = trace.as_ref().map(Trace::events_path).or(settings.trace);
    let mut audit = Audit::begin(options, settings.quiet)?;
    let is_audited = audit.is_some();
    settings.audited |= is_audited;
    let keep = if is_audited { RunMonitor::audit } else { RunMonitor::hold };
    let mut session = Session::start_with(settings, keep)?;
    let settings = &session.settings;
    if session::host(settings)?.devices(settings)?.is_empty() && !settings.quiet {
        complain(NO_DEVICES);
    }

    let signals = Signals::capture()?;
    capture.as_mut().map(Capture::start).transpose()?;
    let pid = match signals.spawn(session.command(program)?.args(arguments)) {
        Ok(child) => Pid::from_child(&child),
        Err(error) => {
            complain(format_args!("cannot run {}: {error}", program.display()));
            let missing = error.kind() == io::ErrorKind::NotFound;
            return Ok(ExitCode::from(if missing { NOT_FOUND } else { CANNOT_RUN }));
        }
    };
    release_streams()?;

    let mut child = Child { pid, stopped_by: None, stop_wanted: false };
    let (started, mut diagnosis) = (Instant::now(), None);
    let status = loop {
        let limit = timeout.filter(|_| diagnosis.is_none());
        let left = limit.map(|limit| limit.saturating_sub(started.elapsed()));
        wait_for_news(&signals, session.monitor.as_ref(), left)?;
        let hear = |event| audit.as_mut().map_or((), |audit| audit.hear(event));
        if let Some(monitor) = &mut session.monitor
            && monitor.receive(hear).is_err()
        {
            if is_audited {
                complain(
                    "the broker was killed, so a process that ends just now may go unexamined",
                );
            }
            session.monitor =
                monitor.renew(&session.settings).inspect_err(|error| complain(error)).ok();
        }
        while let Some(received) = signals.take()? {
            child.relay(received);
        }
        if let Some(status) = child.reap()? {
            break status;
        }
        if let Some(limit) = limit.filter(|limit| started.elapsed() >= *limit) {
            diagnosis = Some(timeout::expire(&session.settings, pid, limit));
            audit.iter_mut().for_each(Audit::stop_printing);
        }
        child.mirror_stop(&signals);
    };

    let succeeded = diagnosis.is_none() && status.exit_status() == Some(0);
    let traced = trace.map(Trace::finish).transpose();
    let verdict = capture.map(Capture::finish).transpose().and(traced).and_then(|_| {
        let is_clean = audit.map_or(Ok(true), |audit| conclude(audit, &mut session, succeeded))?;
        let is_proven = !(require_rdma && succeeded) || traffic::check(&session.settings)?;
        Ok(is_clean && is_proven)
    });
    if let Some(diagnosis) = diagnosis {
        verdict.err().into_iter().for_each(|error| complain(format_args!("{error:#}")));
        diagnosis.into_iter().for_each(complain);
        return Ok(ExitCode::from(TIMED_OUT));
    }
    // A signal may end us next.
    drop(session);
    Ok(if verdict? { end_like(status, &signals) } else { ExitCode::from(FINDINGS) })
}

/// Whether the run passes, as far as its findings go.
fn conclude(mut audit: Audit, session: &mut Session, succeeded: bool) -> Result<bool> {
    let monitor = session.monitor.as_mut().ok_or(control::Error::Lost);
    let flushed = monitor.and_then(|monitor| monitor.flush_events(|event| audit.hear(event)));
    flushed.context("cannot learn what the program has left behind")?;
    Ok(!audit.conclude(succeeded)?)
}

/// The other end of a pipe should see it close when the program closes it.
fn release_streams() -> Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    Ok(rustix::stdio::dup2_stdout(&null)?)
}

fn wait_for_news(
    signals: &Signals,
    monitor: Option<&RunMonitor>,
    limit: Option<Duration>,
) -> Result<()> {
    let mut watched = vec![PollFd::new(signals, PollFlags::IN)];
    watched.extend(monitor.map(|monitor| PollFd::new(monitor, PollFlags::IN)));
    let limit = limit.and_then(|limit| limit.try_into().ok());
    retry_on_intr(|| rustix::event::poll(&mut watched, limit.as_ref()))?;
    Ok(())
}

struct Child {
    pid: Pid,
    stopped_by: Option<i32>,
    /// Job control has told us to stop, which we do once the child has.
    stop_wanted: bool,
}

impl Child {
    fn relay(&mut self, received: Received) {
        if STOP_SIGNALS.contains(&received.signal) {
            self.stop_wanted = true;
        } else if received.signal == Signal::CONT {
            self.stop_wanted = false;
        }
        let sent_by_family = [Some(self.pid), Some(process::getpid())].contains(&received.sender);
        if received.signal != Signal::CHILD
            && !sent_by_family
            && !self.terminal_sent_it_too(received)
        {
            // This fails only if the child has become another user's, and then nothing can be done.
            let _ = process::kill_process(self.pid, received.signal);
        }
    }

    /// A terminal signals a whole process group, except that a hang-up goes to the session's leader.
    fn terminal_sent_it_too(&self, Received { signal, from_kernel, .. }: Received) -> bool {
        let to_group = match signal {
            Signal::INT | Signal::QUIT | Signal::WINCH => true,
            Signal::HUP => !os::signals::leads_session(),
            _ => STOP_SIGNALS.contains(&signal),
        };
        from_kernel && to_group && os::signals::shares_our_group(self.pid)
    }

    /// Collects every child that has ended, since PID 1 inherits orphans. Returns our own's status.
    fn reap(&mut self) -> Result<Option<WaitStatus>> {
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        while let Some((pid, status)) = process::wait(options)? {
            if pid != self.pid {
                continue;
            }
            if status.exited() || status.signaled() {
                return Ok(Some(status));
            }
            self.stopped_by = status.stopping_signal();
        }
        Ok(None)
    }

    /// Lets a shell see the job stop. A child that alone was stopped, as by a debugger, is left so.
    fn mirror_stop(&mut self, signals: &Signals) {
        if self.stop_wanted
            && let Some(signal) = self.stopped_by.take()
        {
            self.stop_wanted = false;
            signals.act_by_default(signal);
        }
    }
}

fn end_like(status: WaitStatus, signals: &Signals) -> ExitCode {
    let Some(signal) = status.terminating_signal() else {
        return ExitCode::from(status.exit_status().map_or(OWN_FAILURE, |code| code as u8));
    };
    // A core of ours would overwrite the program's.
    let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    signals.act_by_default(signal);
    ExitCode::from(128 + signal as u8)
}
