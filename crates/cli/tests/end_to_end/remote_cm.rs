//! The connection manager between two hosts, when not all goes well.

use rustix::process::Signal;

use crate::control_plane::kill_brokers;
use crate::rig::{Host, Rig, Start, TWO_HOSTS, wait_until};

const CLIENT: &str = "rping -c -C 3 -V -a 10.99.0.1";

#[test]
fn a_listener_that_is_not_for_other_hosts_never_hears_of_them() {
    let rig = Rig::new(TWO_HOSTS);
    let _opener = rig.serve("rping -s -p 9000");
    rig.run(CLIENT).finish().complains("REJECTED, error 8");
    for (local, bound, status) in [(1, "0.0.0.0", 8), (0, "127.0.0.1", 28)] {
        let server = rig.serve(&format!("env SOFTVERBS_LOCAL={local} rping -s -C 3 -V -a {bound}"));
        rig.run(CLIENT).finish().complains(&format!("REJECTED, error {status}"));
        // The server takes one client in all, so the first cannot have reached it.
        rig.run_on(Host::Server, "", "rping -c -C 3 -V -a 127.0.0.1").finish().success();
        server.finish().success();
    }
}

#[test]
fn link_local_addresses_connect_within_their_scope() {
    let rig = Rig::new(TWO_HOSTS);
    for (host, address) in [(Host::Server, "fe80::a"), (Host::Client, "fe80::b")] {
        // The same address on an earlier interface, where the peer is not.
        let script = format!(
            "ip address add {address}/64 dev lo; ip address add {address}/64 dev eth0 nodad"
        );
        rig.privileged_on(host, "sh -ec").arg(script).finish().success();
    }
    let client = "rping -c -C 3 -V -v -I fe80::b%eth0 -a fe80::a%eth0";
    rig.pair("rping -s -C 3 -V -a ::", client).prints("rdma-ping-2:");
}

#[test]
fn a_route_with_a_small_mtu_lowers_the_paths() {
    let rig = Rig::new(TWO_HOSTS);
    rig.privileged("ip route add 10.99.0.1 dev eth0 mtu 700").finish().success();
    let client = format!("{CLIENT} -v -S 4000");
    rig.pair("rping -s -C 3 -V -S 4000", &client).prints("rdma-ping-2:");
}

#[test]
fn a_request_that_finds_the_port_closed_is_repeated() {
    let rig = Rig::new(TWO_HOSTS);
    let client = rig.run(CLIENT).start();
    wait_until("the request has been lost", || {
        let counters = rig.privileged_on(Host::Server, "cat /proc/net/snmp").finish().stdout;
        let udp = counters.lines().rfind(|line| line.starts_with("Udp:")).unwrap();
        udp.split(' ').nth(2) != Some("0")
    });
    let server = rig.serve("rping -s -C 3 -V");
    client.finish().success();
    server.finish().success();
}

#[test]
fn new_brokers_take_requests_and_speak_for_the_dead() {
    let rig = Rig::new(TWO_HOSTS);
    let server = rig.serve("rping -s");
    kill_brokers(&rig);
    let mut client = rig.run("rping -c -v -C 1000000 -a 10.99.0.1").start();
    client.wait_for_output("rdma-ping-1:");
    server.signal(Signal::KILL);
    client.finish().complains("client DISCONNECT EVENT");
}
