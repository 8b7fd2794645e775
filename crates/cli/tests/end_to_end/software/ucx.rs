//! Debian's UCX and conda-forge's.

use super::{beside, client, pair};
use crate::rig::{Rig, Start, tool};

const ITERATIONS: u64 = 100;

fn on(transport: &str, folder: &str) -> String {
    format!(
        "env UCX_TLS={transport},ud_verbs UCX_NET_DEVICES=sv_eth0:1 UCX_FENCE_MODE=ep_based {folder}"
    )
}

fn perftest(rig: &Rig, transport: &str, folder: &str) {
    let (program, server) =
        (format!("{}/ucx_perftest", on(transport, folder)), rig.setting.address);
    for (test, size) in [
        ("tag_bw", 100_000),
        ("ucp_am_lat", 2000),
        ("ucp_put_bw", 20_000),
        ("ucp_get", 2000),
        ("ucp_fadd", 8),
        ("ucp_cswap", 8),
    ] {
        let line = format!("{program} {server} -t {test} -s {size} -n {ITERATIONS} -w 1");
        pair(rig, &program, &line, size * ITERATIONS).prints("Final:");
    }
}

/// It connects through librdmacm, and `-q` checks the data.
fn io_demo(rig: &Rig, folder: &str) {
    let program = format!(
        "env UCX_SOCKADDR_TLS_PRIORITY=rdmacm {}/io_demo -q -d 65536:65536",
        on("rc_verbs", folder)
    );
    let line = format!("{program} -o read,write -i {ITERATIONS} -c 1 {}", rig.setting.address);
    client(rig, &program, &line, 65536 * ITERATIONS).prints("Client exit with status 'OK'");
}

/// The other tests here have the setting that the message names.
fn bad_fence(rig: &Rig) {
    let program = format!("env UCX_TLS=rc_verbs,ud_verbs {}/ucx_perftest", condas());
    let line = format!("{program} {} -t ucp_put_bw -s 20000 -n 100 -w 1", rig.setting.address);
    beside(rig, &program, &line).start().wait_for_output("set UCX_FENCE_MODE=ep_based");
}

fn condas() -> String {
    tool("openmpi/bin")
}

on_one_host_and_two! {
    debians_over_rc => |rig| perftest(rig, "rc_verbs", "/usr/bin");
    debians_over_ud => |rig| perftest(rig, "ud_verbs", "/usr/bin");
    debians_io_demo => |rig| io_demo(rig, "/usr/bin");
    condas_over_rc => |rig| perftest(rig, "rc_verbs", &condas());
    condas_over_ud => |rig| perftest(rig, "ud_verbs", &condas());
    condas_bad_fence_is_explained => bad_fence;
    condas_io_demo => |rig| io_demo(rig, &condas());
}
