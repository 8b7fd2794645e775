//! `softverbs doctor`: tries each thing that softverbs needs, and says what came of it.

mod direct_copy;
mod program;
mod wire;

use std::ffi::OsStr;
use std::io::{self, Write};
use std::process::{Command, ExitCode, Output};
use std::time::Duration;

use anyhow::{Result, ensure};
use control::Settings;
use os::features::Feature;

pub use self::direct_copy::CopyProbe;
use crate::demo;
use crate::libraries::Libraries;
use crate::session::{self, NO_DEVICES, Session};

enum Finding {
    Fine(String),
    /// Works, but slower or only in part.
    Note(String),
    Problem(String),
}

#[derive(Default)]
struct Report {
    problems: usize,
}

impl Report {
    fn add(&mut self, subject: &str, finding: Result<Finding>) -> Result<()> {
        let finding = finding.unwrap_or_else(|error| Finding::Problem(format!("{error:#}")));
        self.problems += usize::from(matches!(finding, Finding::Problem(_)));
        let (verdict, text) = match finding {
            Finding::Fine(text) => ("ok", text),
            Finding::Note(text) => ("note", text),
            Finding::Problem(text) => ("PROBLEM", text),
        };
        Ok(writeln!(io::stdout(), "{verdict:<8} {subject:<14} {text}")?)
    }
}

pub fn examine(settings: Settings, program: Option<&OsStr>) -> Result<ExitCode> {
    let mut report = Report::default();
    report.add("libraries", libraries())?;
    report.add("broker", broker(&settings))?;
    report.add("direct copies", direct_copy::examine())?;
    kernel().into_iter().try_for_each(|finding| report.add("kernel", Ok(finding)))?;
    report.add("processors", processors())?;
    report.add("socket buffers", wire::buffers())?;
    // Everything else needs the libraries and the broker.
    if report.problems == 0 {
        let session = Session::start(settings)?;
        report.add("devices", devices(&session.settings))?;
        report.add("port", wire::port(&session.settings))?;
        wire::nics(&session.settings)?.into_iter().try_for_each(|it| report.add("port", Ok(it)))?;
        if report.problems == 0 {
            report.add("transfers", transfers(&session))?;
            report.add("clusters", clusters())?;
        }
        match program.map(|program| program::examine(&session, program)) {
            Some(Ok(findings)) => {
                findings.into_iter().try_for_each(|it| report.add("program", Ok(it)))?
            }
            Some(Err(error)) => report.add("program", Err(error))?,
            None => {}
        }
    }
    Ok(if report.problems == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn libraries() -> Result<Finding> {
    Ok(Finding::Fine(format!("unpacked in {}", Libraries::unpack()?.folder.display())))
}

fn broker(settings: &Settings) -> Result<Finding> {
    session::host(settings)?;
    Ok(Finding::Fine(format!("answers on @{}", settings.broker_socket())))
}

fn devices(settings: &Settings) -> Result<Finding> {
    let devices = session::host(settings)?.devices(settings)?;
    ensure!(!devices.is_empty(), NO_DEVICES);
    let names: Vec<_> = devices.into_iter().map(|device| device.name).collect();
    Ok(Finding::Fine(names.join(", ")))
}

fn transfers(session: &Session) -> Result<Finding> {
    demo::measure(session, Duration::ZERO)?;
    Ok(Finding::Fine("SEND, WRITE and READ work between two processes".into()))
}

fn clusters() -> Result<Finding> {
    let own = std::env::current_exe()?;
    let mut run = Command::new(&own);
    run.args(["run", "--nodes", "2", "--"]).arg(own).arg("--version");
    let Output { status, stderr, .. } = run.output()?;
    Ok(match status.success() {
        true => Finding::Fine("`run --nodes` works".into()),
        false => Finding::Note(String::from_utf8_lossy(&stderr).trim().replace("softverbs: ", "")),
    })
}

fn kernel() -> Vec<Finding> {
    let note = |it: &Feature| Finding::Note(format!("{} is missing, so {}", it.name, it.cost));
    let mut findings: Vec<_> = os::features::missing().map(note).collect();
    if findings.is_empty() {
        findings.push(Finding::Fine("has every optional feature".into()));
    }
    findings
}

fn processors() -> Result<Finding> {
    Ok(match std::thread::available_parallelism()?.get() {
        1 => Finding::Note(
            "only 1 is available, so polling processes take turns and are slower".into(),
        ),
        count => Finding::Fine(format!("{count} are available; each polling thread wants its own")),
    })
}
