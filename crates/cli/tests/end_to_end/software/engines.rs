//! libfabric, and storage and inference engines.

use super::{client, pair};
use crate::rig::{CONTAINER, HOST, Host, Rig, Start, repository, tool};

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

fn nixl(rig: &Rig) {
    rig.install(repository().join("tests/programs/nixl_transfer.py"));
    let program = format!("{} nixl_transfer.py", tool("python/bin/python"));
    let line = format!("softverbs run -- {program} target");
    // On one host UCX shares a transfer between our device and its own direct copies.
    let (mut target, least_bytes) = match rig.setting.is_wire() {
        true => (rig.command_with_name(Host::Server, "other", &line).start(), 2 << 20),
        false => (rig.command(&line).start(), 1 << 18),
    };
    target.wait_for_output("ready");
    client(rig, &format!("{program} initiator"), least_bytes).prints("verified");
}

on_one_host_and_two! {
    libfabric_msg => |rig| fi_pingpong(rig, "msg", 65536);
    libfabric_rdm => |rig| fi_pingpong(rig, "rdm", 65536);
    libfabric_dgram => |rig| fi_pingpong(rig, "dgram", 512);
    fio_write => |rig| fio(rig, "write");
    fio_read => |rig| fio(rig, "read");
    fio_send => |rig| fio(rig, "send");
    mooncake_writes_and_reads => mooncake;
    nixl_writes_and_reads => nixl;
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
