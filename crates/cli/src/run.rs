//! `softverbs run`: stays as the program's parent, keeps a broker for it, and is otherwise unseen.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::process::ExitCode;

use anyhow::{Context, Result};
use control::{Keeper, Settings};
use os::signals::{Received, Signals};
use rustix::event::{PollFd, PollFlags};
use rustix::io::retry_on_intr;
use rustix::process::{self, DumpableBehavior, Pid, Signal, WaitOptions, WaitStatus};

use crate::complain;
use crate::session::{self, NO_DEVICES, Session};

// The exit codes of `env`, `timeout` and their kind.
pub const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

const STOP_SIGNALS: [Signal; 3] = [Signal::TSTP, Signal::TTIN, Signal::TTOU];

pub fn run(settings: Settings, command: &[OsString]) -> Result<ExitCode> {
    let (program, arguments) = command.split_first().context("there is no command to run")?;
    let mut session = Session::start(settings)?;
    let settings = &session.settings;
    if session::host(settings)?.devices(settings)?.is_empty() && !settings.quiet {
        complain(NO_DEVICES);
    }

    let signals = Signals::capture()?;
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
    loop {
        if wait_for_news(&signals, session.keeper.as_ref())? == News::BrokerGone {
            let keeper = Keeper::hold(&session.settings);
            session.keeper = keeper.inspect_err(|error| complain(error)).ok();
        }
        while let Some(received) = signals.take()? {
            child.relay(received);
        }
        if let Some(status) = child.reap()? {
            return Ok(end_like(status, &signals));
        }
        child.mirror_stop(&signals);
    }
}

/// The other end of a pipe should see it close when the program closes it.
fn release_streams() -> Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    Ok(rustix::stdio::dup2_stdout(&null)?)
}

#[derive(PartialEq)]
enum News {
    Signal,
    BrokerGone,
}

fn wait_for_news(signals: &Signals, keeper: Option<&Keeper>) -> Result<News> {
    let mut watched = vec![PollFd::new(signals, PollFlags::IN)];
    watched.extend(keeper.map(|keeper| PollFd::new(keeper, PollFlags::IN)));
    retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
    Ok(if watched[0].revents().is_empty() { News::BrokerGone } else { News::Signal })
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
