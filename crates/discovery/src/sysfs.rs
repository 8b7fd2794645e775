//! What Linux would show of the devices under `/sys` and `/dev`, as a list of files.

use std::net::Ipv6Addr;
use std::path::Path;

use control::stats::{Counter, Counters, Totals};
use control::{GidKind, Interface, Name};

use crate::Device;
use crate::device::{FIRMWARE, State};

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Entry {
    Folder,
    File(String),
    Link(String),
}

/// Our folders in `/sys/class`.
pub const CLASSES: [&str; 2] = ["infiniband", "infiniband_verbs"];
/// What we add to `/sys/class/net/<interface>/device`.
pub const OF_INTERFACE: [&str; 3] = ["infiniband", "infiniband_verbs", "resource"];

/// InfiniBand's port counters, each with ours and its unit.
const PORT_COUNTERS: [(&str, Counter, u64); 4] = [
    ("port_xmit_data", Counter::SendBytes, 4),
    ("port_rcv_data", Counter::ReceiveBytes, 4),
    ("port_xmit_packets", Counter::Sends, 1),
    ("port_rcv_packets", Counter::Receives, 1),
];

pub fn port_folder(device: &str) -> String {
    format!("sys/devices/softverbs/{device}/infiniband/{device}/ports/1")
}

pub fn holds_counters(folder: &Path) -> bool {
    folder.ends_with("counters") || folder.ends_with("hw_counters")
}

/// By their paths in the port's folder.
pub fn counters(all: &Counters) -> impl Iterator<Item = (String, u64)> {
    let own = Counter::ALL.map(|(counter, name)| (format!("hw_counters/{name}"), all[counter]));
    let standard =
        PORT_COUNTERS.map(|(name, it, unit)| (format!("counters/{name}"), all[it] / unit));
    own.into_iter().chain(standard)
}

/// By their paths from the root.
pub fn entries(devices: &[Device], totals: &Totals) -> Vec<(String, Entry)> {
    let mut entries = vec![
        ("sys/class/infiniband".into(), Entry::Folder),
        ("sys/class/infiniband_verbs/abi_version".into(), Entry::File("6".into())),
        ("sys/bus/softverbs/drivers/softverbs".into(), Entry::Folder),
        // Programs check that they may read and write it.
        ("dev/infiniband/rdma_cm".into(), Entry::Link("/dev/null".into())),
    ];
    for (position, device) in devices.iter().enumerate() {
        let Device { name, interface, .. } = device;
        let (card, verbs) = (format!("devices/softverbs/{name}"), format!("uverbs{position}"));
        let mut links = vec![
            (format!("dev/infiniband/{verbs}"), "/dev/null".into()),
            (format!("sys/class/infiniband/{name}"), format!("../../{card}/infiniband/{name}")),
            (
                format!("sys/class/infiniband_verbs/{verbs}"),
                format!("../../{card}/infiniband_verbs/{verbs}"),
            ),
            (format!("sys/{card}/infiniband/{name}/device"), format!("../../../{name}")),
            (format!("sys/{card}/infiniband_verbs/{verbs}/device"), format!("../../../{name}")),
            (format!("sys/{card}/driver"), "../../../bus/softverbs/drivers/softverbs".into()),
            (format!("sys/{card}/subsystem"), "../../../bus/softverbs".into()),
        ];
        // An interface has one card, so it is that of its first device.
        if devices[..position].iter().all(|other| other.interface.index != interface.index) {
            let path = format!("sys/class/net/{}/device", interface.name);
            links.push((path, format!("../../../{card}")));
        }
        entries.extend(links.into_iter().map(|(path, target)| (path, Entry::Link(target))));
        let mut add = |folder: String, files: Vec<(String, String)>| {
            let file = |(path, text)| (format!("{folder}/{path}"), Entry::File(text));
            entries.extend(files.into_iter().map(file));
        };
        add(format!("sys/{card}"), card_files(device, &verbs));
        let counted = totals.get(&Name::from(&**name)).copied().unwrap_or_default();
        add(port_folder(name), port_files(device, &counted));
        add(port_folder(name), gid_files(interface));
    }
    entries
}

fn in_groups(bytes: &[u8]) -> String {
    let groups =
        bytes.as_chunks().0.iter().map(|pair| format!("{:04x}", u16::from_be_bytes(*pair)));
    groups.collect::<Vec<_>>().join(":")
}

fn card_files(Device { name, guid, interface, .. }: &Device, verbs: &str) -> Vec<(String, String)> {
    let (guid, net) = (in_groups(&guid.to_be_bytes()), &interface.name);
    let of_device = [
        ("node_type", "1: CA"),
        ("node_guid", &guid),
        ("sys_image_guid", &guid),
        ("node_desc", "softverbs"),
        ("hca_type", "softverbs"),
        ("board_id", "softverbs"),
        ("hw_rev", "0"),
        ("fw_ver", FIRMWARE),
        ("parent", net),
    ];
    let mut files = vec![
        ("numa_node".into(), "-1".into()),
        // PCI reserves this id for no vendor.
        ("vendor".into(), "0xffff".into()),
        ("device".into(), "0x0000".into()),
        // Scripts pair a device with its interface by comparing these. It has the form of a PCI
        // resource's start, end and flags.
        ("resource".into(), format!("{0:#018x} {0:#018x} {1:#018x}", interface.index, 0)),
        (format!("net/{net}/ifindex"), interface.index.to_string()),
        (format!("net/{net}/dev_id"), "0x0".into()),
        (format!("net/{net}/dev_port"), "0".into()),
        (format!("infiniband_verbs/{verbs}/ibdev"), name.clone()),
    ];
    files.extend(of_device.map(|(file, text)| (format!("infiniband/{name}/{file}"), text.into())));
    files
}

fn port_files(device: &Device, counted: &Counters) -> Vec<(String, String)> {
    let shown = |State(number, name)| format!("{number}: {name}");
    let plain = [
        ("state", &*shown(device.state())),
        ("phys_state", &shown(device.physical_state())),
        ("link_layer", if device.is_infiniband() { "InfiniBand" } else { "Ethernet" }),
        ("cap_mask", &format!("{:#010x}", device.port_capabilities())),
        ("rate", "100 Gb/sec (4X EDR)"),
        ("lid", &format!("{:#x}", device.interface.lid())),
        ("lid_mask_count", "0"),
        ("sm_lid", &format!("{:#x}", device.subnet_manager_lid())),
        ("sm_sl", "0"),
        ("pkeys/0", "0xffff"),
    ];
    let plain = plain.into_iter().map(|(file, text)| (file.to_owned(), text.to_owned()));
    plain.chain(counters(counted).map(|(path, value)| (path, value.to_string()))).collect()
}

fn gid_files(interface: &Interface) -> Vec<(String, String)> {
    let (mut files, empty) = (Vec::new(), in_groups(&Ipv6Addr::UNSPECIFIED.octets()));
    for index in 0..interface.table_len() {
        let gid = interface.gid(index);
        let text = gid.map_or_else(|| empty.clone(), |gid| in_groups(&gid.0));
        files.push((format!("gids/{index}"), text));
        if gid.is_some() {
            let is_v2 = interface.gid_kind(index) == GidKind::RoceV2;
            let kind = if is_v2 { "RoCE v2" } else { "IB/RoCE v1" };
            files.push((format!("gid_attrs/types/{index}"), kind.into()));
            files.push((format!("gid_attrs/ndevs/{index}"), interface.name.clone()));
        }
    }
    files
}
