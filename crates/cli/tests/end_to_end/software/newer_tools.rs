//! Programs on the newer parts of the API, and on the newest ABI.

use super::pair;
use crate::rig::{Finished, Rig, tool};

fn symmetric(rig: &Rig, line: &str, least_bytes: u64) -> Finished {
    pair(rig, line, &format!("{line} {}", rig.setting.address), least_bytes)
}

fn ping_pong(rig: &Rig, line: &str) {
    symmetric(rig, &format!("{line} -g 1 -n 100 -s 1000"), 100 * 1000).prints("100 iters in");
}

fn perftest(rig: &Rig, options: &str, programs: &str) {
    for program in programs.split(' ') {
        let size = if program.starts_with("atomic") { 8 } else { 512 };
        let sizing = if size == 8 { "" } else { "-s 512" };
        symmetric(rig, &format!("ib_{program} -F -n 20 {sizing} {options}"), 20 * size);
    }
}

on_one_host_and_two! {
    ibv_xsrq_pingpong => |rig| {
        symmetric(rig, "ibv_xsrq_pingpong -g 1 -n 100 -s 1000", 100 * 1000).prints("success");
    };
    ibv_rc_pingpong => |rig| {
        for option in ["-N", "-t", "-o", "-O", "-o -P", "-j"] {
            ping_pong(rig, &format!("ibv_rc_pingpong -c {option}"));
        }
    };

    perftest_xrc => |rig| perftest(rig, "-c XRC", "send_lat send_bw write_bw read_lat atomic_bw");
    perftest_uc => |rig| perftest(rig, "-c UC", "send_lat send_bw write_lat write_bw");
    perftest_ud => |rig| perftest(rig, "-c UD", "send_lat send_bw");
    perftest_odp => |rig| perftest(rig, "--odp", "send_bw write_lat read_bw");
    perftest_srq => |rig| perftest(rig, "--use-srq", "send_lat send_bw");
    perftest_many_qps => |rig| perftest(rig, "-q 64", "send_bw write_bw read_bw atomic_bw");
    perftest_both_ways => |rig| perftest(rig, "-b", "send_bw write_bw read_bw atomic_bw");

    condas_rdma_core => |rig| {
        let (folder, address) = (tool("rdma-core/bin"), rig.setting.address);
        for kind in ["rc", "uc", "ud", "srq"] {
            ping_pong(rig, &format!("{folder}/ibv_{kind}_pingpong"));
        }
        let line = format!("{folder}/rping -a {address} -C 10 -S 20000 -V");
        pair(rig, &format!("{line} -s"), &format!("{line} -c -v"), 1).prints("rdma-ping-9:");
    };

    sideway => |rig| {
        let (program, address) = (tool("sideway/debug/sideway-transfer"), rig.setting.address);
        let [server, client] = ["server", "client"].map(|it| format!("{program} {it} {address}"));
        pair(rig, &server, &client, 300_000).complains("verified");
    };
}
