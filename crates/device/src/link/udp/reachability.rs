//! Whether packets could take a path, and which source GID would do instead.

use os::udp::Addressing;
use queue::Path;
use wire::Gid;

use super::addressing;
use crate::services::Services;
use crate::{Error, Result};

pub(super) fn check(services: &Services, path: &Path) -> Result<()> {
    let destination = path.vector.destination;
    if services.settings.local && path.interface.is_none() {
        return Err(Error::NotLocal(destination));
    }
    addressing(path).check().map_err(|cause| {
        let (index, source_gid) = (path.vector.source_index, path.source);
        let advice = advise(services, path.source_interface, destination);
        Error::NoRoute { index, source_gid, destination, cause, advice }
    })
}

/// Which GID to use instead, for an error message.
pub(crate) fn advise(services: &Services, interface: u32, destination: Gid) -> String {
    let (host, devices) = (services.host.get(), services.devices());
    let mut candidates: Vec<_> = devices
        .iter()
        .filter_map(|device| Some((device, host.interface(device.interface)?)))
        .flat_map(|(device, it)| {
            let addresses = it.gids.iter().flatten();
            addresses.filter_map(move |gid| Some((device, it.gid_index(*gid)?, *gid)))
        })
        .collect();
    candidates
        .sort_by_key(|(device, _, gid)| (gid.ip().is_loopback(), device.interface != interface));
    let reaches = |interface, source: Gid, destination: Gid| {
        let (source, destination) = (source.ip(), destination.ip());
        let way = Addressing {
            source,
            destination,
            interface,
            traffic_class: 0,
            hop_limit: 0,
            flow_label: 0,
        };
        source.is_ipv4() == destination.is_ipv4() && way.check().is_ok()
    };
    let find = |to: &dyn Fn(Gid) -> Gid| {
        candidates.iter().find(|(device, _, gid)| reaches(device.interface, *gid, to(*gid)))
    };
    match (find(&|_| destination), find(&|own| own)) {
        (Some((device, index, gid)), _) => {
            format!("use GID index {index} ({gid}) of {}", device.name)
        }
        (_, Some((device, index, gid))) => {
            format!("use GID index {index} ({gid}) of {}, and one like it on the peer", device.name)
        }
        _ => "no GID of this host can send packets".to_owned(),
    }
}
