//! The stock clients, with Linux's own stack at the other end.

use std::fs;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::rig::{Finished, Host, Linux, Process, Start, wait_until};

struct Family {
    gid_index: u8,
    perftest_option: &'static str,
    ours: &'static str,
    theirs: &'static str,
}

/// Programs that do not use the connection manager find each other over IPv4 in any case.
const IPV4: Family =
    Family { gid_index: 1, perftest_option: "", ours: "10.77.0.1", theirs: "10.77.0.11" };
const IPV6: Family =
    Family { gid_index: 2, perftest_option: "--ipv6", ours: "fd77::1", theirs: "fd77::11" };

#[derive(Clone, Copy)]
enum Role {
    Client,
    Server,
}

impl Family {
    /// The server's address and the client's.
    fn ends(&self, role: Role) -> (&'static str, &'static str) {
        match role {
            Role::Client => (self.theirs, self.ours),
            Role::Server => (self.ours, self.theirs),
        }
    }
}

/// Starts the server, with softverbs in `role`, and returns it with the client's command.
fn set_up(linux: &Linux, role: Role, server: &str, client: &str) -> (Process, Command) {
    match role {
        Role::Client => (linux.serve(server), linux.rig.run(client)),
        Role::Server => (linux.rig.serve(server), linux.command(client)),
    }
}

/// Runs a pair whose server ends by itself, and returns the client's result.
fn pair(linux: &Linux, role: Role, server: &str, client: &str) -> Finished {
    let (server, mut client) = set_up(linux, role, server, client);
    let (client, server) = (client.finish().success(), server.finish().success());
    for end in [&client, &server] {
        assert!(!end.stderr.contains("dropped a packet"), "softverbs refused a packet of Linux's");
    }
    client
}

fn run_clients(linux: &Linux, role: Role, family: &Family) {
    let server = |family: &Family| family.ends(role).0;
    let symmetric = |line: &str| pair(linux, role, line, &format!("{line} {}", server(&IPV4)));
    let Family { gid_index, perftest_option, .. } = family;

    let rping = format!("-a {} -C 10 -S 5000 -V -v", server(family));
    pair(linux, role, &format!("rping -s {rping}"), &format!("rping -c {rping}"))
        .prints("rdma-ping-9:");
    for kind in ["rc", "uc", "ud", "srq"] {
        symmetric(&format!("ibv_{kind}_pingpong -g {gid_index} -n 20")).prints("20 iters in");
    }
    for (test, size) in [
        ("send_lat", 3000),
        ("send_bw", 65536),
        ("write_lat", 3000),
        ("write_bw", 65536),
        ("read_lat", 3000),
        ("read_bw", 1 << 20),
        ("atomic_lat", 8),
        ("atomic_bw", 8),
    ] {
        let sized = if test.starts_with("atomic") { String::new() } else { format!("-s {size}") };
        let line = format!("ib_{test} -x {gid_index} {perftest_option} {sized} -F -n 5");
        let (report, start) = (symmetric(&line).stdout, [size.to_string(), "5".to_owned()]);
        assert!(report.lines().any(|row| row.split_whitespace().take(2).eq(&start)), "no result");
    }
}

fn run_cm_clients(linux: &Linux, role: Role) {
    let (address, client_address) = IPV4.ends(role);
    for line in ["ucmatose -c 4", "ucmatose -m", "udaddy"] {
        pair(linux, role, line, &format!("{line} -s {address}")).prints("return status 0");
    }
    pair(linux, role, "rdma_server", &format!("rdma_client -s {address}")).prints("end 0");

    let (_server, mut client) =
        set_up(linux, role, "cmtime", &format!("cmtime -s {address} -c 20"));
    client.finish().made_every_connection();

    let mckey = "stdbuf -oL mckey -m 239.77.0.1 -b";
    let (receiver, sender) = (format!("{mckey} {address}"), format!("{mckey} {client_address} -s"));
    let (mut receiver, mut sender) = match role {
        Role::Client => (linux.command(&receiver).start(), linux.rig.run(&sender)),
        // mckey does not wait for its sends. With one CPU, rxe would have made only one by its end.
        Role::Server => {
            linux.rig.compile("stay-in-group", &["-shared", "-fPIC", "-ldl"]);
            let sender = linux.preloaded(&linux.rig.path("stay-in-group"), &sender);
            (linux.rig.run(&receiver).start(), sender)
        }
    };
    receiver.wait_for_output("joined dgid");
    let sender = sender.start_with_input(Stdio::piped());
    receiver.finish().success().prints("data transfers complete");
    sender.finish().success();
}

/// qperf's server tells the client its port before it listens there, and an emulated guest often
/// loses that race. With the rejection dropped, the request is repeated.
fn run_qperf(linux: &Linux) {
    const IS_REJ: &str = "@th,104,24 1 @th,352,16 0x12";

    linux.rig.firewall(Host::Client).drop("early", IS_REJ);
    for role in [Role::Client, Role::Server] {
        let (address, tests) = (IPV4.ends(role).0, "rc_lat rc_rdma_read_lat");
        let line = format!("qperf {address} -cm1 -t 1 --timeout 60 {tests}");
        let (_server, mut client) = set_up(linux, role, "qperf", &line);
        client.finish().measured(tests);
    }
}

/// rxe drops a packet with a wrong ICRC without a trace, so a probe records its failed checks.
fn probe_icrc_checks(linux: &Linux) {
    linux.shell(
        "cd /sys/kernel/tracing
         echo 'r:icrc rdma_rxe:rxe_icrc_check result=$retval:s32' >kprobe_events
         echo 'result != 0' >events/kprobes/icrc/filter
         echo 1 >events/kprobes/icrc/enable",
    );
}

fn icrc_errors(linux: &Linux) -> usize {
    linux.shell("cat /sys/kernel/tracing/trace").matches("result=").count()
}

/// Sends a datagram for QP 1 whose payload and ICRC are all zeros.
fn send_a_wrong_icrc(linux: &Linux) {
    let mut packet = vec![0x64, 0, 0xff, 0xff, 0, 0, 0, 1, 0, 0, 0, 0, 0x80, 1, 0, 0, 0, 0, 0, 1];
    packet.resize(packet.len() + 256 + 4, 0);
    fs::write(linux.rig.path("packet"), packet).unwrap();
    let line = format!("bash -c 'cat packet >/dev/udp/{}/4791'", IPV4.theirs);
    linux.rig.command(&line).finish().success();
}

/// The guest's tap has no offloads, so it carries what a cable would.
fn capture_our_packets(linux: &Linux) -> Process {
    // The kernel picks our source ports, and tshark takes these for a traceroute's.
    let reserve = "sh -c 'echo 33434-33534 >/proc/sys/net/ipv4/ip_local_reserved_ports'";
    linux.rig.privileged(reserve).finish().success();
    let filter = format!("udp port 4791 and (src {} or src {})", IPV4.ours, IPV6.ours);
    let line = format!("dumpcap -q -i tap1 -B 32 -f '{filter}' -w ours.pcapng");
    let mut dumpcap = linux.rig.privileged(&line).start();
    dumpcap.wait_for_output("File: ");
    dumpcap
}

fn check_capture(linux: &Linux) {
    let fields = "-T fields -e ip.version -e _ws.col.Info -e _ws.malformed -e _ws.expert.message";
    let line = format!("tshark -n -r ours.pcapng {fields}");
    // Into a file, because a failing test prints each command's output.
    linux.rig.privileged(&format!("sh -c '{line} >listing'")).finish().success();
    let listing = fs::read_to_string(linux.rig.path("listing")).unwrap();
    let faults: Vec<_> = listing.lines().filter(|row| !row.ends_with("\t\t")).take(10).collect();
    assert!(faults.is_empty(), "tshark found faults: {faults:#?}");
    for version in ['4', '6'] {
        for kind in [
            "CM: ConnectRequest",
            "CM: ConnectReply",
            "CM: ReadyToUse",
            "CM: DisconnectRequest",
            "RC Send Only",
            "RC RDMA Write Middle",
            "RC RDMA Read Request",
            "RC RDMA Read Response Middle",
            "RC Acknowledge",
            "RC Fetch Add",
            "RC Atomic Acknowledge",
            "UC Send Last",
            "UD Send Only",
        ] {
            let seen = listing.lines().any(|row| row.starts_with(version) && row.contains(kind));
            assert!(seen, "tshark decoded no {kind:?} over IPv{version}");
        }
    }
}

/// The tests' own kernel may lack Yama, and is not theirs to change.
fn check_yama(linux: &Linux) {
    linux.rig.compile("reachable", &["-libverbs"]);
    let script = r#"
        cd "$(mktemp -d)"
        for choice in "" any; do
            softverbs run -- sh -c "reachable offer $choice | { read place; reachable \$place; echo \$place >place; }" &
            until test -s place; do sleep 0.1; done
            reachable $(cat place); kill $(cut -d' ' -f1 place); wait; rm place
        done"#;
    linux.shell("echo 1 >/proc/sys/kernel/yama/ptrace_scope");
    let path = format!("PATH=/run/host{}:/usr/bin", linux.rig.path("").display());
    let line = format!("setpriv --reuid=65534 --regid=65534 --clear-groups env {path} sh -c");
    let answers = linux.command(&line).arg(script).finish().success().stdout;
    // Inside the run and outside it, and then the same where the program has chosen for itself.
    assert_eq!(answers, "read\nOperation not permitted\nread\nread\n");
}

/// One test, because it takes one boot. It needs root.
#[test]
fn every_client_in_both_roles() {
    let linux = Linux::boot();
    probe_icrc_checks(&linux);
    let dumpcap = capture_our_packets(&linux);
    for family in [&IPV4, &IPV6] {
        for role in [Role::Client, Role::Server] {
            run_clients(&linux, role, family);
        }
    }
    dumpcap.signal(Signal::INT);
    dumpcap.finish().success();
    // These send uninitialised or one-byte payloads, which tshark mistakes for other protocols.
    for role in [Role::Client, Role::Server] {
        run_cm_clients(&linux, role);
    }
    run_qperf(&linux);

    assert_eq!(icrc_errors(&linux), 0);
    send_a_wrong_icrc(&linux);
    wait_until("the probe shows that it can see an error", || icrc_errors(&linux) == 1);
    check_capture(&linux);
    check_yama(&linux);
}
