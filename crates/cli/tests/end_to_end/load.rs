//! Many QPs and processes at once. `scripts/bench` times these loads; here they only must not fail.

use std::time::Duration;

use crate::rig::{Finished, HOST, Rig, Start, abuse_cases, repository};

fn bears(rig: &Rig, load: &str) -> Finished {
    rig.compile_file(&repository().join("bench/load.c"), "load", &["-O2", "-pthread", "-libverbs"]);
    rig.run(&format!("load {load}")).start().finish_within(Duration::from_secs(240)).success()
}

fn nobody_is_held_up(rig: &Rig) {
    let cases = rig.run_cases(&abuse_cases(), "progress.*").start();
    cases.finish_within(Duration::from_secs(300)).success().prints("7 cases, 0 failed");
}

in_settings! {
    [host: HOST, link_udp: LINK_UDP]
    ten_thousand_busy_qps => |rig| drop(bears(rig, "busy-qps 10000"));
    sixteen_senders_into_one => |rig| drop(bears(rig, "incast 256"));
    a_thousand_qps_to_a_paused_peer => |rig| drop(bears(rig, "paused-peer 1000"));
    a_target_that_polls_and_sleeps => |rig| drop(bears(rig, "slow-poller 500"));
    a_receiver_that_leaves_at_once => |rig| drop(bears(rig, "leaving-peer 1000"));
    a_qp_beside_many_whose_peers_are_gone => |rig| drop(bears(rig, "beside-silent 600"));
    a_qp_beside_floods_of_datagrams => |rig| drop(bears(rig, "beside-floods 500"));
    progress => nobody_is_held_up;
}

#[test]
fn rings_of_many_processes_stay_small() {
    let figures = bears(&Rig::new(HOST), "all-to-all 32").stdout;
    let mebibytes: f64 = figures.rsplit_once("memory=").unwrap().1.trim().parse().unwrap();
    // Each ring has 64 KiB of slots and as much of payload. At full size they would take 560 MiB.
    assert!((100.0..200.0).contains(&mebibytes), "{figures}");
}
