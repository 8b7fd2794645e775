//! `run --report` and `--strict`: collecting what the run's processes have done wrong.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use control::records::Kind;
use control::{Finding, FindingKind, Name, Rule, RunEvent};
use serde::Serialize;

use super::symbols::{Place, Symbols};
use crate::list::List;
use crate::{complain, json};

/// As `--expect`, for a test runner that has one command prefix and an environment for each test.
pub const EXPECT: &str = "SOFTVERBS_EXPECT";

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
    /// Like --ignore, but exit with 99 if the command succeeds without such a finding
    #[arg(long, value_name = "KIND[:TYPE]")]
    expect: Vec<List<Ignored>>,
    /// Keep the findings for the pytest plugin, which asks for them and judges them
    #[arg(long, hide = true, conflicts_with = "nodes")]
    for_pytest: bool,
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
pub struct Line {
    kind: &'static str,
    rule: String,
    device: Option<Name>,
    r#type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<String>,
    pid: u32,
    comm: Name,
    message: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    backtrace: Vec<Place>,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.backtrace.iter().try_for_each(|place| write!(f, "\n    at {place}"))
    }
}

struct Expectation {
    wanted: Ignored,
    is_met: bool,
}

pub struct Audit {
    options: AuditOptions,
    quiet: bool,
    file: Option<File>,
    symbols: Symbols,
    counts: BTreeMap<FindingKind, usize>,
    expectations: Vec<Expectation>,
    kept: Vec<Line>,
    write_error: Option<anyhow::Error>,
}

impl Audit {
    /// `None` if nothing is wished for.
    pub fn begin(options: AuditOptions, quiet: bool) -> Result<Option<Self>> {
        let create = |path| create_report(path).with_context(|| cannot_write(path));
        let file = options.report.as_deref().map(create).transpose()?;
        let text = std::env::var_os(EXPECT).unwrap_or_default().to_string_lossy().into_owned();
        let mut expected = control::parse_list::<Ignored>(&text, ',')
            .map_err(|cause| anyhow!("{EXPECT}={text:?}: {cause}"))?;
        expected.extend(options.expect.iter().flat_map(List::iter).cloned());
        let has_reader = file.is_some() || options.backtrace || options.for_pytest;
        if !has_reader && !options.strict && expected.is_empty() {
            return Ok(None);
        }
        let (symbols, counts, expectations, kept, write_error) = Default::default();
        let mut audit =
            Self { options, quiet, file, symbols, counts, expectations, kept, write_error };
        audit.expect(expected);
        Ok(Some(audit))
    }

    /// Accepts such findings from now on, and demands one of each.
    pub fn expect(&mut self, wanted: impl IntoIterator<Item = Ignored>) {
        let unmet = wanted.into_iter().map(|wanted| Expectation { wanted, is_met: false });
        self.expectations.extend(unmet);
    }

    pub fn is_for_pytest(&self) -> bool {
        self.options.for_pytest
    }

    /// Under `--for-pytest`, the findings since the last call.
    pub fn hand_over(&mut self) -> Vec<Line> {
        std::mem::take(&mut self.kept)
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
        let mut is_accepted =
            self.options.ignore.iter().flat_map(List::iter).any(|rule| rule.covers(finding));
        for expectation in self.expectations.iter_mut().filter(|it| it.wanted.covers(finding)) {
            (expectation.is_met, is_accepted) = (true, true);
        }
        if is_accepted {
            return;
        }
        *self.counts.entry(finding.kind).or_default() += 1;
        let line = self.describe(finding);
        if print && !self.quiet && !self.options.for_pytest {
            complain(&line);
        }
        let write = |mut file: &File| Ok(file.write_all(json::line(&line)?.as_bytes())?);
        if let Some(Err(error)) = self.file.as_ref().map(write) {
            self.write_error = Some(error);
        }
        if self.options.for_pytest {
            self.kept.push(line);
        }
    }

    pub fn describe(&mut self, finding: &Finding) -> Line {
        let Finding { kind, rule, device, subject, owner, message, stack } = finding.clone();
        let (kind, pid, comm) = (kind.name(), owner.pid, owner.comm);
        let (node, backtrace) = (owner.node.map(|it| it.to_string()), self.symbols.resolve(&stack));
        Line { kind, rule, device, r#type: subject, node, pid, comm, message, backtrace }
    }

    /// Whether the findings fail a program that has succeeded.
    pub fn conclude(self, succeeded: bool) -> Result<bool> {
        if let (Some(error), Some(path)) = (self.write_error, &self.options.report) {
            return Err(error.context(cannot_write(path)));
        }
        let unmet: Vec<_> = self.expectations.iter().filter(|it| succeeded && !it.is_met).collect();
        for Expectation { wanted, .. } in &unmet {
            complain(format_args!("the run fails, because it expected a finding of {wanted}"));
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
        Ok(fails || !unmet.is_empty())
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
