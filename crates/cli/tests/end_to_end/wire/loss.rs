//! Networks that drop packets.

use std::process::Stdio;

use super::passes;
use crate::rig::{Finished, Host, Rig, Start, TWO_HOSTS, wire_cases};

fn transfer_with_loss(rig: &Rig, percent: u64) {
    rig.segment_packets();
    let firewalls = [Host::Client, Host::Server].map(|host| rig.firewall(host));
    for firewall in &firewalls {
        firewall.watch("total", "");
        firewall.watch("batches", "udp length > 1100");
        firewall.drop("lost", &format!("numgen random mod 100 < {percent}"));
    }
    passes(rig, "transfer.every_byte_arrives");
    for firewall in &firewalls {
        assert_eq!(firewall.packets("batches"), 0, "packets must be dropped one by one");
        let (lost, total) = (firewall.packets("lost"), firewall.packets("total"));
        let expected = total * percent / 100;
        assert!(lost > expected / 3, "only {lost} of {total} were dropped");
    }
}

in_settings! {
    [ipv4: TWO_HOSTS, ipv6: TWO_HOSTS_IPV6]
    one_percent => |rig| transfer_with_loss(rig, 1);
    ten_percent => |rig| transfer_with_loss(rig, 10);
}

#[test]
fn a_burst_into_default_socket_buffers() {
    let rig = Rig::new(TWO_HOSTS);
    // Lone packets take the most room.
    rig.segment_packets();
    passes(&rig, "transfer.burst_into_default_buffers");
}

fn gives_up_in_time(cut: impl FnOnce(&Rig)) -> Finished {
    let rig = Rig::new(TWO_HOSTS);
    let mut case =
        rig.run_cases(&wire_cases(), "transfer.cut_link").start_with_input(Stdio::piped());
    case.wait_for_output("[connected]");
    cut(&rig);
    case.finish().success().prints("1 cases, 0 failed")
}

#[test]
fn a_closed_port_is_named() {
    gives_up_in_time(|rig| rig.firewall(Host::Server).reject())
        .complains("RETRY_EXC_ERR: UDP port 4791 is unreachable at 10.99.0.1");
}

#[test]
fn a_link_that_swallows_requests() {
    gives_up_in_time(|rig| rig.firewall(Host::Server).drop("lost", ""));
}

#[test]
fn a_link_that_swallows_answers() {
    gives_up_in_time(|rig| rig.firewall(Host::Client).drop("lost", ""));
}

#[test]
fn a_link_that_goes_down() {
    gives_up_in_time(|rig| drop(rig.privileged("ip link set eth0 down").finish().success()));
}

#[test]
fn a_full_socket_is_no_loss() {
    let rig = Rig::new(TWO_HOSTS);
    let slow = "tc qdisc add dev eth0 root tbf rate 100mbit burst 128k limit 64m";
    rig.privileged(slow).finish().success();
    passes(&rig, "back_pressure.unreliable_messages_wait_for_a_slow_link");
}

#[test]
fn dead_hosts_do_not_fail_a_live_one() {
    passes(&Rig::new(TWO_HOSTS), "back_pressure.dead_hosts_leave_room_for_a_live_one");
}
