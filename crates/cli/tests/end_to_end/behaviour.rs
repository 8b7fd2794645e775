//! The C suite in `tests/behaviour`.

use std::time::Duration;

use crate::rig::{HOST, Rig, Setting, Start, WITHOUT_DIRECT_COPIES, behaviour_suite};

fn passes(setting: Setting, options: &str) {
    let rig = Rig::new(setting);
    rig.install(behaviour_suite());
    let suite = rig.run(&format!("behaviour --address {} {options}", setting.address)).start();
    suite.finish_within(Duration::from_secs(900)).success().prints(" 0 failed");
}

#[test]
fn with_direct_copies() {
    passes(HOST, "");
}

#[test]
fn without_direct_copies() {
    passes(WITHOUT_DIRECT_COPIES, "");
}

#[test]
fn datagrams_over_ipv6() {
    passes(HOST, "--device sv_lo --gid-index 2 unreliable.*");
}
