//! `rdma link add` and `rdma link delete`.

use std::io;

use control::{AddedDevices, Client, DeviceSpec, Settings};
use rustix::io::Errno;

use super::Refusal;
use super::numbers::Attribute::{DevName, LinkType, NdevName};
use super::request::Request;
use crate::{Device, node_files};

/// Linux's software devices. Ours stands in for either.
const TYPES: [&str; 2] = ["rxe", "siw"];

pub fn add(request: &Request, client: &Client, settings: &Settings) -> Result<(), Refusal> {
    let kind = request.needed_text(LinkType)?;
    if !TYPES.contains(&kind) {
        let reason = format!("there is no link type {kind:?}; the types are: {}", TYPES.join(", "));
        return Err(Refusal::new(Errno::INVAL, reason));
    }
    let spec = DeviceSpec::new(request.needed_text(DevName)?, request.needed_text(NdevName)?);
    let spec = spec.map_err(|reason| Refusal::new(Errno::INVAL, reason))?;
    let alone = Settings { devices: vec![spec.clone()], ..Settings::default() };
    client.host()?.devices(&alone).map_err(|it| Refusal::new(Errno::NODEV, it.to_string()))?;

    let exists = || format!("there is already a device named {}", spec.name);
    if settings.devices.iter().any(|it| it.name == spec.name && *it != spec) {
        return Err(Refusal::new(Errno::EXIST, exists()));
    }
    let Some(added) = AddedDevices::of(settings) else {
        let reason =
            format!("outside a run, ask for the device with `softverbs env --device {spec}`");
        let is_there = settings.devices.contains(&spec);
        return is_there.then_some(()).ok_or(Refusal::new(Errno::OPNOTSUPP, reason));
    };
    added.add(&spec).map_err(|error| refusal(&error, Errno::EXIST, exists()))?;
    node_files::refresh(settings);
    Ok(())
}

pub fn delete(Device { name, .. }: &Device, settings: &Settings) -> Result<(), Refusal> {
    let not_added = format!(
        "{name} was not made by `rdma link add` in this run; \
         `softverbs fault remove,device={name}` takes it away"
    );
    let added = AddedDevices::of(settings).ok_or(Refusal::new(Errno::NOENT, &*not_added))?;
    added.remove(name).map_err(|error| refusal(&error, Errno::NOENT, not_added))?;
    node_files::refresh(settings);
    Ok(())
}

/// `reason` explains the `expected` error.
fn refusal(error: &io::Error, expected: Errno, reason: String) -> Refusal {
    match Errno::from_io_error(error).unwrap_or(Errno::IO) {
        errno if errno == expected => Refusal::new(errno, reason),
        errno => Refusal::new(errno, format!("cannot change the run's devices: {error}")),
    }
}
