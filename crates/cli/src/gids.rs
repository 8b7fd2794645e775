//! `softverbs gids`: which GID index is which address, and who keeps a deleted one's slot.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use control::{Client, GidEntry, GidKind, Name, Settings};

use crate::session::NO_DEVICES;
use crate::table;

/// The holders that are named in each process. The rest are counted.
const NAMED: usize = 4;

pub fn print(settings: &Settings) -> Result<()> {
    let client = Client::connect(settings)?;
    let host = client.host()?.under(&client.faults_in_force(settings)?, settings);
    let devices = host.devices(settings)?;
    ensure!(!devices.is_empty(), NO_DEVICES);
    let is_any_deleted = host.interfaces.iter().any(|interface| !interface.deleted.is_empty());
    let holders = if is_any_deleted { holders(&client)? } else { HashMap::new() };

    let mut rows = Vec::new();
    for device in &devices {
        let interface = host.interface(device.interface).context("a device has no interface")?;
        let per_slot = interface.profile.indices_per_slot();
        let valid = interface.entries().map(|(index, gid)| (index, gid, None));
        let pending = interface.deleted.iter().filter_map(|it| {
            Some((usize::from(it.index) * per_slot + per_slot - 1, it.gid, Some(holders.get(it)?)))
        });
        let mut entries: Vec<_> = valid.chain(pending).collect();
        entries.sort_by_key(|(index, ..)| *index);
        rows.extend(entries.into_iter().map(|(index, gid, holders)| {
            let is_v1 = interface.gid_kind(index) == GidKind::RoceV1;
            let [device, interface] =
                [&device.name, &interface.name].map(|it| Name::from(&**it).to_string());
            let mut row = vec![device, index.to_string(), gid.ip().to_string(), interface];
            row.extend(is_v1.then(|| "RoCE v1".into()));
            row.extend(holders.map(|holders| format!("pending: held by {}", holders.join("; "))));
            row
        }));
    }
    let header = ["DEVICE", "INDEX", "ADDRESS", "INTERFACE", "STATE"];
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    Ok(table::print(&header[..columns], rows)?)
}

/// For each entry that is held, a phrase for each process that holds it.
fn holders(client: &Client) -> Result<HashMap<GidEntry, Vec<String>>> {
    let mut phrases: HashMap<_, Vec<_>> = HashMap::new();
    client.for_each_member(|member| -> Result<()> {
        let mut labels: HashMap<_, Vec<_>> = HashMap::new();
        for hold in member.records()?.holds {
            labels.entry(hold.entry).or_default().push(hold.holder);
        }
        for (entry, labels) in labels {
            let named: Vec<_> = labels.iter().take(NAMED).map(ToString::to_string).collect();
            let rest = match labels.len() - named.len() {
                0 => String::new(),
                rest => format!(" and {rest} more"),
            };
            let phrase = format!("{}{rest} of {}", named.join(", "), member.owner());
            phrases.entry(entry).or_default().push(phrase);
        }
        Ok(())
    })?;
    Ok(phrases)
}
