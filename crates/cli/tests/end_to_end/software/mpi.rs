//! Open MPI over UCX, started by `mpirun`.

use super::{check_moved, counted};
use crate::rig::{HOST, Host, Rig, Setting, Start, TWO_HOSTS, tool};

/// Each rank sends more than this.
const LEAST_BYTES: u64 = 1 << 20;

fn four_ranks(setting: Setting, hosts: &str) {
    let (rig, prefix) = (Rig::new(setting), tool("openmpi"));
    let [include, lib, rpath] = [
        format!("-I{prefix}/include"),
        format!("-L{prefix}/lib"),
        format!("-Wl,-rpath,{prefix}/lib"),
    ];
    rig.compile("mpi-checks", &[&include, &lib, &rpath, "-lmpi"]);

    // These stand for ssh and its server, which pass on no environment either.
    let script =
        r#"mkfifo commands; printf '#!/bin/sh\nshift; echo "$*" >commands' >agent; chmod +x agent"#;
    rig.command("sh -ec").arg(script).finish().success();
    let mut server = rig.command_with_name(Host::Server, "other", "sh commands");
    let _server = server.env("HOME", rig.path("")).start();

    let rank = counted("mpi-checks", "counters-$OMPI_COMM_WORLD_RANK");
    let line = format!(
        "{prefix}/bin/mpirun --allow-run-as-root -n 4 --host {hosts} --bind-to none \
         --prtemca plm_ssh_agent {} --mca pml ucx --mca osc ucx --mca btl self \
         -x UCX_TLS=rc_verbs,ud_verbs,self -x UCX_NET_DEVICES=sv_eth0:1 -x UCX_FENCE_MODE=weak \
         softverbs run -- {rank}",
        rig.path("agent").display()
    );
    let report = rig.command(&line).env("HOME", rig.path("")).finish().success().stdout;
    assert_eq!(report.matches("verified on ").count(), 4);
    assert_eq!(
        report.matches("verified on other").count(),
        if hosts.contains(',') { 2 } else { 0 }
    );
    (0..4).for_each(|rank| check_moved(&rig, &[&format!("counters-{rank}")], LEAST_BYTES));
}

#[test]
fn on_one_host() {
    four_ranks(HOST, "localhost:4");
}

#[test]
fn on_two_hosts() {
    four_ranks(TWO_HOSTS, "localhost:2,10.99.0.1:2");
}
