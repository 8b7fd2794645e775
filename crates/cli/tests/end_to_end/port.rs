//! UDP port 4791: when it opens, who else may have it, and how it outlives a broker.

use std::process::Stdio;

use crate::control_plane::kill_brokers;
use crate::rig::{HOST, Host, Process, Rig, Start, TWO_HOSTS, wait_until};

/// Takes the port as a program that would share it, which a group could join by mistake.
const SQUATTER: &str = "#include <netinet/in.h>
    #include <stdio.h>
    int main(void) {
        struct sockaddr_in any = {AF_INET, htons(4791)};
        int on = 1, fd = socket(AF_INET, SOCK_DGRAM, 0);
        setsockopt(fd, SOL_SOCKET, SO_REUSEPORT, &on, sizeof on);
        if (bind(fd, (void *)&any, sizeof any)) return 1;
        fputs(\"ready\", stderr);
        return getchar();
    }";
const UDP: &str = "env SOFTVERBS_LINK=udp";

/// The inodes of the sockets on the port.
fn members(rig: &Rig) -> Vec<String> {
    let table = rig.privileged("cat /proc/net/udp /proc/net/udp6").finish().stdout;
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[1].ends_with(":12B7")).map(|row| row[9].to_owned()).collect()
}

fn hold(rig: &Rig, line: &str) -> Process {
    let mut process = rig.command(line).start_with_input(Stdio::piped());
    process.wait_for_output("ready");
    process
}

fn doctor(rig: &Rig, variables: &str) -> crate::rig::Finished {
    rig.command(&format!("{variables} softverbs doctor")).finish()
}

#[test]
fn it_opens_only_for_a_listener_that_other_hosts_could_reach() {
    let rig = Rig::new(HOST);
    let _broker = hold(&rig, "softverbs run -- sh -c 'echo ready; cat'");
    rig.pair("rping -s -C 3 -a 127.0.0.1", "rping -c -C 3 -a 127.0.0.1");
    rig.pair("env SOFTVERBS_LOCAL=1 rping -s -C 3", "rping -c -C 3 -a 10.99.0.1");
    doctor(&rig, "").success().prints("UDP 4791 is free");
    assert!(members(&rig).is_empty());

    let _server = rig.serve("rping -s");
    assert!(!members(&rig).is_empty());
    doctor(&rig, "").success().prints("UDP 4791 is open");
}

#[test]
fn it_stays_closed_for_a_device_on_loopback() {
    let rig = Rig::new(HOST.with_options("--device sv_lo=lo"));
    let _broker = hold(&rig, "softverbs run -- sh -c 'echo ready; cat'");
    rig.pair("ibv_ud_pingpong -g 1 -n 3", "ibv_ud_pingpong -g 1 -n 3 127.0.0.1");
    rig.pair("rping -s -C 3", "rping -c -C 3 -a 127.0.0.1");
    assert!(members(&rig).is_empty());
}

#[test]
fn it_opens_for_a_listener_when_the_host_gets_its_first_address() {
    let rig = Rig::new(TWO_HOSTS);
    let ip = |words| rig.privileged_on(Host::Server, &format!("ip {words}")).finish().success();
    let sockets = || rig.privileged_on(Host::Server, "ss -Huan sport = :4791").finish().stdout;
    ip("address flush dev eth0 scope global");
    let server = rig.serve("rping -s -C 3 -V");
    assert_eq!(sockets(), "");
    ip("address add 10.99.0.1/24 dev eth0");
    wait_until("the port is open", || !sockets().is_empty());
    rig.run("rping -c -C 3 -V -v -a 10.99.0.1").finish().success().prints("rdma-ping-2:");
    server.finish().success();
}

#[test]
fn when_it_is_taken_only_other_hosts_are_out_of_reach() {
    const CAUSE: &str = "UDP port 4791 is taken, by the kernel's rdma_rxe or by another program";
    let rig = Rig::new(HOST);
    rig.compile_text("squatter", SQUATTER, &[]);
    let _squatter = hold(&rig, "squatter");

    let server = rig.serve("rping -s -C 3 -V");
    rig.run("rping -c -C 3 -V -a 10.99.0.1").finish().success();
    server.finish().success().complains(&format!("other hosts cannot connect: {CAUSE}"));
    let remote = rig.run("rdma_client -s 10.99.0.2").finish().exits_with(255);
    remote.complains(CAUSE).complains("rdma_connect: Address already in use");
    doctor(&rig, "").success().prints(CAUSE);
    doctor(&rig, UDP).exits_with(1).prints("PROBLEM  port");
}

#[test]
fn another_instance_gets_it_only_when_the_first_has_ended() {
    let rig = Rig::new(HOST);
    let server = rig.serve("rping -s -C 3");
    doctor(&rig, "env SOFTVERBS_INSTANCE=b").success().prints("another SOFTVERBS_INSTANCE");
    rig.run("rping -c -C 3 -a 10.99.0.1").finish().success();
    server.finish().success();
    // The first broker is still lingering.
    rig.command(&format!("{UDP} SOFTVERBS_INSTANCE=b softverbs demo")).finish().success();
}

#[test]
fn its_sockets_outlive_brokers_and_go_with_the_last_process() {
    let rig = Rig::new(HOST);
    let server = rig.serve(&format!("{UDP} rping -s -V"));
    let mut client = rig.run("rping -c -V -v -S 64 -a 10.99.0.1").start();
    client.wait_for_output("rdma-ping-1:");
    for _ in 0..2 {
        let before = members(&rig);
        kill_brokers(&rig);
        // These take up slots, so that the group has to grow under the running connection.
        let listen = |_| rig.serve("rping -s -p 0");
        let _others: Vec<_> = (0..before.len()).map(listen).collect();
        rig.pair(
            &format!("{UDP} rping -s -C 3 -V -p 9000"),
            "rping -c -C 3 -V -p 9000 -a 10.99.0.1",
        );
        let after = members(&rig);
        assert!(after.len() > before.len() && before.iter().all(|socket| after.contains(socket)));
        client.wait_for_output(&format!("rdma-ping-{}:", client.stdout().lines().count() + 200));
    }
    drop((server, client));
    wait_until("the port is free", || members(&rig).is_empty());
}

#[test]
fn a_broker_without_room_for_the_sockets_says_so() {
    let rig = Rig::new(HOST);
    let _broker = hold(&rig, "prlimit --nofile=18 softverbs run -- sh -c 'echo ready; cat'");
    let remote = rig.run("rdma_client -s 10.99.0.2").finish().exits_with(255);
    remote.complains("do not fit the broker's limit of 18 descriptors");
    assert!(members(&rig).is_empty());
}

#[test]
fn a_broker_that_cannot_pass_descriptors_says_so() {
    // Each parks nine, and the kernel counts them for the user, across namespaces.
    let others = [HOST; 3].map(Rig::new);
    let _listeners = others.each_ref().map(|other| other.serve("rping -s"));
    let rig = Rig::new(HOST);
    let _broker = hold(&rig, "prlimit --nofile=24 softverbs run -- sh -c 'echo ready; cat'");
    let listing = rig.run("ibv_devices").finish().exits_with(1);
    listing.complains("do not fit the broker's limit of 24 descriptors");
}

#[test]
fn bad_packets_are_counted_and_do_no_harm() {
    let rig = Rig::new(HOST);
    let server = rig.serve("rping -s -C 3 -V");
    let to = ">/dev/udp/127.0.0.1/4791";
    let junk = format!("printf runt {to}; printf '\\x64\\0\\xff\\xff\\0\\0\\0\\1%272s' '' {to}");
    rig.command("bash -c").arg(junk).finish().success();
    doctor(&rig, "").success().prints("has dropped: 1 truncated; 1 with a wrong ICRC; NAT");
    rig.run(&format!("{UDP} rping -c -C 3 -V -a 10.99.0.1")).finish().success();
    server.finish().success();
}

#[test]
fn cm_messages_to_this_host_are_packets_only_on_request() {
    let rig = Rig::new(HOST);
    let _opener = rig.serve("rping -s -p 9000");
    let sent_after_a_request = |variables| {
        let client = rig.run(&format!("{variables} rping -c -a 10.99.0.1")).finish();
        client.complains("REJECTED, error 8");
        let counters = rig.privileged("cat /proc/net/snmp").finish().stdout;
        let udp = counters.lines().rfind(|line| line.starts_with("Udp:")).unwrap();
        udp.split(' ').nth(4).unwrap().to_owned()
    };
    assert_eq!(["", UDP].map(sent_after_a_request), ["0", "1"]);
}

in_each_setting! {
    the_doctor_and_the_demo_work_on_packets => |rig| {
        doctor(rig, UDP).success().prints("SEND, WRITE and READ work");
        let demo = rig.command(&format!("{UDP} softverbs demo")).finish();
        demo.success().prints("every byte of the result checked");
    };
}
