//! `softverbs stat`: each port's counters.

use anyhow::Result;
use clap::Args;
use control::stats::{Counter, Counters};
use control::{Client, Name, Scope, Settings};

use super::row::Row;
use super::{Format, Whom};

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
        let client = Client::connect(settings)?;
        let scope = match (self.whom.scope(&client)?, settings.runs().next()) {
            (Scope::All, Some(run)) if !self.all => Scope::Run(run),
            (scope, _) => scope,
        };
        let mut totals = client.counters(scope)?;
        let own = client.host()?.remaining_devices(settings).into_iter();
        let own = own.map(|device| Name::from(&*device.name));
        let mut devices: Vec<_> =
            own.map(|it| (totals.remove(&it).unwrap_or_default(), it)).collect();
        devices.extend(totals.into_iter().map(|(device, sum)| (sum, device)));
        let row = |(index, (sum, device)): (_, &(Counters, Name))| {
            let add = |row: Row, (counter, name)| row.with(name, sum[counter]);
            Counter::ALL.into_iter().fold(Row::of_port(index, device), add)
        };
        self.format.print(&devices.iter().enumerate().map(row).collect::<Vec<_>>())
    }
}
