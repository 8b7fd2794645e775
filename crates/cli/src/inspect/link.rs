//! `softverbs link`: each device's port.

use anyhow::Result;
use control::{Client, Name, Settings};
use discovery::Device;

use super::Format;
use super::row::Row;

/// Inside a run, it shows what that run's faults leave.
pub fn print(settings: &Settings, format: &Format) -> Result<()> {
    let devices = Device::of_run(&Client::connect(settings)?, settings)?;
    let mut rows = Vec::new();
    for (index, device) in devices.iter().enumerate() {
        let interface = device.interface();
        let up = interface.up;
        let row = Row::of_port(index, &Name::from(device.name()))
            .with("state", if up { "ACTIVE" } else { "DOWN" })
            .with("physical_state", if up { "LINK_UP" } else { "DISABLED" })
            .with("netdev", &*interface.name)
            .json("netdev_index", interface.index);
        rows.push(row);
    }
    format.print(&rows)
}
