//! The software that people reach RDMA through, unmodified. `docs/compatibility.md` lists it.

mod debuggers;
mod engines;
mod mpi;
mod nccl;
mod newer_tools;
mod pyverbs;
mod qperf;
mod tools;
mod ucx;

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::rig::{Finished, Rig, Start};

/// Writes the run's counters.
const COUNT: &str = "softverbs stat --json >counters";

fn bytes_of_each_port(rig: &Rig) -> Vec<u64> {
    let ports: Vec<Value> =
        serde_json::from_slice(&fs::read(rig.path("counters")).unwrap()).unwrap();
    let count = |port: &Value, key| port[key].as_u64().unwrap();
    ports.iter().map(|port| count(port, "send_bytes") + count(port, "recv_bytes")).collect()
}

/// Shows that the program has not found another way, such as TCP.
#[track_caller]
fn check_moved(rig: &Rig, least_bytes: u64) {
    let moved: u64 = bytes_of_each_port(rig).iter().sum();
    assert!(moved >= least_bytes, "only {moved} of {least_bytes} bytes went through softverbs");
}

/// One run, in which `script` follows once `server` listens. That is its job, and writes to `server`.
fn beside(rig: &Rig, server: &str, script: &str) -> Command {
    let shim = rig.listening_shim();
    let start = format!("env LD_PRELOAD={}:$LD_PRELOAD {server}", shim.display());
    let script = format!(
        ": >server; trap 'cat server >&2' EXIT
         {} {start} >>server 2>&1 &
         until grep -qF '[listening]' server; do kill -0 $! || exit; sleep 0.01; done
         {script}",
        if rig.setting.has_nodes() { "softverbs on node2" } else { "" }
    );
    rig.run_script(&script)
}

/// Runs a server and its client, which must both succeed, and move at least so much.
#[track_caller]
fn pair(rig: &Rig, server: &str, client: &str, least_bytes: u64) -> Finished {
    let ended = beside(rig, server, &format!("{client} && wait $! && {COUNT}")).finish().success();
    check_moved(rig, least_bytes);
    ended
}

/// The same for a server that never ends by itself.
#[track_caller]
fn client(rig: &Rig, server: &str, client: &str, least_bytes: u64) -> Finished {
    let ended = beside(rig, server, &format!("{client} && {COUNT} && kill $!")).finish().success();
    check_moved(rig, least_bytes);
    ended
}
