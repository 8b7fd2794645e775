//! `run --fault`, `--seed` and `--pcap`, and `sweep`. The behaviour suite has each fault's effect.

use crate::rig::{Finished, HOST, Host, Rig, Start, TWO_HOSTS};

fn run(rig: &Rig, options: &str, line: &str) -> Finished {
    rig.run_on(Host::Client, options, line).finish()
}

#[test]
fn a_bad_fault_or_capture_file_keeps_the_program_from_starting() {
    let rig = Rig::new(HOST);
    for (options, code, cause) in [
        ("--fault loss=lots", 2, "ibv_reg_mr=ENOMEM@3"),
        ("--fault fatal", 2, "say when"),
        ("--pcap /missing/a.pcap", 125, "cannot write the capture"),
        ("--pcap /dev/full", 125, "No space left"),
    ] {
        assert_eq!(run(&rig, options, "echo ran").exits_with(code).complains(cause).stdout, "");
    }
}

#[test]
fn faults_reach_the_chosen_processes_of_their_own_run() {
    let rig = Rig::new(HOST);
    let thrice = "sh -c 'for n in 1 2 3; do ibv_devinfo >/dev/null; echo -n \"$? \"; done'";
    let failures = |options| {
        let statuses = run(&rig, options, thrice).stdout;
        statuses.split_whitespace().map(|status| status != "0").collect::<Vec<_>>()
    };
    let _other = rig.serve_on(Host::Client, "--fault max_qp=0 --fault remove@1h", "rping -s");
    assert_eq!(failures("--fault ibv_open_device,process=2"), [false, true, false]);
    assert_eq!(failures("--fault ibv_get_device_list"), [true; 3]);
    rig.pair("ibv_rc_pingpong -g 1 -n 5", "ibv_rc_pingpong -g 1 -n 5 10.99.0.1");

    let script = "softverbs gids; softverbs fault clear; echo cleared; softverbs gids";
    let gids = run(&rig, "--fault gid-remove=1", &format!("sh -c '{script}'")).success().stdout;
    let (before, after) = gids.split_once("cleared").unwrap();
    assert_eq!([before, after].map(|table| table.contains("10.99.0.1")), [false, true]);
}

#[test]
fn an_injected_failure_is_explained_and_is_no_finding() {
    let rig = Rig::new(HOST);
    let options = "--report report --ignore leak --fault memlock=4K";
    run(&rig, options, "ibv_rc_pingpong -g 1 -s 8192")
        .exits_with(1)
        .complains("ibv_reg_mr(pd 1): ENOMEM: it needs 8192, but the fault memlock=4096 allows");
    assert_eq!(std::fs::read_to_string(rig.path("report")).unwrap(), "");
}

#[test]
fn the_seed_that_a_run_prints_repeats_its_losses() {
    let rig = Rig::new(HOST);
    rig.compile("lost-datagrams", &["-libverbs"]);
    let first = run(&rig, "--fault loss=50%", "lost-datagrams").success();
    let seed = first.stderr.split_once("--seed ").unwrap().1.trim().parse::<u64>().unwrap();
    let again = |seed| run(&rig, &format!("--fault loss=50% --seed {seed}"), "lost-datagrams");
    assert_eq!(again(seed).success().stdout, first.stdout);
    assert_ne!(again(seed + 1).success().stdout, first.stdout);
}

#[test]
fn correct_programs_say_nothing_even_when_requests_are_late() {
    let rig = Rig::new(HOST.with_options("--fault late=1ms"));
    for (server, client) in [
        ("rping -s -C 5 -V", "rping -c -C 5 -V -a 10.99.0.1"),
        ("ibv_rc_pingpong -g 1 -n 50", "ibv_rc_pingpong -g 1 -n 50 10.99.0.1"),
        ("ibv_uc_pingpong -g 1 -n 50 -e", "ibv_uc_pingpong -g 1 -n 50 -e 10.99.0.1"),
        ("ibv_ud_pingpong -g 1 -n 50 -s 1000", "ibv_ud_pingpong -g 1 -n 50 -s 1000 10.99.0.1"),
        ("ibv_srq_pingpong -g 1 -n 50", "ibv_srq_pingpong -g 1 -n 50 10.99.0.1"),
    ] {
        assert!(!rig.pair(server, client).stderr.contains("softverbs:"), "{client}");
    }
}

/// What tshark makes of each packet.
fn decoded(rig: &Rig) -> Vec<String> {
    let line = "tshark -n -r a.pcap -T fields -e _ws.col.Info -e _ws.malformed";
    let rows = rig.privileged(line).finish().success().stdout;
    rows.lines().map(|row| row.strip_suffix('\t').expect("it is malformed").into()).collect()
}

#[track_caller]
fn assert_whole_connection(packets: &[String]) {
    let mut cm: Vec<_> = packets.iter().filter_map(|it| it.strip_prefix("CM: ")).collect();
    // Both ends of rping disconnect.
    let parting = cm.split_off(3);
    assert_eq!(cm, ["ConnectRequest", "ConnectReply", "ReadyToUse"]);
    assert!(parting[0] == "DisconnectRequest" && parting.contains(&"DisconnectReply"));
    for kind in ["RC Send Only", "RC RDMA Read Request", "RC RDMA Write Only", "RC Acknowledge"] {
        assert!(packets.iter().any(|packet| packet.contains(kind)), "{kind} is missing");
    }
}

#[test]
fn a_capture_has_each_packet_of_both_ends_once() {
    let rig = Rig::new(HOST);
    let both = "sh -c 'rping -s -C 2 & until softverbs res cm_id | grep -q LISTEN; do :; done; \
                rping -c -C 2 -a 10.99.0.1; wait'";
    run(&rig, "--pcap a.pcap", both).success();
    assert_whole_connection(&decoded(&rig));
}

#[test]
fn a_capture_has_what_another_host_sent() {
    let rig = Rig::new(TWO_HOSTS);
    let server = rig.serve_on(Host::Server, "--pcap a.pcap", "rping -s -C 2 -a ::");
    run(&rig, "", "rping -c -C 2 -a fd99::1").success();
    server.finish().success();
    assert_whole_connection(&decoded(&rig));
}

#[test]
fn a_sweep_lists_each_crash_hang_and_leak_with_its_fault() {
    let rig = Rig::new(HOST);
    rig.compile("careless", &["-libverbs"]);
    let sweep = |line| rig.command(&format!("softverbs sweep --timeout 3s -- {line}")).finish();
    assert_eq!(
        sweep("careless").exits_with(99).stdout,
        "--fault ibv_open_device=ENOMEM@1: crash: SIGSEGV\n\
         --fault ibv_alloc_pd=ENOMEM@1: hang\n\
         --fault ibv_create_cq=ENOMEM@1: leak: 1 pd\n\
         3 of 4 failed calls led to trouble\n"
    );
    run(&rig, "--strict --fault ibv_create_cq=ENOMEM@1", "careless").exits_with(99);
    sweep("sh -c 'ibv_devices; ibv_devices'").success().prints("0 of 2 failed calls");
    sweep("false").exits_with(1).complains("must succeed without a fault");
    sweep("true").exits_with(1).complains("no RDMA call");
}
