//! Old kernels and sandboxes, whose gaps cost speed or hardening but never the run.

use std::process::Stdio;
use std::time::Duration;

use crate::control_plane::kill_brokers;
use crate::rig::{
    CONTAINER, HOST, Host, LINK_UDP, LINUX_4_18, Rig, SANDBOX, Setting, Start, TWO_HOSTS,
    TWO_HOSTS_IPV6, WITHOUT_NETLINK, admin_cases, behaviour_suite,
};

fn rping(rig: &Rig) -> String {
    format!("rping -a {} -C 50 -S 20000 -V", rig.setting.server_address())
}

fn rping_on_each_link(kernel: Setting) {
    for link in [HOST, LINK_UDP, TWO_HOSTS, TWO_HOSTS_IPV6] {
        let rig = Rig::new(link.on_kernel_of(kernel));
        let rping = rping(&rig);
        rig.pair(&format!("{rping} -s"), &format!("{rping} -c -v")).prints("rdma-ping-49:");
    }
}

#[test]
fn rping_on_linux_4_18() {
    rping_on_each_link(LINUX_4_18);
}

#[test]
fn rping_in_a_sandbox() {
    rping_on_each_link(SANDBOX);
}

#[test]
fn rping_without_netlink() {
    rping_on_each_link(WITHOUT_NETLINK);
}

#[test]
fn rping_under_gvisor() {
    let rig = Rig::new(HOST);
    rig.compile("announce-listen", &["-shared", "-fPIC", "-ldl"]);
    // The sandbox has a network of its own, and one broker serves all four rounds.
    let script = r#"for link in auto udp; do for address in 127.0.0.1 ::1; do
            rping="softverbs run --link $link -- rping -a $address -C 20 -S 20000 -V"
            rm -f said; LD_PRELOAD=$PWD/announce-listen $rping -s >said 2>&1 & server=$!
            until grep -qs listening said; do sleep 0.05; done
            $rping -c -v | grep -c rdma-ping; wait $server
        done; done"#;
    let gvisor = "runsc --root runsc --ignore-cgroups --network=none do softverbs run -- sh -ec";
    assert_eq!(rig.privileged(gvisor).arg(script).finish().success().stdout, "20\n".repeat(4));
}

fn passes(setting: Setting, cases: &str) {
    let rig = Rig::new(setting);
    let suite = rig.run_cases(&behaviour_suite(), cases).start();
    suite.finish_within(Duration::from_secs(900)).success().prints(" 0 failed");
}

#[test]
fn the_behaviour_suite_on_linux_4_18() {
    passes(LINUX_4_18, "");
}

#[test]
fn the_behaviour_suite_in_a_container() {
    passes(CONTAINER, "");
}

#[test]
fn relayed_packets_reach_each_kind_of_qp_and_group() {
    let cases = "data.*/processes unreliable.*/processes cm_multicast.*/processes";
    for link in [TWO_HOSTS, TWO_HOSTS_IPV6] {
        passes(link.on_kernel_of(SANDBOX), cases);
    }
}

#[test]
fn the_next_broker_goes_on_relaying() {
    let rig = Rig::new(TWO_HOSTS.on_kernel_of(SANDBOX));
    let rping = rping(&rig);
    let server = rig.serve_on(Host::Server, "", &format!("{rping} -s"));
    kill_brokers(&rig);
    rig.run(&format!("{rping} -c -v")).finish().success().prints("rdma-ping-49:");
    server.finish().success();
}

/// Only the broker is denied the groups, since the cases need `ip` to work.
#[test]
fn interfaces_are_followed_without_announcements() {
    let rig = Rig::new(SANDBOX);
    let keep_broker = "withhold netlink-groups softverbs run -- sh -c 'echo started; cat'";
    let mut keeper = rig.privileged(keep_broker).start_with_input(Stdio::piped());
    keeper.wait_for_output("started");
    rig.install(admin_cases());
    rig.privileged("softverbs run -- admin-cases").finish().success().prints(" 0 failed");
}

#[test]
fn a_timeout_ends_the_whole_run_without_pidfds() {
    let rig = Rig::new(LINUX_4_18);
    // The server is an orphan, so only the broker knows of it.
    let script = "sh -c '(rping -s &); sleep 1000; true'";
    rig.run_on(Host::Client, "--timeout 3", script).finish().exits_with(124);
    let is_left = |line: &str| rig.processes().iter().any(|(_, it)| it == line);
    assert!(!is_left("sleep 1000") && !is_left("rping -s"));
}

#[test]
fn doctor_names_what_is_missing() {
    let report = |setting| Rig::new(setting).command("softverbs doctor").finish().success().stdout;
    let old =
        ["pidfd_open", "close_range", "F_SEAL_FUTURE_WRITE", "MADV_POPULATE_WRITE", "UDP_GRO"];
    let sandboxed = ["membarrier", "netlink groups", "UDP_SEGMENT", "SO_ATTACH_REUSEPORT_CBPF"];
    let [on_4_18, in_sandbox] = [LINUX_4_18, SANDBOX].map(report);
    let names = |report: &str, feature| report.contains(&format!("{feature} is missing, so "));
    for feature in old {
        assert!(names(&on_4_18, feature), "{feature}");
    }
    for feature in sandboxed {
        assert!(names(&in_sandbox, feature) && !names(&on_4_18, feature), "{feature}");
    }
}
