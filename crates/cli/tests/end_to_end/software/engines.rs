//! libfabric, and storage and inference engines.

use super::{COUNT, bytes_of_each_port, check_moved, client, pair};
use crate::rig::{CONTAINER, HOST, Rig, Start, TWO_NODES, repository, tool};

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

/// `fault` comes in the middle of the transfers.
fn mooncake(rig: &Rig, fault: &str) {
    rig.install(repository().join("tests/programs/mooncake_transfer.py"));
    let program = format!("{} mooncake_transfer.py", tool("python/bin/python"));
    let line = format!(
        "until grep -q '^at ' server; do sleep 0.1; done
         {program} {} $(sed -n 's/^at //p' server) {fault}",
        rig.setting.client_address()
    );
    client(rig, &format!("{program} {}", rig.setting.address), &line, 2 << 20).prints("verified");
}

fn nixl(options: &str, start_target: &str, least_bytes: u64) {
    let rig = Rig::new(HOST);
    rig.install(repository().join("tests/programs/nixl_transfer.py"));
    let program = format!("{} nixl_transfer.py", tool("python/bin/python"));
    let script = format!(
        "{start_target} {program} target >target & until grep -qs ready target; do sleep 0.1; done
         {program} initiator && {COUNT}; status=$?; kill $!; exit $status"
    );
    rig.cluster(options, &script).finish().success().prints("verified");
    check_moved(&rig, least_bytes);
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
    let rig = Rig::new(TWO_NODES.with_options("--nodes 2 --nics 2"));
    mooncake(&rig, "port-down,node=node1,device=sv_eth1");
    let [surviving, failed, ..] = bytes_of_each_port(&rig)[..] else { panic!() };
    assert!(failed > 0 && surviving > 20 << 20, "{surviving} and {failed} bytes");
}

on_one_host_and_two! {
    libfabric_msg => |rig| fi_pingpong(rig, "msg", 65536);
    libfabric_rdm => |rig| fi_pingpong(rig, "rdm", 65536);
    libfabric_dgram => |rig| fi_pingpong(rig, "dgram", 512);
    fio_write => |rig| fio(rig, "write");
    fio_read => |rig| fio(rig, "read");
    fio_send => |rig| fio(rig, "send");
    mooncake_writes_and_reads => |rig| mooncake(rig, "");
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
