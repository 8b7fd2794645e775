//! The stock programs of rdma-core, perftest and qperf, unmodified.

use rustix::process::Signal;

use crate::control_plane::kill_brokers;
use crate::rig::{Finished, HOST, Host, PID_NAMESPACES, Rig, Start};

/// The client's arguments are the server's, and the server's address.
fn symmetric(rig: &Rig, line: &str) -> Finished {
    rig.pair(line, &format!("{line} {}", rig.setting.address))
}

/// For a server that listens on every IPv4 address unless its option `bind` says otherwise.
fn on_any_address(rig: &Rig, server: &str, bind: &str, client: &str) -> Finished {
    let server = if rig.setting.ipv6 { format!("{server} {bind} ::") } else { server.to_owned() };
    rig.pair(&server, &format!("{client} {}", rig.setting.server_address()))
}

fn ping_pong(rig: &Rig, program: &str) {
    for waiting in ["", "-e"] {
        let line = format!("{program} -g {} -n 200 {waiting}", rig.setting.gid_index());
        symmetric(rig, &line).prints("200 iters in");
    }
}

fn rping(rig: &Rig, address: &str) {
    let options = format!("-a {address} -C 50 -S 20000 -V -v");
    rig.pair(&format!("rping -s {options}"), &format!("rping -c {options}"))
        .prints("rdma-ping-49:");
}

/// Checks that there is a row of results for each of `sizes`.
fn perftest(rig: &Rig, line: &str, sizes: impl IntoIterator<Item = u32>) {
    // Five is the least that perftest takes, and packets are slow in a debug build.
    let iterations = if rig.setting.is_wire() { "5" } else { "20" };
    let gid = if rig.setting.ipv6 { "-x 2 --ipv6" } else { "" };
    let report = symmetric(rig, &format!("{line} {gid} -F -n {iterations}")).stdout;
    let rows = report.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    let measured = rows.filter(|row| row.get(1) == Some(&iterations)).map(|row| row[0].parse());
    assert_eq!(measured.collect::<Result<Vec<u32>, _>>(), Ok(sizes.into_iter().collect()));
}

fn all_sizes(rig: &Rig, program: &str) {
    // perftest spins for half a second at each size, and IP versions differ only within a packet.
    if rig.setting.ipv6 {
        return perftest(rig, &format!("{program} -s 100000"), [100_000]);
    }
    perftest(rig, &format!("{program} -a"), (1..=23).map(|power| 1 << power));
}

fn through_cm(rig: &Rig, program: &str) {
    perftest(rig, &format!("{program} -R -s 65536"), [65536]);
}

/// The receiver ends only when it has every message.
fn mckey<const RECEIVERS: usize>(rig: &Rig, once_joined: fn(&Rig)) {
    let setting = rig.setting;
    let line = format!("mckey -m {} -b", if setting.ipv6 { "ff15::7701" } else { "239.77.0.1" });
    let receiver = format!("stdbuf -oL {line} {}", setting.server_address());
    let mut receivers =
        [(); RECEIVERS].map(|()| rig.run_on(Host::Server, setting.options, &receiver).start());
    receivers.iter_mut().for_each(|receiver| receiver.wait_for_output("joined dgid"));
    once_joined(rig);
    let sender = rig.run(&format!("{line} {} -s", setting.client_address())).start();
    for program in receivers.into_iter().chain([sender]) {
        program.finish().success().prints("data transfers complete");
    }
}

fn cmtime(rig: &Rig) {
    let address = rig.setting.server_address();
    let _server = rig.serve(&format!("cmtime -b {address}"));
    rig.run(&format!("cmtime -s {address} -c 200")).finish().made_every_connection();
}

on_each_link! {
    ibv_devices => |rig| drop(rig.run("ibv_devices").finish().success().prints("sv_"));
    ibv_devinfo => |rig| {
        let report = rig.run("ibv_devinfo -v").finish().success().prints("PORT_ACTIVE");
        let mapped = if rig.setting.ipv6 { "" } else { "::ffff:" };
        report.prints(&format!("{mapped}{}, RoCE v2", rig.setting.client_address()));
    };

    ibv_rc_pingpong => |rig| ping_pong(rig, "ibv_rc_pingpong");
    ibv_uc_pingpong => |rig| ping_pong(rig, "ibv_uc_pingpong");
    ibv_ud_pingpong => |rig| ping_pong(rig, "ibv_ud_pingpong");
    ibv_srq_pingpong => |rig| ping_pong(rig, "ibv_srq_pingpong");

    rping_verified => |rig| rping(rig, rig.setting.server_address());
    rping_with_its_own_qp => |rig| {
        on_any_address(rig, "rping -s -q -C 3 -V", "-a", "rping -c -q -C 3 -V -v -a")
            .prints("rdma-ping-2:");
    };
    ucmatose => |rig| {
        on_any_address(rig, "ucmatose -c 4", "-b", "ucmatose -c 4 -s").prints("return status 0");
    };
    ucmatose_migrating => |rig| {
        on_any_address(rig, "ucmatose -m", "-b", "ucmatose -m -s").prints("return status 0");
    };
    udaddy => |rig| {
        on_any_address(rig, "udaddy", "-b", "udaddy -s").prints("return status 0");
    };
    rdma_client => |rig| {
        on_any_address(rig, "rdma_server", "-s", "rdma_client -s").prints("end 0");
    };
    mckey_to_one_receiver => |rig| mckey::<1>(rig, |_| ());
    cmtime_with_no_failure => cmtime;

    ib_send_lat => |rig| all_sizes(rig, "ib_send_lat");
    ib_send_bw => |rig| all_sizes(rig, "ib_send_bw");
    ib_write_lat => |rig| all_sizes(rig, "ib_write_lat");
    ib_write_bw => |rig| all_sizes(rig, "ib_write_bw");
    ib_read_lat => |rig| all_sizes(rig, "ib_read_lat");
    ib_read_bw => |rig| all_sizes(rig, "ib_read_bw");
    ib_atomic_lat => |rig| perftest(rig, "ib_atomic_lat", [8]);
    ib_atomic_bw => |rig| perftest(rig, "ib_atomic_bw -A CMP_AND_SWAP", [8]);
    perftest_with_lists => |rig| perftest(rig, "ib_send_bw -s 512 --post_list 5", [512]);
}

// This perftest gives the connection manager only IPv4 addresses.
on_each_ipv4_link! {
    ib_send_lat_cm => |rig| through_cm(rig, "ib_send_lat");
    ib_send_bw_cm => |rig| through_cm(rig, "ib_send_bw");
    ib_write_lat_cm => |rig| through_cm(rig, "ib_write_lat");
    ib_write_bw_cm => |rig| through_cm(rig, "ib_write_bw");
    ib_read_lat_cm => |rig| through_cm(rig, "ib_read_lat");
    ib_read_bw_cm => |rig| through_cm(rig, "ib_read_bw");
    ib_atomic_lat_cm => |rig| perftest(rig, "ib_atomic_lat -R", [8]);
    ib_atomic_bw_cm => |rig| perftest(rig, "ib_atomic_bw -R", [8]);
}

in_settings! {
    [host: HOST, two_hosts: TWO_HOSTS]
    memberships_outlive_the_broker => |rig| mckey::<2>(rig, kill_brokers);
}

/// More than the largest backlog, all at once.
#[test]
fn cmtime_makes_ten_thousand_connections() {
    let rig = Rig::new(HOST);
    let _server = rig.serve("cmtime");
    rig.run("cmtime -s 127.0.0.1 -c 10000").finish().made_every_connection();
}

#[test]
fn perftest_needs_no_options() {
    Rig::new(HOST).pair("ib_send_lat", "ib_send_lat localhost").prints("t_typical");
}

#[test]
fn rping_on_loopback_addresses() {
    let rig = Rig::new(HOST);
    rping(&rig, "127.0.0.1");
    rping(&rig, "::1");
}

/// The peer's thread ids are the same as ours there, so a direct copy would go to the wrong process.
#[test]
fn rping_between_pid_namespaces() {
    rping(&Rig::new(PID_NAMESPACES), "127.0.0.1");
}

fn kill_the_server(rig: &Rig) {
    let line = "stdbuf -oL ib_write_bw -F -D 100";
    let server = rig.serve(line);
    let mut client = rig.run(&format!("{line} {}", rig.setting.address)).start();
    client.wait_for_output("BW average");
    server.signal(Signal::KILL);
    client.finish().exits_with(1).complains("Failed status 12");
}

in_settings! {
    [host: HOST, link_udp: LINK_UDP, two_hosts: TWO_HOSTS]
    a_killed_peer_fails_the_survivors_sends => kill_the_server;
}
