//! rdma-core's own suite, as Debian installs it.

use crate::rig::{HOST, LINK_UDP, Rig, Setting, Start};

/// What the names of the tests that may skip contain. rxe passes none of them.
const MAY_SKIP: [&str; 8] = [
    "DmaBuf",
    "test_flow.",
    "test_rss_traffic.",
    "_raw_qp",
    "test_tag_matching.",
    "SharedDMTest",
    "SharedPDTestCase",
    "_huge_",
];

fn passes(setting: Setting) {
    let rig = Rig::new(setting);
    let unpack = "cp -r /usr/share/doc/rdma-core/tests .; cd tests; gunzip *.gz
                  rm test_mlx5_* test_efa* test_cuda*";
    rig.command("sh -ec").arg(unpack).finish().success();
    let mut suite = rig.run("/usr/bin/python3 -W ignore run_tests.py -v --dev sv_eth0 --gid 1");
    let report = suite.current_dir(rig.path("tests")).finish().success();
    let report = report.complains("Ran 170 tests").stderr;
    let skipped: Vec<_> =
        report.split(" (tests.").filter(|it| it.contains("... skipped")).collect();
    assert!((1..=30).contains(&skipped.len()));
    for test in skipped.iter().map(|text| text.split(')').next().unwrap()) {
        assert!(MAY_SKIP.iter().any(|part| test.contains(part)), "{test} was skipped");
    }
}

#[test]
fn over_shared_memory() {
    passes(HOST);
}

#[test]
fn over_packets() {
    passes(LINK_UDP);
}
