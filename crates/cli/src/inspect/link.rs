//! `softverbs link`: each device's port.

use anyhow::{Context, Result};
use control::{Client, Fault, Name, Settings, Standing};

use super::Format;
use super::row::Row;

/// Inside a run, it shows what that run's faults leave.
pub fn print(settings: &Settings, format: &Format) -> Result<()> {
    let client = Client::connect(settings)?;
    let mut faults = Standing::default();
    client.for_each_member(|member| -> Result<()> {
        if member.profile.run == settings.run {
            faults.merge(&member.profile.faults);
        }
        Ok(())
    })?;
    let host = client.host()?;
    let devices =
        if faults.has(Fault::Remove) { Vec::new() } else { host.remaining_devices(settings) };
    let mut rows = Vec::new();
    for (index, device) in devices.iter().enumerate() {
        let interface = host.interface(device.interface).context("a device has no interface")?;
        let up = interface.up && !faults.has(Fault::PortDown);
        let row = Row::of_port(index, &Name::from(&*device.name))
            .with("state", if up { "ACTIVE" } else { "DOWN" })
            .with("physical_state", if up { "LINK_UP" } else { "DISABLED" })
            .with("netdev", &*interface.name)
            .json("netdev_index", interface.index);
        rows.push(row);
    }
    format.print(&rows)
}
