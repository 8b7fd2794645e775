//! `softverbs sweep`: makes each fallible call of a command fail in turn.

mod trial;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::num::{NonZeroU32, NonZeroU64};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use control::{Fault, FaultSpec, Settings, When};
use indicatif::{ProgressBar, ProgressStyle};

use self::trial::{Runner, Trial};
use crate::list::List;
use crate::run::{FINDINGS, IgnoreRule};

#[derive(Args)]
pub struct Request {
    /// How long each run may take before it counts as a hang
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = control::duration::parse)]
    timeout: Duration,
    /// Fail only the first N calls of each function in each process
    #[arg(long, value_name = "N")]
    first: Option<NonZeroU64>,
    /// Accept findings of a kind (leak, misuse), or of a kind and type (leak:cq)
    #[arg(long, value_name = "KIND[:TYPE]")]
    ignore: Vec<List<IgnoreRule>>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn sweep(settings: Settings, request: Request) -> Result<ExitCode> {
    let Request { timeout, first, ignore, command } = request;
    let (ignore, folder) = (
        ignore.into_iter().flatten().map(|it| it.to_string()).collect(),
        crate::libraries::scratch_folder()?,
    );
    let runner = Runner { settings, command, timeout, ignore, folder };
    let sound = runner.run(None)?;
    ensure!(
        sound.status.success(),
        "the command must succeed without a fault, but ended with {}:\n{}",
        sound.status,
        sound.output.trim_end()
    );
    let faults = plan(&sound, first.map_or(u64::MAX, NonZeroU64::get));
    ensure!(!faults.is_empty(), "the command made no RDMA call that can fail");

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}, {eta} left  {wide_msg}")?;
    let (bar, mut troubled) = (ProgressBar::new(faults.len() as u64).with_style(style), 0);
    for &(ordinal, fault) in &faults {
        bar.set_message(fault.to_string());
        if let Some(trouble) = judge(&runner.run(Some(fault))?, &sound, ordinal) {
            troubled += 1;
            bar.suspend(|| writeln!(io::stdout(), "--fault {fault}: {trouble}"))?;
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    writeln!(io::stdout(), "{troubled} of {} failed calls led to trouble", faults.len())?;
    Ok(if troubled == 0 { ExitCode::SUCCESS } else { FINDINGS.into() })
}

/// A fault for each call, with the process that it is for.
fn plan(sound: &Trial, most: u64) -> Vec<(u32, FaultSpec)> {
    let has_several = sound.calls.iter().any(|logged| logged.ordinal > 1);
    let (mut counts, mut faults) = (BTreeMap::new(), Vec::new());
    for logged in &sound.calls {
        let count = counts.entry((logged.ordinal, logged.call));
        let count = *count
            .and_modify(|it: &mut NonZeroU64| *it = it.saturating_add(1))
            .or_insert(NonZeroU64::MIN);
        if count.get() <= most {
            let fault = Fault::Call(logged.call, logged.call.usual_errno());
            let process = NonZeroU32::new(logged.ordinal).filter(|_| has_several);
            faults.push((logged.ordinal, FaultSpec { fault, when: When::Nth(count), process }));
        }
    }
    faults.sort_by_key(|(ordinal, _)| *ordinal);
    faults
}

/// Only the process that was hit is blamed for findings, and only for those that are new.
fn judge(trial: &Trial, sound: &Trial, ordinal: u32) -> Option<String> {
    if let Some(signal) = trial.crash() {
        return Some(format!("crash: {signal}"));
    }
    if trial.has_hung() {
        return Some("hang".into());
    }
    let describe = |kind| {
        let (usual, mut found) =
            (sound.findings_of(ordinal, kind), trial.findings_of(ordinal, kind));
        found.retain(|subject, count| usual.get(subject).is_none_or(|usual| usual < count));
        let counts: Vec<_> = found.iter().map(|(subject, n)| format!("{n} {subject}")).collect();
        (!counts.is_empty()).then(|| format!("{kind}: {}", counts.join(", ")))
    };
    let troubles: Vec<_> = ["leak", "misuse"].into_iter().filter_map(describe).collect();
    (!troubles.is_empty()).then(|| troubles.join("; "))
}
