//! Runs the simulator over a range of seeds.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;

use clap::Parser;
use softverbs_sim::{connections, run};

#[derive(Parser)]
#[command(about)]
struct Arguments {
    /// How many seeds to run, from 0
    #[arg(long, default_value_t = 100_000)]
    seeds: u64,
    /// Run only this seed, and print its packets
    #[arg(long, conflicts_with = "seeds")]
    replay: Option<u64>,
}

fn run_all(seeds: Range<u64>, trace: bool) -> Result<(run::Totals, connections::Totals), String> {
    let (mut data, mut events) = (run::Totals::default(), connections::Totals::new());
    for seed in seeds {
        let replay =
            || format!("seed {seed} failed: cargo run -p softverbs-sim -- --replay {seed}");
        let run = || {
            data.add(run::run(seed, trace));
            connections::run(seed, trace, &mut events);
        };
        catch_unwind(AssertUnwindSafe(run)).map_err(|_| replay())?;
    }
    Ok((data, events))
}

fn main() -> ExitCode {
    let Arguments { seeds, replay } = Arguments::parse();
    let seeds = replay.map_or(0..seeds, |seed| seed..seed + 1);
    match run_all(seeds.clone(), replay.is_some()) {
        Ok(totals) => println!("{} seeds passed: {totals:?}", seeds.count()),
        Err(failure) => {
            eprintln!("{failure}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

#[test]
fn the_first_seeds_pass_and_reach_every_outcome() {
    let (totals, events) = run_all(0..1500, false).unwrap_or_else(|failure| panic!("{failure}"));
    let run::Totals { succeeded, refused, timed_out, packets, lost } = totals;
    assert!(
        [succeeded, refused, timed_out, packets, lost].iter().all(|&count| count > 50),
        "{totals:?}"
    );
    for outcome in [
        "ESTABLISHED",
        "REJECTED",
        "UNREACHABLE",
        "DISCONNECTED",
        "TIMEWAIT_EXIT",
        "wills sent",
        "left connected",
        "left half open",
    ] {
        assert!(events.get(outcome) > Some(&50), "too few {outcome:?}: {events:?}");
    }
}
