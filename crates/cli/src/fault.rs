//! `softverbs fault`, and the faults that a run starts with.

use anyhow::{Result, bail, ensure};
use clap::Args;
use control::{
    ActiveFaults, ChaosKinds, Client, Fault, FaultSpec, LinkChoice, Name, Node, Peer, Scope,
    Settings, When,
};

use crate::cluster::power;
use crate::hosts::{self, Reached};
use crate::inspect::census;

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
    if settings.faults.iter().any(FaultSpec::needs_packets) {
        settings.link = LinkChoice::Udp;
    }
    if settings.faults.iter().any(|spec| spec.fault.is_random()) {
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

/// Refuses a fault that names a node which a cluster of `nodes` lacks.
pub fn check_nodes(spec: &FaultSpec, nodes: u8) -> Result<(), String> {
    let peer = if let Some(Peer::Node(node)) = spec.aim.peer { Some(node) } else { None };
    let mut named = spec.aim.node.into_iter().chain(peer);
    named.try_for_each(|node| Node::find(&node.to_string(), nodes).map(drop))
}

/// Refuses a fault that names a device which is none of `devices`.
pub fn check_device(spec: &FaultSpec, devices: &[Name]) -> Result<(), String> {
    match spec.aim.device {
        Some(name) if !devices.iter().any(|it| spec.aim.includes_device(it.raw())) => {
            let names: Vec<_> = devices.iter().map(Name::to_string).collect();
            Err(format!("there is no device {name:?}; the devices are: {}", names.join(", ")))
        }
        _ => Ok(()),
    }
}

impl Request {
    /// One for the run that the settings name.
    pub fn for_own_run(fault: String, seed: u64) -> Self {
        Self { words: vec![fault], pid: None, all: false, seed: Some(seed) }
    }

    /// The inner error says what is wrong with the request. Nothing has been done then.
    pub fn perform(&self, settings: &Settings) -> Result<Result<(), String>> {
        let spec = match self.parse(settings) {
            Ok(spec) => spec,
            Err(mistake) => return Ok(Err(mistake)),
        };
        if spec.fault.is_of_power() {
            return power::ask(settings, spec).map(Ok);
        }
        let hosts = match (self.pid, settings.run) {
            (Some(pid), _) => hosts::of_pid(settings, pid)?,
            (None, Some(run)) if !self.all => hosts::all(settings, Scope::Run(run))?,
            _ => hosts::all(settings, Scope::All)?,
        };
        if spec.aim.device.is_some() {
            let (client, processes) = (Client::connect(settings)?, census::take(&hosts)?);
            let devices = census::devices(&client, settings, &processes)?;
            if let Err(mistake) = check_device(&spec, &devices) {
                return Ok(Err(mistake));
            }
        }
        self.inject(spec, settings, &hosts).map(Ok)
    }

    fn parse(&self, settings: &Settings) -> Result<FaultSpec, String> {
        let text = self.words.join(" ");
        let spec = text.parse().map_err(|cause| format!("{text:?} is not a fault: {cause}"))?;
        if self.pid.is_none() && !self.all && settings.run.is_none() {
            return Err(
                "outside `softverbs run`, say whom the fault is for: --pid PID or --all".into()
            );
        }
        check_nodes(&spec, settings.nodes).map(|()| spec)
    }

    fn inject(&self, spec: FaultSpec, settings: &Settings, hosts: &[Reached]) -> Result<()> {
        if let Some(node) = spec.aim.node.filter(|_| self.pid.is_none()) {
            ensure!(hosts.iter().any(|it| it.node == Some(node)), control::Error::NodeDown(node));
        }
        let seed = self.seed.or(settings.seed).or_else(|| spec.fault.is_random().then(take_seed));
        let (mut reached, mut late) = (0, Vec::new());
        for host in hosts.iter().filter(|host| spec.aim.includes_node(host.node)) {
            let effect = match host.client.inject(host.scope, spec, seed.unwrap_or_default()) {
                Err(control::Error::NodeDown(_)) if spec.aim.node.is_none() => continue,
                effect => effect?,
            };
            reached += effect.reached;
            late.extend(effect.late.iter().map(ToString::to_string));
        }
        settings.of_each_host().iter().for_each(discovery::node_files::refresh);
        ensure!(reached > 0, "no process that the fault is for is running on softverbs");
        if !late.is_empty() {
            bail!(
                "{} may be stopped, and will take the fault only on running again",
                late.join(", ")
            );
        }
        Ok(())
    }
}
