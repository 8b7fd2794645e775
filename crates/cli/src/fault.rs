//! `softverbs fault`, and the faults that a run starts with.

use anyhow::{Result, bail, ensure};
use clap::Args;
use control::{
    ActiveFaults, ChaosKinds, Client, Fault, FaultSpec, LinkChoice, Scope, Settings, When,
};

use crate::members::scope_of;

#[derive(Args)]
pub struct Request {
    /// See below
    #[arg(required = true, value_name = "FAULT")]
    words: Vec<String>,
    /// Affect this process, or this `softverbs run`, and not the run that we are in
    #[arg(long, conflicts_with = "all")]
    pid: Option<u32>,
    /// Affect every run and process of this user and network namespace
    #[arg(long)]
    all: bool,
    /// Repeat the random choices of an earlier fault
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

pub fn parse_for_start(text: &str) -> Result<FaultSpec, String> {
    match text.parse()? {
        FaultSpec { fault: Fault::Fatal, when: When::Now, .. } => {
            Err("no device is open yet; say when, as in fatal@2s or fatal@100".into())
        }
        spec => Ok(spec),
    }
}

/// Adds to the faults that the environment names.
pub fn start_with(
    settings: &mut Settings,
    faults: Vec<FaultSpec>,
    seed: Option<u64>,
) -> Result<()> {
    settings.faults.extend(faults);
    settings.seed = seed.or(settings.seed);
    ensure!(
        settings.faults.len() <= ActiveFaults::MOST,
        "there are over {} faults",
        ActiveFaults::MOST
    );
    if settings.faults.iter().any(|spec| spec.fault.is_random()) {
        settings.link = LinkChoice::Udp;
        settings.seed.get_or_insert_with(take_seed);
    }
    Ok(())
}

pub fn with_chaos_seed(mut settings: Settings) -> Settings {
    if settings.chaos.is_some_and(|kinds| kinds != ChaosKinds::NONE) {
        settings.seed.get_or_insert_with(take_seed);
    }
    settings
}

fn take_seed() -> u64 {
    let seed = fastrand::u32(..);
    crate::complain(format_args!("to repeat the random choices, add --seed {seed}"));
    seed.into()
}

/// The faults of our run that wait for nothing.
pub fn in_force(client: &Client, settings: &Settings) -> Result<Vec<Fault>> {
    let mut faults = ActiveFaults::from_start(settings);
    client.for_each_member(|member| -> Result<()> {
        if member.profile.run == settings.run {
            faults.merge(&member.profile.faults);
        }
        Ok(())
    })?;
    Ok(faults.in_force())
}

impl Request {
    /// What is wrong with the request, before anything has been done.
    pub fn check(&self, settings: &Settings) -> Result<FaultSpec, String> {
        let spec = self.words.join(" ");
        let fault = spec.parse().map_err(|cause| format!("{spec:?} is not a fault: {cause}"))?;
        if self.pid.is_none() && !self.all && settings.run.is_none() {
            return Err(
                "outside `softverbs run`, say whom the fault is for: --pid PID or --all".into()
            );
        }
        Ok(fault)
    }

    pub fn inject(&self, spec: FaultSpec, settings: &Settings) -> Result<()> {
        let client = Client::connect(settings)?;
        let scope = match (self.pid, settings.run) {
            (Some(pid), _) => scope_of(&client, pid)?,
            (None, Some(run)) if !self.all => Scope::Run(run),
            _ => Scope::All,
        };
        let seed = self.seed.or(settings.seed).or_else(|| spec.fault.is_random().then(take_seed));
        let effect = client.inject(scope, spec, seed.unwrap_or_default())?;
        ensure!(effect.reached > 0, "no process that the fault is for is running on softverbs");
        if !effect.late.is_empty() {
            let late: Vec<_> = effect.late.iter().map(ToString::to_string).collect();
            bail!(
                "{} may be stopped, and will take the fault only on running again",
                late.join(", ")
            );
        }
        Ok(())
    }
}
