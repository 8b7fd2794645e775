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

use serde_json::Value;

use crate::rig::{Finished, Host, Rig, Start};

/// Runs a program, and then writes its run's counters to `report`.
fn counted(line: &str, report: &str) -> String {
    format!(r#"sh -c '"$@" && softverbs stat --json >{report}' sh {line}"#)
}

fn bytes_of_each_port(rig: &Rig, report: &str) -> Vec<u64> {
    let ports: Vec<Value> = serde_json::from_slice(&fs::read(rig.path(report)).unwrap()).unwrap();
    let count = |port: &Value, key| port[key].as_u64().unwrap();
    ports.iter().map(|port| count(port, "send_bytes") + count(port, "recv_bytes")).collect()
}

/// Shows that the program has not found another way, such as TCP. A READ or WRITE counts only on
/// the host that has posted it.
#[track_caller]
fn check_moved(rig: &Rig, reports: &[&str], least_bytes: u64) {
    let moved: u64 = reports.iter().flat_map(|report| bytes_of_each_port(rig, report)).sum();
    assert!(moved >= least_bytes, "only {moved} of {least_bytes} bytes went through softverbs");
}

/// Like [`Rig::pair`], for programs that move at least so much.
#[track_caller]
fn pair(rig: &Rig, server: &str, client: &str, least_bytes: u64) -> Finished {
    let client = rig.pair(&counted(server, "servers"), &counted(client, "clients"));
    check_moved(rig, &["servers", "clients"], least_bytes);
    client
}

/// For a server that is still running.
#[track_caller]
fn client(rig: &Rig, line: &str, least_bytes: u64) -> Finished {
    let client = rig.run(&counted(line, "clients")).finish().success();
    rig.command_on(Host::Server, &counted("true", "servers")).finish().success();
    check_moved(rig, &["servers", "clients"], least_bytes);
    client
}
