//! NCCL's InfiniBand transport, which works on host memory with no GPU.

use std::fs;
use std::process::Command;

use super::{COUNT, check_moved};
use crate::rig::{HOST, Rig, Start, tool};

/// What the ranks' 600 rounds add up to, each way.
const BYTES: u64 = 35_149_332;

fn library() -> String {
    let lib = tool("python/lib");
    let python = fs::read_dir(lib).unwrap().next().unwrap().unwrap().file_name();
    tool(&format!("python/lib/{}/site-packages/nvidia/nccl/lib/libnccl.so.2", python.display()))
}

/// `second` starts the second rank, and `device` is a position in the list of devices.
fn exchange(options: &str, variables: &str, second: &str, device: u8) -> String {
    let (rig, library) = (Rig::new(HOST), library());
    rig.compile("nccl-transport", &["-O2", "-ldl"]);
    let symbols = Command::new("nm").arg(&library).output().unwrap().stdout;
    let symbols = String::from_utf8(symbols).unwrap();
    let offset = symbols.lines().find_map(|line| line.strip_suffix(" d ncclNetIb")).unwrap();
    let rank = |rank| format!("env {variables} nccl-transport {library} {offset} {rank} {device}");
    let script = format!("set -e; {second} {} & {}; wait $!; {COUNT}", rank(1), rank(0));
    // NCCL never closes its devices.
    let options = format!("{options} --strict --ignore leak:ctx");
    let ended = rig.cluster(&options, &script).finish().success();
    check_moved(&rig, 2 * BYTES);
    let received = |rank| format!("rank {rank} has received {BYTES} bytes");
    ended.prints(&received(0)).prints(&received(1)).stdout
}

#[test]
fn between_two_nodes() {
    let output = exchange("--nodes 2 --nics 2", "", "softverbs on node2", 1);
    assert!(output.contains("sv_eth1 has 100000 Mb/s and memory kinds 1"), "only host memory");
}

#[test]
fn on_one_host_with_several_qps_and_mlx5s_gids() {
    let variables = "NCCL_IB_QPS_PER_CONNECTION=2 NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=NET";
    assert!(exchange("--nodes 1 --profile mlx5", variables, "", 0).contains(" GID 3 "));
}

#[test]
fn by_lid() {
    let output = exchange("--nodes 1 --profile infiniband", "NCCL_DEBUG=INFO", "", 0);
    assert!(output.contains("Using [0]sv_eth0:1/IB"));
}
