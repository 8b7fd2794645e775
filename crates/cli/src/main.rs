//! The `softverbs` command, which carries the libraries inside it.

#![forbid(unsafe_code)]

mod askers;
mod cluster;
mod demo;
mod doctor;
mod entrance;
mod env;
mod expect;
mod fault;
mod gids;
mod hosts;
mod inspect;
mod json;
mod libraries;
mod list;
mod run;
mod scratch;
mod session;
mod stand_in;
mod sweep;
mod table;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Args, CommandFactory, Parser, Subcommand};
use control::{
    ChaosKinds, DeviceProfile, DeviceSpec, FAULT_FORMS, FaultSpec, LinkChoice, Settings,
};

use self::cluster::agent;
use self::list::List;

/// The exit code that clap has for it too.
const BAD_USAGE: u8 = 2;

/// RDMA verbs and connection manager in userspace, for machines with no RDMA hardware
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Run a command and its children on our libibverbs and librdmacm
    #[command(after_help = FAULT_FORMS)]
    Run {
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        request: run::Request,
    },
    /// Run a command once for each of its fallible calls, with that call failing, or under --chaos seed by seed
    Sweep {
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        request: sweep::Request,
    },
    /// Inside `run --nodes`, run a command on a node
    On(cluster::on::Request),
    /// Print the same set-up as shell exports, for: eval "$(softverbs env)"
    Env(Options),
    /// Connect two processes, move and check data, and print latency and bandwidth
    Demo,
    /// List each device's GID indices and addresses, and who holds a deleted one
    Gids(Devices),
    /// Count or list the objects of running programs, as `rdma res` does
    Res(inspect::res::Request),
    /// Show each device's port
    Link(inspect::Format),
    /// Show each port's counters, for the run that we are in or else for all programs
    Stat(inspect::stat::Request),
    /// Watch the rates, retries and errors of each process and QP
    Top(inspect::top::Request),
    /// Say what looks stuck in running programs
    Why(inspect::Whom),
    /// Give running programs a fault, and return once they have it
    #[command(after_help = FAULT_FORMS)]
    Fault(fault::Request),
    /// Inside a run, accept such findings from now on, and fail the run unless one comes
    Expect(expect::Request),
    /// Say what works here, what is slower and why, and whether a program can be served
    Doctor {
        /// A program to examine, by path or by name
        program: Option<OsString>,
    },
    /// Print a script that completes these commands in a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the manual pages to a folder
    #[command(hide = true)]
    ManualPages { folder: PathBuf },
    /// Serve this user's processes; they start this themselves
    #[command(hide = true)]
    Broker,
    #[command(hide = true)]
    NodeKeeper { nics: u8 },
    #[command(hide = true)]
    NodeAgent { nics: u8 },
    #[command(hide = true, subcommand)]
    DemoPeer(demo::Peer),
    #[command(hide = true, subcommand)]
    CopyProbe(doctor::CopyProbe),
}

#[derive(Args, Default)]
struct Options {
    #[command(flatten)]
    devices: Devices,
    /// Keep the libraries from explaining failures on standard error
    #[arg(long, short)]
    quiet: bool,
    /// How to reach peers on this host: `auto` for shared memory, or `udp` for RoCEv2 packets
    #[arg(long, value_name = "LINK")]
    link: Option<LinkChoice>,
    /// Never take a packet from another host, or send one there
    #[arg(long)]
    local: bool,
    /// Start with this fault, such as loss=1% or ibv_reg_mr=ENOMEM@3; may be repeated
    #[arg(long, value_name = "FAULT", value_parser = fault::parse_for_start)]
    fault: Vec<FaultSpec>,
    /// Do the least convenient thing that a NIC may: in every way, or as in late,stall or no-stall
    #[arg(long, value_name = "KINDS", num_args = 0..=1, require_equals = true, default_missing_value = "all")]
    chaos: Option<ChaosKinds>,

    /// Repeat the random choices of an earlier run's faults or chaos
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

#[derive(Args, Default)]
struct Devices {
    /// Offer a device of this name, instead of the default devices; may be repeated
    #[arg(long, short, value_name = "NAME=INTERFACE")]
    device: Vec<List<DeviceSpec>>,
    /// Pass for another kind of cluster: `mlx5` or `infiniband`, instead of `roce`
    #[arg(long, value_name = "PROFILE")]
    profile: Option<DeviceProfile>,
}

impl Devices {
    fn apply(self, settings: &mut Settings) {
        if !self.device.is_empty() {
            settings.devices = self.device.into_iter().flatten().collect();
        }
        settings.profile = self.profile.unwrap_or(settings.profile);
    }
}

fn check_link(settings: &Settings) -> Result<()> {
    ensure!(
        settings.profile != DeviceProfile::Infiniband || settings.link == LinkChoice::Auto,
        "the infiniband profile has no packets, which --link udp, --pcap and packet faults need"
    );
    Ok(())
}

impl Options {
    /// The environment's settings, overridden by the flags.
    fn settings(self) -> Result<Settings> {
        let mut settings = settings_in_run()?;
        self.devices.apply(&mut settings);
        settings.quiet |= self.quiet;
        settings.link = self.link.unwrap_or(settings.link);
        settings.local |= self.local || settings.profile == DeviceProfile::Infiniband;
        settings.chaos = self.chaos.or(settings.chaos);
        fault::start_with(&mut settings, self.fault, self.seed)?;
        check_link(&settings)?;
        settings.nest();
        // Only an enclosing run can have asked for it.
        settings.backtrace &= settings.audited;
        Ok(settings)
    }
}

/// The environment's settings, with the run that we are in.
fn settings_in_run() -> Result<Settings> {
    Ok(Settings { executable: Some(std::env::current_exe()?), ..Settings::of_command()? })
}

fn main() -> ExitCode {
    let mut words = std::env::args_os();
    let (outcome, failure) = if words.next().is_some_and(|it| Path::new(&it).ends_with("ssh")) {
        (settings_in_run().and_then(|it| cluster::ssh::run(&it, words)), cluster::on::OWN_FAILURE)
    } else {
        let action = Cli::parse().action;
        let failure = match action {
            Action::Run { .. } => run::OWN_FAILURE,
            Action::On(_) => cluster::on::OWN_FAILURE,
            _ => 1,
        };
        (perform(action), failure)
    };
    outcome.unwrap_or_else(|error| {
        // A reader that has had enough, such as `head`, needs no explanation.
        let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
        if kind != Some(io::ErrorKind::BrokenPipe) {
            complain(format_args!("{error:#}"));
        }
        ExitCode::from(failure)
    })
}

fn perform(action: Action) -> Result<ExitCode> {
    match action {
        Action::Run { options, request } => {
            return run::run(fault::with_chaos_seed(options.settings()?), request);
        }
        Action::Doctor { program } => {
            return doctor::examine(Options::default().settings()?, program.as_deref());
        }
        Action::Sweep { options, request } => {
            let is_of_chaos = options.chaos.is_some();
            return sweep::sweep(options.settings()?, is_of_chaos, request);
        }
        Action::On(request) => return request.run(&settings_in_run()?),
        Action::Env(options) => env::print(&fault::with_chaos_seed(options.settings()?))?,
        Action::Demo => demo::show(Options::default().settings()?)?,
        Action::Gids(devices) => {
            let mut settings = settings_in_run()?;
            devices.apply(&mut settings);
            gids::print(&settings)?
        }
        Action::Res(request) => request.print(&settings_in_run()?)?,
        Action::Link(format) => inspect::link::print(&settings_in_run()?, &format)?,
        Action::Stat(request) => request.print(&settings_in_run()?)?,
        Action::Top(request) => request.show(&settings_in_run()?)?,
        Action::Why(whom) => inspect::why::print(&settings_in_run()?, &whom)?,
        Action::Fault(request) => {
            if let Err(mistake) = request.perform(&settings_in_run()?)? {
                complain(mistake);
                return Ok(ExitCode::from(BAD_USAGE));
            }
        }
        Action::Expect(request) => request.perform(&settings_in_run()?)?,
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "softverbs", &mut script);
            io::stdout().write_all(&script)?
        }
        Action::ManualPages { folder } => clap_mangen::generate_to(Cli::command(), folder)?,
        Action::Broker => broker::serve(&Settings::from_env()?)?,
        Action::NodeKeeper { nics } => agent::reporting_to_run(|_| agent::keep(nics))?,
        Action::NodeAgent { nics } => agent::reporting_to_run(|run| agent::serve(run, nics))?,
        Action::DemoPeer(peer) => peer.play()?,
        Action::CopyProbe(probe) => probe.play()?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Unlike `eprintln`, this survives a closed standard error.
fn complain(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("softverbs: {message}\n").as_bytes());
}
