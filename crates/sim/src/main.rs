//! Runs the simulator over a range of seeds.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;

use clap::Parser;
use softverbs_sim::{connections, load, run};

#[derive(Parser)]
#[command(about)]
struct Arguments {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 100_000)]
    seeds: u64,
    /// Run only this seed, and print what happens
    #[arg(long, conflicts_with_all = ["from", "seeds"])]
    replay: Option<u64>,
}

type Totals = (run::Totals, connections::Totals, load::Totals);

fn run_all(seeds: Range<u64>, trace: bool) -> Result<Totals, String> {
    let (mut data, mut events, mut load) = Totals::default();
    for seed in seeds {
        let replay =
            || format!("seed {seed} failed: cargo run -p softverbs-sim -- --replay {seed}");
        let run = || {
            run::run(seed, trace, &mut data);
            connections::run(seed, trace, &mut events);
            load::run(seed, trace, &mut load);
        };
        catch_unwind(AssertUnwindSafe(run)).map_err(|_| replay())?;
    }
    Ok((data, events, load))
}

fn main() -> ExitCode {
    let Arguments { from, seeds, replay } = Arguments::parse();
    let seeds = replay.map_or(from..from + seeds, |seed| seed..seed + 1);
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
    let (totals, events, load) = run_all(0..1500, false).unwrap_or_else(|it| panic!("{it}"));
    let counts =
        [load.local_completions, load.wire_completions, load.express_posts, load.overflows];
    assert!(counts.iter().all(|&count| count > 1000), "{load:?}");
    assert!(
        load.runs_under_chaos > 100 && load.most_qps >= 1000 && load.most_processes > 16,
        "{load:?}"
    );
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
        "on-exit messages sent",
        "left connected",
        "left half open",
    ] {
        assert!(events.get(outcome) > Some(&50), "too few {outcome:?}: {events:?}");
    }
}

#[test]
fn a_seed_decides_a_whole_run_under_load() {
    let run = || {
        let mut totals = load::Totals::default();
        (0..30).for_each(|seed| load::run(seed, false, &mut totals));
        totals
    };
    assert_eq!(run(), run());
}
