//! `softverbs stat`: each port's counters, summed over the processes that are running.

use anyhow::Result;
use control::survey::{Counter, Counters};
use control::{Client, Settings};

use super::row::Row;
use super::{Format, Whom, census};
use crate::complain;

pub fn print(settings: &Settings, whom: &Whom, format: &Format) -> Result<()> {
    let client = Client::connect(settings)?;
    let processes = census::take(&client, whom.scope(&client)?)?;
    for process in &processes {
        if let Some(silence) = process.silence() {
            complain(format_args!("{} {silence}, so it is not counted", process.owner));
        }
    }
    let row = |(index, device)| {
        let mut sum = Counters::default();
        let totals = processes.iter().filter_map(|it| it.survey.as_ref()?.totals.get(device));
        totals.for_each(|counters| sum += *counters);
        let add = |row: Row, (counter, name)| row.with(name, sum[counter]);
        Counter::ALL.into_iter().fold(Row::of_port(index, device), add)
    };
    let devices = census::devices(&client, settings, &processes)?;
    format.print(&devices.iter().enumerate().map(row).collect::<Vec<_>>())
}
