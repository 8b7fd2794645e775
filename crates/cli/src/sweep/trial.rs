//! One run of a sweep's command.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Result, anyhow};
use control::tap::LoggedCall;
use control::{Node, Settings};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};
use serde::Deserialize;
use tempfile::TempDir;

use crate::cluster::Shape;
use crate::run::TIMED_OUT;

const CRASHES: [(Signal, &str); 6] = [
    (Signal::SEGV, "SIGSEGV"),
    (Signal::BUS, "SIGBUS"),
    (Signal::ABORT, "SIGABRT"),
    (Signal::ILL, "SIGILL"),
    (Signal::FPE, "SIGFPE"),
    (Signal::TRAP, "SIGTRAP"),
];

/// A node, and a place among its processes.
pub type Process = (Option<Node>, u32);

pub struct Runner {
    pub command: Vec<OsString>,
    pub timeout: Duration,
    pub ignore: Vec<String>,
    pub shape: Shape,
    pub folder: TempDir,
}

pub struct Trial {
    pub status: ExitStatus,
    pub output: String,
    pub calls: Vec<LoggedCall>,
    findings: Vec<Finding>,
}

#[derive(Deserialize)]
pub struct Finding {
    kind: String,
    pub rule: String,
    pub message: String,
    r#type: String,
    node: Option<String>,
    pid: u32,
}

impl Runner {
    pub fn call_log(&self) -> PathBuf {
        self.folder.path().join("calls")
    }

    pub fn timeout_option(&self) -> String {
        format!("--timeout={}", humantime::format_duration(self.timeout))
    }

    pub fn run(&self, settings: &Settings, wants_findings: bool) -> Result<Trial> {
        let [report, output] = ["report", "output"].map(|name| self.folder.path().join(name));
        let calls = self.call_log();
        fs::write(&calls, "")?;
        crate::scratch::open_to_run(&calls)?;
        fs::write(&report, "")?;

        let (log, mut run) = (File::create(&output)?, Command::new(std::env::current_exe()?));
        run.envs(settings.to_env())
            .arg("run")
            .arg(self.timeout_option())
            .args(self.shape.options());
        if wants_findings {
            run.arg("--report").arg(&report);
        }
        run.args(self.ignore.iter().map(|rule| format!("--ignore={rule}")));
        run.arg("--").args(&self.command).process_group(0);
        let mut child = run.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?;
        // What it leaves running would hold the next trial's ports. Unreaped, it keeps its number.
        let pid = Pid::from_child(&child);
        process::waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)?;
        let _ = process::kill_process_group(pid, Signal::KILL);

        let [calls, report] = [fs::read_to_string(calls)?, fs::read_to_string(report)?];
        Ok(Trial {
            status: child.wait()?,
            output: String::from_utf8_lossy(&fs::read(output)?).into_owned(),
            calls: calls
                .lines()
                .map(str::parse)
                .collect::<Result<_, String>>()
                .map_err(|it| anyhow!(it))?,
            findings: report.lines().map(serde_json::from_str).collect::<Result<_, _>>()?,
        })
    }
}

impl Trial {
    /// The signal, also where a shell has passed it on.
    pub fn crash(&self) -> Option<&'static str> {
        let signal = self.status.signal().or(self.status.code().map(|code| code - 128))?;
        CRASHES.iter().find(|(crash, _)| crash.as_raw() == signal).map(|(_, name)| *name)
    }

    pub fn has_hung(&self) -> bool {
        self.status.code() == Some(TIMED_OUT.into())
    }

    /// The findings other than leaks, which chaos has no part in.
    pub fn mistakes(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.kind != "leak")
    }

    /// Counts one process's findings of a kind, by type.
    pub fn findings_of(&self, (node, ordinal): Process, kind: &str) -> BTreeMap<&str, usize> {
        let first = self.calls.iter().find(|call| (call.node, call.ordinal) == (node, ordinal));
        let (pid, node) = (first.map(|call| call.pid), node.map(|node| node.to_string()));
        let is_its = |finding: &Finding| Some(finding.pid) == pid && finding.node == node;
        let mut counts = BTreeMap::new();
        for finding in self.findings.iter().filter(|it| is_its(it) && it.kind == kind) {
            *counts.entry(&*finding.r#type).or_default() += 1;
        }
        counts
    }
}
