//! `run --report` and `--strict`: collecting what the run's processes have done wrong.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result};
use clap::Args;
use control::records::Kind;
use control::{Finding, FindingKind, Name, Rule, RunEvent};
use serde::Serialize;

use super::symbols::{Place, Symbols};
use crate::list::List;
use crate::{complain, json};

#[derive(Args)]
pub struct AuditOptions {
    /// Write each leak and misuse to this file, as JSON Lines; `-` is standard output
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Exit with 99 if the command succeeds, but has leaked or misused the API
    #[arg(long)]
    strict: bool,
    /// Accept findings of a kind (leak, misuse, excess-ack) or a rule (cq-size), or only for a type (leak:cq)
    #[arg(long, value_name = "KIND[:TYPE]")]
    ignore: Vec<List<Ignored>>,
    /// Show where each leaked object was created, and where each wrong call was made
    #[arg(long)]
    pub backtrace: bool,
}

#[derive(Clone)]
pub struct Ignored {
    /// The name of a kind, or the id of a rule.
    name: &'static str,
    subject: Option<&'static str>,
}

impl FromStr for Ignored {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, subject) = text.split_once(':').map_or((text, None), |it| (it.0, Some(it.1)));
        let subjects: Vec<_> = Kind::ALL.into_iter().map(Kind::name).chain(["gid"]).collect();
        let subject = subject.map(|text| control::choose(text, &subjects, |name| name));
        let kinds = FindingKind::ALL.into_iter().map(FindingKind::name);
        let names: Vec<_> = kinds.chain(Rule::ALL.iter().map(|rule| rule.id())).collect();
        Ok(Self {
            name: control::choose(kind, &names, |name| name)?,
            subject: subject.transpose()?,
        })
    }
}

impl fmt::Display for Ignored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        self.subject.map_or(Ok(()), |subject| write!(f, ":{subject}"))
    }
}

impl Ignored {
    fn covers(&self, finding: &Finding) -> bool {
        [finding.kind.name(), &finding.rule].contains(&self.name)
            && self.subject.is_none_or(|subject| subject == finding.subject)
    }
}

#[derive(Serialize)]
struct Line<'a> {
    kind: &'static str,
    rule: &'a str,
    device: &'a Option<Name>,
    r#type: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<String>,
    pid: u32,
    comm: &'a Name,
    message: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    backtrace: Vec<Place>,
}

pub struct Audit {
    options: AuditOptions,
    quiet: bool,
    file: Option<File>,
    symbols: Symbols,
    counts: BTreeMap<FindingKind, usize>,
    write_error: Option<anyhow::Error>,
}

impl Audit {
    /// `None` if nothing is wished for.
    pub fn begin(options: AuditOptions, quiet: bool) -> Result<Option<Self>> {
        let create = |path| create_report(path).with_context(|| cannot_write(path));
        let file = options.report.as_deref().map(create).transpose()?;
        let is_wanted = file.is_some() || options.strict || options.backtrace;
        let (symbols, counts) = Default::default();
        Ok(is_wanted.then_some(Self { options, quiet, file, symbols, counts, write_error: None }))
    }

    /// Processes that a timeout has killed had no chance to free anything. Their objects still go
    /// to the report, but would bury the diagnosis.
    pub fn stop_printing(&mut self) {
        self.quiet = true;
    }

    pub fn hear(&mut self, event: RunEvent) {
        match event {
            // The process has printed those that have no stack.
            RunEvent::Findings(findings) => {
                findings.iter().for_each(|finding| self.note(finding, !finding.stack.is_empty()))
            }
            RunEvent::Departed(owner, records) => {
                let objects = records.leaks(&owner, "exit", |_| true);
                let leaks = objects.into_iter().chain(records.stray_holds(&owner, "exit"));
                leaks.for_each(|leak| self.note(&leak, true));
            }
        }
    }

    fn note(&mut self, finding: &Finding, print: bool) {
        if self.options.ignore.iter().flat_map(List::iter).any(|rule| rule.covers(finding)) {
            return;
        }
        *self.counts.entry(finding.kind).or_default() += 1;
        let backtrace = self.symbols.resolve(&finding.stack);
        if print && !self.quiet {
            let places: String =
                backtrace.iter().map(|place| format!("\n    at {place}")).collect();
            complain(format_args!("{}{places}", finding.message));
        }
        let Finding { kind, rule, device, subject, owner, message, .. } = finding;
        let (kind, pid, comm) = (kind.name(), owner.pid, &owner.comm);
        let node = owner.node.map(|node| node.to_string());
        let line =
            Line { kind, rule, device, r#type: subject, node, pid, comm, message, backtrace };
        let write = |mut file: &File| Ok(file.write_all(json::line(&line)?.as_bytes())?);
        if let Some(Err(error)) = self.file.as_ref().map(write) {
            self.write_error = Some(error);
        }
    }

    /// Whether the findings fail a program that has succeeded.
    pub fn conclude(self, succeeded: bool) -> Result<bool> {
        if let (Some(error), Some(path)) = (self.write_error, &self.options.report) {
            return Err(error.context(cannot_write(path)));
        }
        let fails = succeeded && self.options.strict && !self.counts.is_empty();
        if fails {
            let counts: Vec<_> =
                self.counts.iter().map(|(kind, n)| format!("{kind}: {n}")).collect();
            complain(format_args!(
                "--strict fails the run for its findings ({})",
                counts.join(", ")
            ));
        }
        Ok(fails)
    }
}

fn create_report(path: &Path) -> io::Result<File> {
    match path == Path::new("-") {
        // The run lets go of its own standard output once the program has started.
        true => io::stdout().as_fd().try_clone_to_owned().map(File::from),
        false => File::create(path),
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the report {path:?}")
}
