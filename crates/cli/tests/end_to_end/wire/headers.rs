//! A path's settings, as the firewall sees them in packets.

use std::process::Stdio;

use super::passes;
use crate::rig::{Host, Rig, Start, TWO_HOSTS_IPV6};

fn path_mtus(rig: &Rig) {
    const MTUS: [u64; 5] = [256, 512, 1024, 2048, 4096];

    rig.on_both_hosts("ip link set eth0 mtu 9000");
    rig.segment_packets();
    let firewalls = [Host::Client, Host::Server].map(|host| rig.firewall(host));
    let each = || firewalls.iter().flat_map(|firewall| MTUS.map(|mtu| (firewall, mtu)));
    for (firewall, mtu) in each() {
        // The UDP header, the base transport header, the payload and the ICRC.
        firewall.watch(&format!("mtu{mtu}"), &format!("udp length {}", 8 + 12 + mtu + 4));
    }
    passes(rig, "headers.every_path_mtu");
    for (firewall, mtu) in each() {
        // Of 16 KiB, all but a READ's first response, which has one more header.
        let count = firewall.packets(&format!("mtu{mtu}"));
        assert!(count >= 16384 / mtu - 1, "{count} packets at MTU {mtu}");
    }
}

fn class_and_hop_limit(rig: &Rig, case: &str) {
    const PATHS: [(u8, u8); 3] = [(0x20, 9), (0x40, 77), (0x60, 77)];

    for setting in ["ipv4/ip_default_ttl", "ipv6/conf/eth0/hop_limit"] {
        rig.on_both_hosts(&format!("sh -c 'echo 77 >/proc/sys/net/{setting}'"));
    }
    let firewall = rig.firewall(Host::Server);
    let (ip, limit) = if rig.setting.ipv6 { ("ip6", "hoplimit") } else { ("ip", "ttl") };
    firewall.watch("total", "");
    for (class, hops) in PATHS {
        let condition = format!("{ip} dscp {} {ip} {limit} {hops}", class >> 2);
        firewall.watch(&format!("class{class}"), &condition);
    }
    passes(rig, case);
    let counts = PATHS.map(|(class, _)| firewall.packets(&format!("class{class}")));
    assert!(!counts.contains(&0), "{counts:?} packets on {PATHS:?}");
    assert_eq!(counts.iter().sum::<u64>(), firewall.packets("total"));
}

/// Once one label is leased exclusively, the kernel refuses every label that is not leased.
#[test]
fn a_connection_goes_without_its_flow_label_where_labels_need_a_lease() {
    let rig = Rig::new(TWO_HOSTS_IPV6);
    rig.compile("lease-flow-label", &[]);
    let mut holder = rig.command("lease-flow-label").start_with_input(Stdio::piped());
    holder.wait_for_output("leased");
    let rping = format!("rping -a {} -C 3 -S 20000 -V", rig.setting.server_address());
    rig.pair(&format!("{rping} -s"), &format!("{rping} -c -v")).prints("rdma-ping-2:");
}

in_settings! {
    [ipv4: TWO_HOSTS, ipv6: TWO_HOSTS_IPV6]
    every_path_mtu => path_mtus;
    connected_paths => |rig| class_and_hop_limit(rig, "headers.connected_paths");
    datagram_paths => |rig| class_and_hop_limit(rig, "headers.datagram_paths");
}
