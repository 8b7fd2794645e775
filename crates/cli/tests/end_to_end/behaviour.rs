//! The C suite in `tests/behaviour`.

use std::time::Duration;

use crate::rig::{
    HOST, LINK_UDP, Rig, Setting, Start, TWO_HOSTS, TWO_HOSTS_IPV6, WITHOUT_DIRECT_COPIES,
    behaviour_suite,
};

fn passes(setting: Setting, options: &str) {
    let rig = Rig::new(setting);
    let suite = rig.run_cases(&behaviour_suite(), options).start();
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
fn link_udp() {
    passes(LINK_UDP, "");
}

#[test]
fn without_fast_paths() {
    for setting in [HOST, LINK_UDP] {
        let rig = Rig::new(setting);
        rig.install(behaviour_suite());
        let (wire, address) = (if setting.is_wire() { "--wire" } else { "" }, setting.address);
        let suite = format!("behaviour {wire} --gid-index 1 --address {address} */processes");
        let suite = rig.run(&format!("env SOFTVERBS_NO_FAST_PATHS=1 {suite}")).start();
        suite.finish_within(Duration::from_secs(900)).success().prints(" 0 failed");
    }
}

/// Only this topology has a responder that can be on another host.
#[test]
fn two_hosts() {
    passes(TWO_HOSTS, "*/processes");
}

#[test]
fn two_hosts_ipv6() {
    passes(TWO_HOSTS_IPV6, "*/processes");
}

#[test]
fn datagrams_over_ipv6() {
    passes(HOST.with_options("--device sv_lo=lo"), "--gid-index 2 unreliable.*");
}
