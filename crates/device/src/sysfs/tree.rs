//! What Linux would show of a process's devices, as a list of files.

use std::net::Ipv6Addr;

use control::stats::{Counter, Counters};
use control::{DeviceName, DeviceProfile, GidKind, Interface};

use crate::Port;
use crate::objects::node_guid;

#[derive(Hash)]
pub(super) enum Node {
    Folder,
    File(String),
    Link(String),
}

/// InfiniBand's port counters, each with ours and its unit.
const PORT_COUNTERS: [(&str, Counter, u64); 4] = [
    ("port_xmit_data", Counter::SendBytes, 4),
    ("port_rcv_data", Counter::ReceiveBytes, 4),
    ("port_xmit_packets", Counter::Sends, 1),
    ("port_rcv_packets", Counter::Receives, 1),
];

pub(super) fn port_folder(device: &str) -> String {
    format!("sys/devices/softverbs/{device}/infiniband/{device}/ports/1")
}

/// By their paths in the port's folder.
pub(super) fn counters(all: &Counters) -> impl Iterator<Item = (String, u64)> {
    let own = Counter::ALL.map(|(counter, name)| (format!("hw_counters/{name}"), all[counter]));
    let standard =
        PORT_COUNTERS.map(|(name, it, unit)| (format!("counters/{name}"), all[it] / unit));
    own.into_iter().chain(standard)
}

/// By their paths from the root.
pub(super) fn nodes(devices: &[(DeviceName, &Interface)]) -> Vec<(String, Node)> {
    let mut nodes = vec![
        ("sys/class/infiniband".into(), Node::Folder),
        ("sys/class/infiniband_verbs/abi_version".into(), Node::File("6".into())),
        ("sys/bus/softverbs/drivers/softverbs".into(), Node::Folder),
        // Programs check that they may read and write it.
        ("dev/infiniband/rdma_cm".into(), Node::Link("/dev/null".into())),
    ];
    for (position, (DeviceName { name, .. }, interface)) in devices.iter().enumerate() {
        let (card, verbs) = (format!("devices/softverbs/{name}"), format!("uverbs{position}"));
        let links = [
            (format!("dev/infiniband/{verbs}"), "/dev/null".into()),
            (format!("sys/class/infiniband/{name}"), format!("../../{card}/infiniband/{name}")),
            (
                format!("sys/class/infiniband_verbs/{verbs}"),
                format!("../../{card}/infiniband_verbs/{verbs}"),
            ),
            (format!("sys/{card}/infiniband/{name}/device"), format!("../../../{name}")),
            (format!("sys/{card}/infiniband_verbs/{verbs}/device"), format!("../../../{name}")),
            (format!("sys/{card}/driver"), "../../../bus/softverbs/drivers/softverbs".into()),
        ];
        nodes.extend(links.map(|(path, target)| (path, Node::Link(target))));
        let mut add = |folder: String, files: Vec<(String, String)>| {
            nodes.extend(
                files
                    .into_iter()
                    .map(|(path, text)| (format!("{folder}/{path}"), Node::File(text))),
            );
        };
        let guid = node_guid(interface, devices[..position].iter().map(|(device, _)| device));
        add(format!("sys/{card}"), card_files(name, &verbs, guid, interface));
        add(port_folder(name), port_files(interface));
    }
    nodes
}

fn in_groups(bytes: &[u8]) -> String {
    let groups =
        bytes.as_chunks().0.iter().map(|pair| format!("{:04x}", u16::from_be_bytes(*pair)));
    groups.collect::<Vec<_>>().join(":")
}

fn card_files(name: &str, verbs: &str, guid: u64, interface: &Interface) -> Vec<(String, String)> {
    let (guid, net) = (in_groups(&guid.to_be_bytes()), &interface.name);
    let of_device = [
        ("node_type", "1: CA"),
        ("node_guid", &guid),
        ("sys_image_guid", &guid),
        ("node_desc", "softverbs"),
        ("fw_ver", env!("CARGO_PKG_VERSION")),
    ];
    let mut files = vec![
        ("numa_node".into(), "-1".into()),
        (format!("net/{net}/ifindex"), interface.index.to_string()),
        (format!("net/{net}/dev_port"), "0".into()),
        (format!("infiniband_verbs/{verbs}/ibdev"), name.into()),
    ];
    files.extend(of_device.map(|(file, text)| (format!("infiniband/{name}/{file}"), text.into())));
    files
}

fn port_files(interface: &Interface) -> Vec<(String, String)> {
    let Port { active, lid, .. } = Port::of(interface);
    let is_infiniband = interface.profile == DeviceProfile::Infiniband;
    let plain = [
        ("state", if active { "4: ACTIVE" } else { "1: DOWN" }),
        ("phys_state", if active { "5: LinkUp" } else { "3: Disabled" }),
        ("link_layer", if is_infiniband { "InfiniBand" } else { "Ethernet" }),
        ("rate", "100 Gb/sec (4X EDR)"),
        ("lid", &format!("{lid:#x}")),
        ("lid_mask_count", "0"),
        ("sm_lid", if is_infiniband { "0x1" } else { "0x0" }),
        ("sm_sl", "0"),
        ("pkeys/0", "0xffff"),
    ];
    let mut files = Vec::from(plain.map(|(file, text)| (file.to_owned(), text.to_owned())));
    files.extend(counters(&Counters::default()).map(|(path, value)| (path, value.to_string())));
    for index in 0..interface.table_len() {
        let gid = interface.gid(index);
        let bytes = gid.map_or(Ipv6Addr::UNSPECIFIED.octets(), |gid| gid.0);
        files.push((format!("gids/{index}"), in_groups(&bytes)));
        if gid.is_some() {
            let is_v2 = interface.gid_kind(index) == GidKind::RoceV2;
            let kind = if is_v2 { "RoCE v2" } else { "IB/RoCE v1" };
            files.push((format!("gid_attrs/types/{index}"), kind.into()));
            files.push((format!("gid_attrs/ndevs/{index}"), interface.name.clone()));
        }
    }
    files
}
