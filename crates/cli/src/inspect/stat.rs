//! `softverbs stat`: each port's counters.

use anyhow::Result;
use clap::Args;
use control::stats::{Counter, Counters};
use control::{Name, Scope, Settings};

use super::row::Row;
use super::{Format, Whom};
use crate::hosts::Reached;

#[derive(Args)]
pub struct Request {
    #[command(flatten)]
    whom: Whom,
    /// Count every program of this user and network namespace, even inside a run
    #[arg(long, conflicts_with = "pid")]
    all: bool,
    #[command(flatten)]
    format: Format,
}

impl Request {
    pub fn print(&self, settings: &Settings) -> Result<()> {
        let run = settings.runs().next().filter(|_| !self.all);
        let mut rows = Vec::new();
        for host in self.whom.reach(settings, run.map_or(Scope::All, Scope::Run))? {
            rows.extend(rows_of(&host, settings)?);
        }
        self.format.print(&rows)
    }
}

fn rows_of(host: &Reached, settings: &Settings) -> Result<Vec<Row>> {
    let mut totals = host.client.counters(host.scope)?;
    let own = host.client.host()?.remaining_devices(settings).into_iter();
    let own = own.map(|device| Name::from(&*device.name));
    let mut devices: Vec<_> = own.map(|it| (totals.remove(&it).unwrap_or_default(), it)).collect();
    devices.extend(totals.into_iter().map(|(device, sum)| (sum, device)));
    let row = |(index, (sum, device)): (_, &(Counters, Name))| {
        let add = |row: Row, (counter, name)| row.with(name, sum[counter]);
        Counter::ALL.into_iter().fold(Row::of_port(index, device), add).on(host.node)
    };
    Ok(devices.iter().enumerate().map(row).collect())
}
