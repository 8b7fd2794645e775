//! Acting as if we were the command that we have started.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use os::signals::Signals;
use rustix::process::{self, DumpableBehavior, Signal};

pub const STOP_SIGNALS: [Signal; 3] = [Signal::TSTP, Signal::TTIN, Signal::TTOU];

// The exit codes of `env` and its kind.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

pub fn cannot_run(program: &OsStr, error: &io::Error) -> ExitCode {
    crate::complain(format_args!("cannot run {}: {error}", program.display()));
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN })
}

/// The other end of a pipe should see it close when the command closes it.
pub fn release_streams() -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    Ok(rustix::stdio::dup2_stdout(&null)?)
}

pub fn end_like(status: ExitStatus, signals: &Signals) -> ExitCode {
    let Some(signal) = status.signal() else {
        return status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8));
    };
    // A core of ours would overwrite the command's.
    let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    signals.act_by_default(signal);
    ExitCode::from(128 + signal as u8)
}
