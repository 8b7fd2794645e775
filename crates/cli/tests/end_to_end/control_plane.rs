//! Addresses and connections, where a test needs more than one process's C calls.

use std::process::Stdio;

use rustix::process::{Pid, Signal};

use crate::rig::{CONTAINER, HOST, Rig, Start};

pub fn kill_brokers(rig: &Rig) {
    for (pid, _) in rig.processes().iter().filter(|(_, line)| line.ends_with("softverbs broker")) {
        rustix::process::kill_process(Pid::from_raw(*pid).unwrap(), Signal::KILL).unwrap();
    }
}

#[test]
fn loopback_works_without_its_device() {
    let rig = Rig::new(HOST);
    let server = rig.serve("env SOFTVERBS_DEVICES=mlx5_0=eth0 rping -s -C 3 -V -a 127.0.0.1");
    let client = "softverbs run --device mlx5_0=eth0 -- rping -c -C 3 -V -v -a 127.0.0.1";
    rig.command(client).finish().success().prints("rdma-ping-2:");
    server.finish().success();
}

#[test]
fn an_address_that_cannot_work_is_explained() {
    let rig = Rig::new(HOST);
    for (line, complaint) in [
        ("--local -- rdma_client -s 10.99.0.2", "--local keeps other hosts out"),
        ("-- rdma_client -s 10.98.0.2", "no route to 10.98.0.2"),
        ("--device only=lo -- rdma_client -s 10.99.0.1", "is on eth0, which is not one of"),
        ("-- rdma_server -p 80", "needs CAP_NET_BIND_SERVICE"),
    ] {
        rig.command(&format!("softverbs run {line}")).finish().exits_with(255).complains(complaint);
    }
}

#[test]
fn a_listener_outlives_the_broker() {
    let rig = Rig::new(HOST);
    let server = rig.serve("rping -s -C 3 -V");
    kill_brokers(&rig);
    rig.run("rping -c -C 3 -V -a 10.99.0.1").finish().success();
    server.finish().success();
}

#[test]
fn a_peer_that_dies_with_the_broker_is_noticed() {
    let rig = Rig::new(CONTAINER);
    // The server comes first, so the broker is in its pid namespace.
    let _server = rig.serve("rping -s");
    let mut client = rig.run("rping -c -v -C 1000000 -a 127.0.0.1").start();
    client.wait_for_output("rdma-ping-1:");
    let mut processes = rig.processes().into_iter();
    let is_first = |line: &str| line.starts_with("softverbs run") && line.ends_with("rping -s");
    let (first, _) = processes.find(|(_, line)| is_first(line)).unwrap();
    rustix::process::kill_process(Pid::from_raw(first).unwrap(), Signal::KILL).unwrap();
    client.finish().complains("client DISCONNECT EVENT");
}

#[test]
fn a_stuck_destroy_says_what_it_waits_for() {
    let rig = Rig::new(HOST);
    rig.compile("unacknowledged", &["-pthread", "-lrdmacm"]);
    let mut program = rig.run("unacknowledged").start_with_input(Stdio::piped());
    program.wait_for_output(
        "in ESTABLISHED has waited 10s for rdma_ack_cm_event on: CONNECT_RESPONSE",
    );
    program.finish().success();
}

#[test]
fn gid_entries_follow_addresses_and_stay_put_under_a_new_broker() {
    let rig = Rig::new(HOST);
    let _holder = rig.serve("rping -s");
    let change = |words| rig.privileged(&format!("ip address {words} dev eth0")).finish().success();
    let table = || {
        let listing = rig.run("ibv_devinfo -v -d sv_eth0").finish().success().stdout;
        let entries = listing.lines().filter(|line| line.contains("::ffff:"));
        entries.map(|line| line.split_whitespace().collect()).collect::<Vec<String>>()
    };
    change("add 10.97.0.1/24");
    let expected = ["GID[2]:::ffff:10.97.0.1,RoCEv2"];
    assert_eq!(table()[1..], expected);
    change("del 10.99.0.1/24");
    assert_eq!(table(), expected);
    kill_brokers(&rig);
    assert_eq!(table(), expected);
}
