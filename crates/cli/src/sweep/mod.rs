//! `softverbs sweep`: runs a command again and again, each time with something else against it.

mod calls;
mod chaos;
mod trial;

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use control::Settings;
use indicatif::{ProgressBar, ProgressStyle};

use self::trial::Runner;
use crate::cluster::Shape;
use crate::list::List;
use crate::run::{FINDINGS, Ignored};

#[derive(Args)]
pub struct Request {
    /// How long each run may take before it counts as a hang
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = control::duration::parse)]
    timeout: Duration,

    /// Fail only the first N calls of each function in each process
    #[arg(long, value_name = "N", conflicts_with = "chaos")]
    first: Option<NonZeroU64>,

    /// Under --chaos, try so many seeds, from 1 or from --seed
    #[arg(long, value_name = "N", default_value = "20", requires = "chaos")]
    seeds: NonZeroU64,

    /// Accept findings of a kind (leak, misuse) or a rule (cq-size), or only for a type (leak:cq)
    #[arg(long, value_name = "KIND[:TYPE]")]
    ignore: Vec<List<Ignored>>,

    #[command(flatten)]
    shape: Shape,

    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// Without `is_of_chaos`, any chaos in the settings is from the environment, and is in every run.
pub fn sweep(settings: Settings, is_of_chaos: bool, request: Request) -> Result<ExitCode> {
    let Request { timeout, first, seeds, ignore, shape, command } = request;
    let ignore = ignore.into_iter().flatten().map(|it| it.to_string()).collect();
    let runner = Runner { command, timeout, ignore, shape, folder: crate::scratch::folder()? };
    let has_found_trouble = match is_of_chaos {
        true => chaos::sweep(&runner, &settings, seeds.get())?,
        false => calls::sweep(&runner, &settings, first.map_or(u64::MAX, NonZeroU64::get))?,
    };
    Ok(if has_found_trouble { FINDINGS.into() } else { ExitCode::SUCCESS })
}

fn progress_bar(runs: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}, {eta} left  {wide_msg}")?;
    Ok(ProgressBar::new(runs).with_style(style))
}
