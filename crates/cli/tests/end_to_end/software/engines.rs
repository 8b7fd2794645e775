//! libfabric, and storage and inference engines.

use super::{client, pair};
use crate::rig::{CONTAINER, Rig, repository, tool};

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
fn libfabric_with_only_loopback() {
    let line = "fi_pingpong -p verbs -e msg -c -I 50 -S 4096";
    Rig::new(CONTAINER).pair(line, &format!("{line} 127.0.0.1")).prints("=50");
}
