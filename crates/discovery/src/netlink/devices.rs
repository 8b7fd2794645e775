//! The answers for `rdma dev`, `link`, `system` and `statistic`.

use control::stats::Counter;
use control::{Client, Name, Scope};

use super::numbers::Attribute::*;
use super::reply::Attributes;
use super::request::Request;
use super::{Outcome, PORT, naming};
use crate::Device;
use crate::device::FIRMWARE;

const CHANNEL_ADAPTER: u8 = 1;
const DEFAULT_SUBNET_PREFIX: u64 = 0xfe80 << 48;
const NO_COUNTER_MODE: u32 = 0;

pub fn device(device: &Device, capabilities: u32) -> Attributes {
    naming(device)
        // Here it is the number of ports.
        .u32(PortIndex, PORT)
        .u64(CapFlags, capabilities.into())
        .text(FwVersion, FIRMWARE)
        .u64(NodeGuid, device.guid)
        .u64(SysImageGuid, device.guid)
        .u8(DevNodeType, CHANNEL_ADAPTER)
        .u8(DevDim, 0)
        .text(DevProtocol, if device.is_infiniband() { "ib" } else { "roce" })
}

pub fn port(device: &Device) -> Attributes {
    let port = naming_port(device)
        .u8(PortState, device.state().0)
        .u8(PortPhysState, device.physical_state().0)
        .u32(NdevIndex, device.interface.index)
        .text(NdevName, &device.interface.name);
    if !device.is_infiniband() {
        return port;
    }
    port.u64(CapFlags, device.port_capabilities().into())
        .u64(SubnetPrefix, DEFAULT_SUBNET_PREFIX)
        .u32(Lid, device.interface.lid().into())
        .u32(SmLid, device.subnet_manager_lid().into())
        .u8(Lmc, 0)
}

/// Each network namespace has its own devices, and a fork needs no preparing.
pub fn system() -> Attributes {
    Attributes::default().u8(NetnsMode, 0).u8(CopyOnFork, 1)
}

pub fn statistics(request: &Request, client: &Client, device: &Device) -> Outcome {
    // No QP or region is ever bound to a set of counters of its own.
    if request.number(StatRes)?.is_some() {
        let mode = naming_port(device).u32(StatMode, NO_COUNTER_MODE);
        return Ok(if request.is_dump() { Vec::new() } else { vec![mode] });
    }
    let totals = client.counters(Scope::All)?;
    let counted = totals.get(&Name::from(&*device.name)).copied().unwrap_or_default();
    Ok(vec![with_counters(device, |entry, it| entry.u64(StatHwcounterEntryValue, counted[it]))])
}

pub fn counter_names(device: &Device) -> Attributes {
    with_counters(device, |entry, counter| entry.u32(StatHwcounterIndex, counter as u32))
}

fn with_counters(device: &Device, add: impl Fn(Attributes, Counter) -> Attributes) -> Attributes {
    let entry = |(it, name)| add(Attributes::default().text(StatHwcounterEntryName, name), it);
    naming_port(device).table([StatHwcounters, StatHwcounterEntry], Counter::ALL.map(entry))
}

fn naming_port(device: &Device) -> Attributes {
    naming(device).u32(PortIndex, PORT)
}
