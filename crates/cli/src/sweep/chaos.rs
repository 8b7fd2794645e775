//! Running seeds of chaos until one fails, and finding the fewest kinds that it takes.

use std::io::{self, Write};

use anyhow::{Result, bail};
use control::{ChaosKind, ChaosKinds, DeviceProfile, LinkChoice, Settings};
use indicatif::ProgressBar;

use super::progress_bar;
use super::trial::{Runner, Trial};

/// Of a failed run's output.
const LAST_LINES: usize = 8;
/// Timing is part of a failure, so a kind is called needed only after so many runs pass without it.
const TRIES: usize = 2;
/// A kind that seldom fails by itself is also tried with so many later seeds, which have all the rates.
const LATER_SEEDS: u64 = 3;

struct Sweep<'a> {
    runner: &'a Runner,
    settings: &'a Settings,
    bar: ProgressBar,
}

struct Failure {
    kinds: ChaosKinds,
    seed: u64,
    trial: Trial,
}

/// Returns whether any run has failed.
pub fn sweep(runner: &Runner, settings: &Settings, seeds: u64) -> Result<bool> {
    let (kinds, first) = (settings.chaos.unwrap_or_default(), settings.seed.unwrap_or(1));
    let sweep = Sweep { runner, settings, bar: progress_bar(seeds)? };
    let failure = sweep.find(kinds, (0..seeds).map(|count| first.wrapping_add(count)));
    sweep.bar.finish_and_clear();
    let Some(failure) = failure? else {
        writeln!(io::stdout(), "{seeds} seeds passed")?;
        return Ok(false);
    };
    io::stdout().write_all(sweep.describe(&failure)?.as_bytes())?;
    Ok(true)
}

impl Sweep<'_> {
    fn fails(&self, kinds: ChaosKinds, seed: u64) -> Result<Option<Failure>> {
        self.bar.set_message(format!("--seed {seed} --chaos={kinds}"));
        let trial = self.runner.run(
            &Settings { chaos: Some(kinds), seed: Some(seed), ..self.settings.clone() },
            true,
        )?;
        let has_failed = !trial.status.success() || trial.mistakes().next().is_some();
        Ok(has_failed.then_some(Failure { kinds, seed, trial }))
    }

    fn find(
        &self,
        kinds: ChaosKinds,
        mut seeds: impl Iterator<Item = u64>,
    ) -> Result<Option<Failure>> {
        if let Some(failure) = self.fails(ChaosKinds::NONE, 0)? {
            if failure.trial.mistakes().next().is_some() {
                return Ok(Some(failure));
            }
            // The checks turn direct copies off, which is enough to show some programs' races.
            let unchecked = Settings { chaos: Some(ChaosKinds::NONE), ..self.settings.clone() };
            if !self.runner.run(&unchecked, false)?.status.success() {
                let Trial { status, output, .. } = failure.trial;
                bail!(
                    "the command must succeed without chaos, but ended with {status}:\n{}",
                    output.trim_end()
                );
            }
        }
        let failure = seeds.find_map(|seed| {
            let failure = self.fails(kinds, seed).transpose();
            self.bar.inc(1);
            failure
        });
        failure.map(|failure| self.narrow(failure?)).transpose()
    }

    /// The first of `kinds` that fails by itself with one of `seeds`.
    fn find_one_kind(
        &self,
        kinds: impl Iterator<Item = ChaosKind>,
        seeds: &[u64],
    ) -> Result<Option<Failure>> {
        for alone in kinds.map(|kind| ChaosKinds::NONE.with(kind)) {
            for &seed in seeds {
                // A program with a race of its own fails now and then under any kind.
                if self.fails(alone, seed)?.is_some()
                    && let Some(failure) = self.fails(alone, seed)?
                {
                    return Ok(Some(failure));
                }
            }
        }
        Ok(None)
    }

    fn narrow(&self, mut failure: Failure) -> Result<Failure> {
        let (all, seed) = (failure.kinds, failure.seed);
        let later_seeds: Vec<_> = (1..=LATER_SEEDS).map(|step| seed.wrapping_add(step)).collect();
        // One kind is usually enough, and a run that passes is quicker than one that hangs.
        if let Some(narrower) = self.find_one_kind(all.iter(), &[seed])? {
            // A stalled request is also late, and is overtaken. Those rules are the likelier.
            let is_stall = narrower.kinds.contains(ChaosKind::Stall);
            let milder = [ChaosKind::Late, ChaosKind::QpOrder].into_iter();
            let milder = milder.filter(|kind| is_stall && all.contains(*kind));
            let seeds = [&[seed], &later_seeds[..]].concat();
            return Ok(self.find_one_kind(milder, &seeds)?.unwrap_or(narrower));
        }
        for kind in all.iter().collect::<Vec<_>>().into_iter().rev() {
            let rest = failure.kinds.without(kind);
            let mut tries =
                (0..TRIES).filter(|_| rest != ChaosKinds::NONE).map(|_| self.fails(rest, seed));
            failure = tries.find_map(Result::transpose).transpose()?.unwrap_or(failure);
        }
        // A failure that comes only now and then makes kinds look needed that are not.
        let kinds = failure.kinds;
        Ok(self.find_one_kind(kinds.iter(), &later_seeds)?.unwrap_or(failure))
    }

    fn describe(&self, failure @ Failure { kinds, seed, trial }: &Failure) -> Result<String> {
        let mistakes: Vec<_> = trial.mistakes().collect();
        let ending = match trial.crash() {
            Some(signal) => format!("crashes with {signal}"),
            None if trial.has_hung() => "hangs".into(),
            None if trial.status.success() => "has findings".into(),
            None => format!("ends with {}", trial.status),
        };
        let mut lines = vec![match *kinds {
            ChaosKinds::NONE => format!("with no chaos at all, the command {ending}:"),
            kinds => format!("under --chaos={kinds} with seed {seed}, the command {ending}:"),
        }];
        let output: Vec<_> =
            trial.output.lines().filter(|line| !line.contains(" leaked ")).collect();
        lines.extend(
            output[output.len().saturating_sub(LAST_LINES)..]
                .iter()
                .map(|line| format!("    {line}")),
        );
        match mistakes.first() {
            Some(first) => lines
                .extend([format!("rule: {}", first.rule), format!("finding: {}", first.message)]),
            None => lines.extend(kinds.iter().flat_map(|kind| {
                [
                    format!(
                        "rule: {}: the program relies on {}",
                        kind.rule().id(),
                        kind.assumption()
                    ),
                    format!("usual fix: {}", kind.usual_fix()),
                ]
            })),
        }
        lines
            .push(format!("to repeat it: {}\n", self.command_line(failure, !mistakes.is_empty())?));
        Ok(lines.join("\n"))
    }

    fn command_line(
        &self,
        Failure { kinds, seed, trial }: &Failure,
        has_findings: bool,
    ) -> Result<String> {
        let Settings { devices, profile, link, local, faults, .. } = self.settings;
        let mut words = vec!["softverbs".to_owned(), "run".into()];
        if *kinds != ChaosKinds::NONE {
            words.extend([format!("--chaos={kinds}"), "--seed".into(), seed.to_string()]);
        }
        if has_findings {
            words.extend(["--strict".into(), "--ignore=leak".into()]);
            words.extend(self.runner.ignore.iter().map(|ignored| format!("--ignore={ignored}")));
        }
        words.extend(trial.has_hung().then(|| self.runner.timeout_option()));
        words.extend(self.runner.shape.options());
        words.extend(devices.iter().map(|device| format!("--device={device}")));
        words.extend((*profile != DeviceProfile::Roce).then(|| format!("--profile={profile}")));
        words.extend((*link == LinkChoice::Udp).then(|| "--link=udp".into()));
        words.extend(local.then(|| "--local".into()));
        words.extend(faults.iter().map(|fault| format!("--fault={fault}")));
        words.push("--".into());
        words.extend(self.runner.command.iter().map(|word| word.to_string_lossy().into_owned()));
        let is_plain = |word: &str| {
            !word.is_empty()
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-=,./:".contains(c))
        };
        let quote = |word: String| {
            Ok(if is_plain(&word) { word } else { shlex::try_quote(&word)?.into_owned() })
        };
        Ok(words.into_iter().map(quote).collect::<Result<Vec<_>>>()?.join(" "))
    }
}
