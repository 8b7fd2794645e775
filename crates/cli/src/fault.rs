//! `softverbs fault`: makes devices fail under running programs.

use anyhow::{Result, bail, ensure};
use clap::Args;
use control::{Client, Fault, Scope, Settings};

use crate::members::scope_of;

#[derive(Args)]
pub struct Request {
    /// One of: fatal, remove, port-down, port-up
    #[arg(required = true, value_name = "FAULT")]
    words: Vec<String>,
    /// Affect this process, or this `softverbs run`, and not the run that we are in
    #[arg(long, conflicts_with = "all")]
    pid: Option<u32>,
    /// Affect every run and process of this user and network namespace
    #[arg(long)]
    all: bool,
}

impl Request {
    /// What is wrong with the request, before anything has been done.
    pub fn check(&self, settings: &Settings) -> Result<Fault, String> {
        let spec = self.words.join(" ");
        let fault = spec.parse().map_err(|cause| format!("{spec:?} is not a fault: {cause}"))?;
        if self.pid.is_none() && !self.all && settings.run.is_none() {
            return Err(
                "outside `softverbs run`, say whom the fault is for: --pid PID or --all".into()
            );
        }
        Ok(fault)
    }

    pub fn inject(&self, fault: Fault, settings: &Settings) -> Result<()> {
        let client = Client::connect(settings)?;
        let scope = match (self.pid, settings.run) {
            (Some(pid), _) => scope_of(&client, pid)?,
            (None, Some(run)) if !self.all => Scope::Run(run),
            _ => Scope::All,
        };
        let effect = client.inject(scope, fault)?;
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
