//! The checks of `--strict`, and the rule that each finding names. `examples` has their messages.

use std::fs;

use control::{ChaosKind, Rule};

use crate::findings::audit;
use crate::rig::{HOST, Host, Rig, Start, repository};

#[test]
fn each_rule_is_in_the_manual_with_an_example_that_breaks_it() {
    let read = |path: &str| fs::read_to_string(repository().join(path)).unwrap();
    let manual = read("docs/rules.md");
    let transcript =
        read("crates/cli/tests/end_to_end/snapshots/end_to_end__examples__on_the_local_link.snap");
    for &rule in Rule::ALL {
        let row = manual.lines().find(|line| line.starts_with(&format!("| [`{}`]", rule.id())));
        let example = row
            .unwrap_or_else(|| panic!("{rule} is missing"))
            .split_once("../examples/")
            .unwrap()
            .1;
        let example = example.split_once(".c)").unwrap().0;
        let is_broken = match example.strip_prefix("chaos/") {
            Some(name) => {
                ChaosKind::ALL.iter().any(|kind| (kind.name(), kind.rule()) == (name, rule))
            }
            None => transcript.split("\n\n").any(|it| {
                it.contains(&format!("{example}: exit")) && it.contains(&rule.to_string())
            }),
        };
        assert!(is_broken, "{example} does not break {rule}");
    }
}

#[test]
fn mistakes_are_found_and_their_correct_twins_are_not() {
    let rig = Rig::new(HOST);
    rig.compile("rules", &["-libverbs", "-lrdmacm"]);
    for (case, rules) in [
        ("destroys_ah_early", &["release-in-flight"][..]),
        ("uses_acknowledged_event", &["ack-once"]),
        ("destroys_again_much_later", &["use-after-destroy"]),
        ("shares_thread_domain", &["single-thread"]),
        ("takes_turns_in_thread_domain", &[]),
        ("reuses_buffer_after_reply", &[]),
        ("deregisters_at_shutdown", &[]),
    ] {
        let (ended, findings) = audit(&rig, "", &format!("rules {case}"));
        ended.success();
        assert_eq!(
            findings.iter().map(|it| it["rule"].as_str().unwrap()).collect::<Vec<_>>(),
            rules,
            "{case}"
        );
    }
}

#[test]
fn a_buffer_may_be_reused_once_the_peer_has_answered_in_any_way_and_no_sooner() {
    const SEEN: [&str; 14] = [
        "read",
        "spinning-recv",
        "epoll",
        "exit",
        "reset",
        "closed-stream",
        "own-receive",
        "numbered-call",
        "numbered-poll",
        "lock",
        "fcntl",
        "ioctl",
        "growing-file",
        "written-file",
    ];
    const BY_NAME: [&str; 4] = ["unlink", "new-file", "removed-file", "opened-file"];
    const UNSEEN: [&str; 5] = ["stdio", "stdin", "signal", "shared-memory", "own-thread"];
    const NO_ANSWERS: [&str; 3] = ["file", "stdio-file", "nothing"];

    let rig = Rig::new(HOST);
    rig.compile("answers", &["-libverbs", "-lpthread"]);
    let run = |options, way: &str| rig.run_on(Host::Client, options, &format!("answers {way}"));
    for way in SEEN.into_iter().chain(["reading-thread"]) {
        assert_eq!(run("--strict", way).finish().success().stderr, "", "{way}");
    }
    for way in
        SEEN.map(|way| format!("{way} early")).into_iter().chain(NO_ANSWERS.map(String::from))
    {
        run("--strict", &way).finish().exits_with(99).complains("[buffer-ownership]");
    }
    for way in BY_NAME {
        run("--strict", way).finish().success().complains("That is no finding");
        run("--strict", &format!("{way} early")).finish().exits_with(99);
    }
    for way in UNSEEN {
        run("--strict", way).finish().success().complains("That is no finding");
        run("--strict --fault late=1s", &format!("{way} early")).finish().exits_with(99);
    }
}

#[test]
fn a_receive_buffer_is_the_programs_again_once_its_region_or_its_queue_has_gone() {
    let rig = Rig::new(HOST);
    rig.compile("rules", &["-libverbs", "-lrdmacm"]);
    let run = |options, line| rig.run_on(Host::Client, options, line).finish().success();
    run("--strict --chaos=small-receives", "rules polls_after_deregistering");
    run("--strict", "valgrind -q --error-exitcode=1 rules reuses_buffer_after_reset");
}

#[test]
fn by_default_a_poll_writes_what_mlx5_writes_and_its_profile_has_its_limits() {
    let rig = Rig::new(HOST);
    rig.compile("rules", &["-libverbs", "-lrdmacm"]);
    rig.run("rules reads_undefined_fields").finish().success();
    rig.run("rules prints_limits").finish().prints("inline 1024, errno 0");
    rig.run_on(Host::Client, "--profile mlx5", "rules prints_limits")
        .finish()
        .prints("inline 828, errno 22");
}

#[test]
fn a_finding_can_be_ignored_by_its_rule_and_shows_where_its_request_was_posted() {
    let rig = Rig::new(HOST);
    for (example, rule) in
        [("reused-buffer", "buffer-ownership"), ("write-past-the-end", "remote-key")]
    {
        let source = repository().join(format!("examples/{example}.c"));
        rig.compile_file(&source, example, &["-g", "-libverbs"]);
        let line = 1 + fs::read_to_string(source)
            .unwrap()
            .lines()
            .position(|it| it.contains("post("))
            .unwrap();
        let (ended, _) = audit(&rig, "--strict --backtrace --ignore cq-size", example);
        ended
            .exits_with(99)
            .complains(&format!("[{rule}]\n    at "))
            .complains(&format!("{example}.c:{line})"));
        audit(&rig, &format!("--strict --ignore {rule}"), example).0.success();
    }
}

#[test]
fn a_sanitizer_names_the_line_that_reads_a_receive_too_early() {
    let rig = Rig::new(HOST);
    let source = fs::read_to_string(repository().join("examples/chaos/small-receives.c")).unwrap();
    let line = 1 + source.lines().position(|it| it.contains("CHECK(")).unwrap();
    for (option, tool, report) in [
        (
            "-fsanitize=address",
            "env ASAN_OPTIONS=verify_asan_link_order=0:detect_leaks=0",
            "use-after-poison",
        ),
        ("-gdwarf-4", "valgrind -q --error-exitcode=1 --fair-sched=yes", "Invalid read of size 1"),
    ] {
        crate::chaos::install(&rig, "small-receives", &["-g", option]);
        let run =
            |line: &str| rig.run_on(Host::Client, "--strict", &format!("{tool} {line}")).finish();
        run("small-receives fixed").success();
        run("small-receives")
            .exits_with(1)
            .complains(report)
            .complains(&format!("small-receives.c:{line}"));
    }
}

#[test]
fn a_timeout_names_a_path_mtu_that_is_too_large() {
    let rig = Rig::new(HOST);
    rig.compile("rules", &["-libverbs", "-lrdmacm"]);
    let ended =
        rig.run_on(Host::Client, "--timeout 3", "rules retries_long_packet_for_ever").finish();
    ended.exits_with(124).complains("above the port's active_mtu of 1024 bytes [path-mtu]");
}
