//! libfabric, and storage and inference engines.

use super::{bytes_of_each_port, check_moved, client, counted, pair};
use crate::rig::{CONTAINER, HOST, Rig, Start, repository, tool};

fn fi_pingpong(rig: &Rig, endpoint: &str, size: u64) {
    let line = format!("fi_pingpong -p verbs -e {endpoint} -c -I 50 -S {size}");
    pair(rig, &line, &format!("{line} {}", rig.setting.address), 50 * size).prints("=50");
}

fn fio(rig: &Rig, verb: &str) {
    let line = "fio --name=job --ioengine=rdma --port=8998 --bs=64k --size=4m --thread";
    let server = format!("{line} --rw=read --iodepth=16");
    let client = format!("{line} --rw=write --verb={verb} --hostname={}", rig.setting.address);
    pair(rig, &server, &client, 4 << 20).prints("err= 0").prints("io=4096KiB");
}

fn mooncake(rig: &Rig) {
    rig.install(repository().join("tests/programs/mooncake_transfer.py"));
    let (program, server) =
        (format!("{} mooncake_transfer.py", tool("python/bin/python")), rig.setting.address);
    let mut target = rig.serve(&format!("{program} {server}"));
    target.wait_for_output("at ");
    let place = target.stdout().split_once("at ").unwrap().1.to_owned();
    client(rig, &format!("{program} {} {place}", rig.setting.client_address()), 2 << 20)
        .prints("verified");
}

fn nixl(options: &str, start_target: &str, least_bytes: u64) {
    let rig = Rig::new(HOST);
    rig.install(repository().join("tests/programs/nixl_transfer.py"));
    let program = format!("{} nixl_transfer.py", tool("python/bin/python"));
    let script = format!(
        "{start_target} {program} target >target & until grep -qs ready target; do sleep 0.1; done
         {}; status=$?; kill $!; exit $status",
        counted(&format!("{program} initiator"), "counters")
    );
    rig.cluster(options, &script).finish().success().prints("verified");
    check_moved(&rig, &["counters"], least_bytes);
}

#[test]
fn nixl_writes_and_reads_on_one_host() {
    // UCX shares a transfer between our device and its own direct copies.
    nixl("", "", 1 << 18);
}

#[test]
fn nixl_writes_and_reads_between_nodes() {
    nixl("--nodes 2", "softverbs on node2", 2 << 20);
}

#[test]
fn mooncake_carries_on_when_one_of_two_nics_goes_down() {
    let rig = Rig::new(HOST);
    rig.install(repository().join("tests/programs/mooncake_transfer.py"));
    let program = format!("{} mooncake_transfer.py", tool("python/bin/python"));
    let script = format!(
        "ssh node2 {program} 10.77.0.2 >target & until grep -qs 'at ' target; do sleep 0.1; done
         {program} 10.77.0.1 $(sed -n 's/.*at //p' target) port-down,node=node1,device=sv_eth1 &&
             softverbs stat --json >counters"
    );
    rig.cluster("--nodes 2 --nics 2", &script).finish().success().prints("verified");
    let [surviving, failed, ..] = bytes_of_each_port(&rig, "counters")[..] else { panic!() };
    assert!(failed > 0 && surviving > 20 << 20, "{surviving} and {failed} bytes");
}

on_one_host_and_two! {
    libfabric_msg => |rig| fi_pingpong(rig, "msg", 65536);
    libfabric_rdm => |rig| fi_pingpong(rig, "rdm", 65536);
    libfabric_dgram => |rig| fi_pingpong(rig, "dgram", 512);
    fio_write => |rig| fio(rig, "write");
    fio_read => |rig| fio(rig, "read");
    fio_send => |rig| fio(rig, "send");
    mooncake_writes_and_reads => mooncake;
}

#[test]
fn libfabric_probes_interfaces_without_a_complaint_from_us() {
    let rig = Rig::new(HOST);
    // No device has this address, as none has that of a container's veth.
    rig.privileged("ip address add fe80::7/64 dev switch0 nodad").finish().success();
    assert_eq!(rig.run("fi_info -p verbs").finish().success().stderr, "");
}

#[test]
fn libfabric_with_only_loopback() {
    let line = "fi_pingpong -p verbs -e msg -c -I 50 -S 4096";
    Rig::new(CONTAINER).pair(line, &format!("{line} 127.0.0.1")).prints("=50");
}
