//! The facts about a device that both sysfs and netlink give.

use control::{Client, DeviceName, DeviceProfile, Fault, Host, Interface, Result, Settings};

pub(crate) const FIRMWARE: &str = env!("CARGO_PKG_VERSION");

const SUPPORTS_CM: u32 = 1 << 16;
const HAS_IP_BASED_GIDS: u32 = 1 << 26;

pub struct Device {
    pub(crate) index: u32,
    pub(crate) name: String,
    pub(crate) guid: u64,
    pub(crate) interface: Interface,
}

/// A value of one of a port's states, as the specification numbers it and as sysfs names it.
pub(crate) struct State(pub u8, pub &'static str);

impl Device {
    pub fn list(host: &Host, names: &[DeviceName]) -> Vec<Self> {
        let device = |(position, DeviceName { name, interface }): (usize, &DeviceName)| {
            let interface = host.interface(*interface)?.clone();
            let guid = interface.node_guid(&names[..position]);
            Some(Self { index: position as u32, name: name.clone(), guid, interface })
        };
        names.iter().enumerate().filter_map(device).collect()
    }

    /// Those that a program would find if it started now.
    pub fn of_run(client: &Client, settings: &Settings) -> Result<Vec<Self>> {
        let faults = client.faults_in_force(settings)?;
        if faults.iter().any(|it| it.fault == Fault::Remove && it.aim.device.is_none()) {
            return Ok(Vec::new());
        }
        let host = client.host()?.under(&faults, settings);
        Ok(Self::list(&host, &host.remaining_devices(settings)))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    pub(crate) fn is_infiniband(&self) -> bool {
        self.interface.profile == DeviceProfile::Infiniband
    }

    pub(crate) fn state(&self) -> State {
        if self.interface.up { State(4, "ACTIVE") } else { State(1, "DOWN") }
    }

    pub(crate) fn physical_state(&self) -> State {
        if self.interface.up { State(5, "LinkUp") } else { State(3, "Disabled") }
    }

    pub(crate) fn port_capabilities(&self) -> u32 {
        SUPPORTS_CM | if self.is_infiniband() { 0 } else { HAS_IP_BASED_GIDS }
    }

    pub(crate) fn subnet_manager_lid(&self) -> u16 {
        self.is_infiniband().into()
    }
}
