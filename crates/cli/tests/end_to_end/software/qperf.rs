//! qperf, each of whose tests takes a second.

use super::client;
use crate::rig::{HOST, LINK_UDP, Rig};

const RC_TESTS: &str = "rc_bi_bw rc_bw rc_lat rc_rdma_read_bw rc_rdma_read_lat rc_rdma_write_bw
                        rc_rdma_write_lat rc_rdma_write_poll_lat rc_compare_swap_mr
                        rc_fetch_add_mr ver_rc_compare_swap ver_rc_fetch_add";
/// These address their peer by LID, which RoCE does not have.
const OTHER_TESTS: &str = "uc_bi_bw uc_bw uc_lat uc_rdma_write_bw uc_rdma_write_lat
                           uc_rdma_write_poll_lat ud_bi_bw ud_bw ud_lat";

fn qperf(rig: &Rig, options: &str, tests: &str) {
    let line = format!("qperf {} {options} -t 1 {}", rig.setting.address, tests.replace('\n', ""));
    client(rig, "qperf", &line, 1 << 20).measured(tests);
}

on_one_host_and_two! {
    through_cm => |rig| qperf(rig, "-cm1", RC_TESTS);
}

#[test]
fn over_packets_on_one_host() {
    qperf(&Rig::new(LINK_UDP), "-cm1", "rc_bi_bw ver_rc_fetch_add");
}

#[test]
fn by_lid() {
    let rig = Rig::new(HOST.with_options("--profile infiniband"));
    qperf(&rig, "", &format!("{RC_TESTS} {OTHER_TESTS}"));
}
