//! What a process may do around the libraries. The C cases are in `tests/behaviour/abuse`.

use std::time::Duration;

use crate::rig::{HOST, LINK_UDP, Rig, Start, abuse_cases};

#[test]
fn signals_and_descriptors_are_the_programs_own() {
    for rig in [HOST, LINK_UDP].map(Rig::new) {
        let cases = rig.run_cases(&abuse_cases(), "signals.* descriptors.*").finish();
        cases.success().prints(" 0 failed").complains("is in use by softverbs");
    }
}

#[test]
fn waits_end_as_they_would_without_our_shortcuts() {
    let rig = Rig::new(HOST);
    rig.run_cases(&abuse_cases(), "long_waits.*").finish().success().prints("2 cases, 0 failed");
}

/// Choosing a pid and holding up the kernel's page faults both need root.
#[test]
fn a_late_copy_reaches_nobody_elses_memory() {
    let rig = Rig::new(HOST);
    rig.install(abuse_cases());
    let line = "unshare --pid --fork --mount-proc softverbs run -- abuse-cases late_copies.*";
    rig.privileged(line).finish().success().prints("3 cases, 0 failed");
}

#[test]
fn nothing_lands_after_dereg_where_there_is_no_proc() {
    let rig = Rig::new(HOST);
    rig.install(abuse_cases());
    let line = "softverbs run -- abuse-cases chroot.*";
    rig.privileged(line).finish().success().prints(" 0 failed");
}

#[test]
fn a_librarys_constructor_can_use_rdma() {
    for rig in [HOST, LINK_UDP].map(Rig::new) {
        rig.compile("loads-plugin", &["-DPLUGIN", "-shared", "-fPIC", "-libverbs", "-lrdmacm"]);
        std::fs::rename(rig.path("loads-plugin"), rig.path("plugin.so")).unwrap();
        rig.compile("loads-plugin", &["-ldl"]);
        let loader = rig.run("loads-plugin ./plugin.so").start();
        loader.finish_within(Duration::from_secs(30)).success();
    }
}

#[test]
fn any_thread_can_free_registered_memory_after_dlopen() {
    let rig = Rig::new(HOST);
    rig.compile("frees-after-loading", &["-ldl", "-pthread"]);
    let script = r#"path=${LD_PRELOAD%%:*}; unset LD_PRELOAD; exec frees-after-loading "$path""#;
    rig.run_script(script).start().finish_within(Duration::from_secs(30)).success();
}

#[test]
fn a_process_ends_with_its_last_thread() {
    let rig = Rig::new(HOST);
    rig.compile("last-thread", &["-libverbs", "-pthread"]);
    for line in ["last-thread", "last-thread opened-by-another"] {
        let ended = rig.run(line).start().finish_within(Duration::from_secs(30)).success();
        assert_eq!(ended.stdout, "worked\nclosed: 0\n");
    }
}

#[test]
fn a_successor_is_not_taken_for_what_came_before() {
    // Each has a broker of its own, so that the slots are given out in a known order.
    for cases in ["successors.send_*", "successors.stopped_*"] {
        Rig::new(HOST)
            .run_cases(&abuse_cases(), cases)
            .finish()
            .success()
            .prints("1 cases, 0 failed");
    }
}
