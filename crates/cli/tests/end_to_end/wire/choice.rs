//! Which link a peer gets, and who holds the port.

use std::process::Stdio;

use crate::rig::{HOST, Host, Process, Rig, Start, TWO_HOSTS};

const UDP: &str = "--link udp";

/// How many packets a pair on one host exchanges, given each end's options.
fn packets_between(server: (&str, &str), client: (&str, &str)) -> u64 {
    let rig = Rig::new(HOST);
    let firewall = rig.firewall(Host::Server);
    firewall.watch("total", "");
    let server = rig.serve_on(Host::Server, server.0, server.1);
    rig.run_on(Host::Client, client.0, client.1).finish().success();
    server.finish().success();
    firewall.packets("total")
}

fn either_end_forces_packets(server: &str, client: &str) {
    assert_eq!(packets_between(("", server), ("", client)), 0);
    for (servers, clients) in [(UDP, ""), ("", UDP)] {
        let packets = packets_between((servers, server), (clients, client));
        assert!(packets >= 100, "{packets} packets with {servers:?} and {clients:?}");
    }
}

fn ping_pong_can_be_forced(program: &str) {
    let line = format!("{program} -g 1 -n 100 -s 512");
    either_end_forces_packets(&line, &format!("{line} 10.99.0.1"));
}

#[test]
fn either_end_forces_packets_for_rc() {
    ping_pong_can_be_forced("ibv_rc_pingpong");
}

#[test]
fn either_end_forces_packets_for_uc() {
    ping_pong_can_be_forced("ibv_uc_pingpong");
}

#[test]
fn either_end_forces_packets_for_ud() {
    ping_pong_can_be_forced("ibv_ud_pingpong");
}

#[test]
fn either_end_forces_packets_through_the_cm() {
    either_end_forces_packets("rping -s -C 100 -V", "rping -c -C 100 -V -a 10.99.0.1");
}

/// Starts a perftest pair that runs until it is dropped, and returns once it is connected.
fn endless_pair(rig: &Rig, options: &str, program: &str) -> [Process; 2] {
    let line = format!("stdbuf -oL {program} -F -s 64 -D 100");
    let server = rig.serve_on(Host::Server, options, &line);
    let mut client = rig.run_on(Host::Client, options, &format!("{line} 10.99.0.1")).start();
    client.wait_for_output("#bytes");
    [server, client]
}

fn port_is_open(rig: &Rig) -> bool {
    !rig.privileged("ss -Huan sport = :4791").finish().success().stdout.is_empty()
}

#[test]
fn only_those_who_may_get_packets_open_the_port() {
    for (options, program, opens) in [
        ("", "ib_write_lat", false),
        (UDP, "ib_write_lat", true),
        ("", "ib_send_lat -c UD", true),
        ("--local", "ib_send_lat -c UD", false),
    ] {
        let rig = Rig::new(HOST);
        let _pair = endless_pair(&rig, options, program);
        assert_eq!(port_is_open(&rig), opens, "{program} with {options:?}");
    }
}

#[test]
fn a_listener_opens_the_port() {
    let rig = Rig::new(HOST);
    let _server = rig.serve("rping -s");
    assert!(port_is_open(&rig));
}

#[test]
fn processes_share_the_port() {
    let rig = Rig::new(TWO_HOSTS);
    let line = |role: &str, port: u16| format!("stdbuf -oL rping {role} -V -a 10.99.0.1 -p {port}");
    let pair = |port| {
        let server = rig.serve(&line("-s", port));
        let mut client = rig.run(&line("-c -v", port)).start();
        client.wait_for_output("rdma-ping-0:");
        [server, client]
    };
    let mut pairs = [7001, 7002, 7003, 7004].map(pair);
    // Each goes on now that all are there.
    for [_, client] in &mut pairs {
        let pings = client.stdout().lines().count();
        client.wait_for_output(&format!("rdma-ping-{}:", pings + 100));
    }
}

#[test]
fn a_taken_port_stops_only_remote_traffic() {
    let rig = Rig::new(TWO_HOSTS);
    rig.compile("hold-port", &[]);
    let mut holder = rig.command("hold-port").start_with_input(Stdio::piped());
    holder.wait_for_output("[bound]");

    for line in ["ibv_rc_pingpong -g 1 -n 10", "ibv_ud_pingpong -g 1 -n 10"] {
        let server = rig.serve_on(Host::Client, "", line);
        rig.run(&format!("{line} 10.99.0.2")).finish().success().prints("10 iters in");
        server.finish().success();
    }
    let server = rig.serve_on(Host::Client, "", "rping -s -C 3 -V");
    rig.run("rping -c -C 3 -V -v -a 10.99.0.2").finish().success().prints("rdma-ping-2:");
    server.finish().success();

    for (server, client) in [
        ("ibv_rc_pingpong -g 1", "ibv_rc_pingpong -g 1 10.99.0.1"),
        ("rdma_server", "rdma_client -s 10.99.0.1"),
    ] {
        let _server = rig.serve(server);
        assert!(!rig.run(client).finish().complains("UDP port 4791 is taken").status.success());
    }
}

#[test]
fn local_refuses_a_peer_on_another_host() {
    let rig = Rig::new(TWO_HOSTS);
    let _server = rig.serve("ibv_rc_pingpong -g 1");
    let client = rig.run_on(Host::Client, "--local", "ibv_rc_pingpong -g 1 10.99.0.1").finish();
    client.exits_with(1).complains("--local keeps other hosts out");
}

#[test]
fn a_gid_that_cannot_reach_the_peer_names_one_that_can() {
    let rig = Rig::new(TWO_HOSTS);
    rig.on_both_hosts("sh -c 'echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6'");
    let server = rig.serve("ibv_rc_pingpong -g 0");
    rig.run("ibv_rc_pingpong -g 0 10.99.0.1").finish().exits_with(1);
    server.finish().exits_with(1).complains("use GID index 1 (::ffff:10.99.0.1)");
}
