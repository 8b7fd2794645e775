//! `softverbs gids`: which GID index is which address.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use comfy_table::{Table, presets};
use control::Settings;

use crate::session::{self, NO_DEVICES};

pub fn print(settings: &Settings) -> Result<()> {
    let host = session::host(settings)?;
    let devices = host.devices(settings)?;
    ensure!(!devices.is_empty(), NO_DEVICES);

    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["DEVICE", "INDEX", "ADDRESS", "INTERFACE"]);
    for device in &devices {
        let interface = host.interface(device.interface).context("a device has no interface")?;
        for (index, gid) in interface.gids.iter().enumerate() {
            let Some(gid) = gid else { continue };
            table.add_row([
                &device.name,
                &index.to_string(),
                &gid.ip().to_string(),
                &interface.name,
            ]);
        }
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    Ok(writeln!(io::stdout(), "{}", table.trim_fmt())?)
}
