//! Making each fallible call of a command fail in turn.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::num::{NonZeroU32, NonZeroU64};

use anyhow::{Result, ensure};
use control::{Aim, Fault, FaultSpec, Settings, When};

use super::progress_bar;
use super::trial::{Process, Runner, Trial};

/// Fails the first `most` calls of each function. Returns whether any led to trouble.
pub fn sweep(runner: &Runner, settings: &Settings, most: u64) -> Result<bool> {
    let run = |fault: Option<FaultSpec>| {
        let mut settings = Settings { call_log: Some(runner.call_log()), ..settings.clone() };
        settings.faults.extend(fault);
        runner.run(&settings, true)
    };
    let sound = run(None)?;
    ensure!(
        sound.status.success(),
        "the command must succeed without a fault, but ended with {}:\n{}",
        sound.status,
        sound.output.trim_end()
    );
    let faults = plan(&sound, most);
    ensure!(!faults.is_empty(), "the command made no RDMA call that can fail");

    let (bar, mut troubled) = (progress_bar(faults.len() as u64)?, 0);
    for &(process, fault) in &faults {
        bar.set_message(fault.to_string());
        if let Some(trouble) = judge(&run(Some(fault))?, &sound, process) {
            troubled += 1;
            bar.suspend(|| writeln!(io::stdout(), "--fault {fault}: {trouble}"))?;
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    writeln!(io::stdout(), "{troubled} of {} failed calls led to trouble", faults.len())?;
    Ok(troubled > 0)
}

/// A fault for each call, with the process that it is for.
fn plan(sound: &Trial, most: u64) -> Vec<(Process, FaultSpec)> {
    let has_several = sound.calls.iter().any(|logged| logged.ordinal > 1);
    let (mut counts, mut faults) = (BTreeMap::new(), Vec::new());
    for logged in &sound.calls {
        let count = counts.entry((logged.node, logged.ordinal, logged.call));
        let count = *count
            .and_modify(|it: &mut NonZeroU64| *it = it.saturating_add(1))
            .or_insert(NonZeroU64::MIN);
        if count.get() <= most {
            let fault = Fault::Call(logged.call, logged.call.usual_errno());
            let process = NonZeroU32::new(logged.ordinal).filter(|_| has_several);
            let aim = Aim { process, node: logged.node, ..Aim::default() };
            let spec = FaultSpec { fault, when: When::Nth(count), aim };
            faults.push(((logged.node, logged.ordinal), spec));
        }
    }
    faults.sort_by_key(|(process, _)| *process);
    faults
}

/// Only the process that was hit is blamed for findings, and only for those that are new.
fn judge(trial: &Trial, sound: &Trial, process: Process) -> Option<String> {
    if let Some(signal) = trial.crash() {
        return Some(format!("crash: {signal}"));
    }
    if trial.has_hung() {
        return Some("hang".into());
    }
    let describe = |kind| {
        let (usual, mut found) =
            (sound.findings_of(process, kind), trial.findings_of(process, kind));
        found.retain(|subject, count| usual.get(subject).is_none_or(|usual| usual < count));
        let counts: Vec<_> = found.iter().map(|(subject, n)| format!("{n} {subject}")).collect();
        (!counts.is_empty()).then(|| format!("{kind}: {}", counts.join(", ")))
    };
    let troubles: Vec<_> = ["leak", "misuse"].into_iter().filter_map(describe).collect();
    (!troubles.is_empty()).then(|| troubles.join("; "))
}
