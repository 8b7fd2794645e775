//! `softverbs link`: each device's port.

use anyhow::{Context, Result};
use control::{Client, Fault, Name, Settings};

use super::Format;
use super::row::Row;

/// Inside a run, it shows what that run's faults leave.
pub fn print(settings: &Settings, format: &Format) -> Result<()> {
    let client = Client::connect(settings)?;
    let faults = crate::fault::in_force(&client, settings)?;
    let host = client.host()?.under(&faults, settings);
    let is_unplugged = faults.iter().any(|it| it.fault == Fault::Remove && it.aim.device.is_none());
    let devices = if is_unplugged { Vec::new() } else { host.remaining_devices(settings) };
    let mut rows = Vec::new();
    for (index, device) in devices.iter().enumerate() {
        let interface = host.interface(device.interface).context("a device has no interface")?;
        let up = interface.up;
        let row = Row::of_port(index, &Name::from(&*device.name))
            .with("state", if up { "ACTIVE" } else { "DOWN" })
            .with("physical_state", if up { "LINK_UP" } else { "DISABLED" })
            .with("netdev", &*interface.name)
            .json("netdev_index", interface.index);
        rows.push(row);
    }
    format.print(&rows)
}
