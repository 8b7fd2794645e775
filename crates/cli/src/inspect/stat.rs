//! `softverbs stat`: each port's counters.

use anyhow::Result;
use control::survey::{Counter, Counters};
use control::{Client, Name, Settings};

use super::row::Row;
use super::{Format, Whom};
use crate::complain;

pub fn print(settings: &Settings, whom: &Whom, format: &Format) -> Result<()> {
    let client = Client::connect(settings)?;
    let mut totals = client.counters(whom.scope(&client)?, |member| {
        let silence = if member.is_stopped() { "is stopped" } else { "does not answer" };
        complain(format_args!("{} {silence}, so it is not counted", member.owner()));
    })?;
    let own = client.host()?.remaining_devices(settings).into_iter();
    let own = own.map(|device| Name::from(&*device.name));
    let mut devices: Vec<_> = own.map(|it| (totals.remove(&it).unwrap_or_default(), it)).collect();
    devices.extend(totals.into_iter().map(|(device, sum)| (sum, device)));
    let row = |(index, (sum, device)): (_, &(Counters, Name))| {
        let add = |row: Row, (counter, name)| row.with(name, sum[counter]);
        Counter::ALL.into_iter().fold(Row::of_port(index, device), add)
    };
    format.print(&devices.iter().enumerate().map(row).collect::<Vec<_>>())
}
