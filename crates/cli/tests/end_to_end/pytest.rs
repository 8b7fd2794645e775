//! The wheel's pytest plugin, on the suites in `tests/runners/pytest`.

use std::collections::BTreeMap;
use std::fs;

use rustix::process::Signal;

use crate::packages::install_wheel;
use crate::rig::{Finished, HOST, Rig, Start, repository, wait_until};

/// Each test that must not pass, with pytest's word for it and what its report must say.
const VERDICTS: [(&str, &str, &str); 32] = [
    ("test_child_leaks", "FAILED", "(leaked-cq) leaked cq 3"),
    ("test_child_has_another_finding", "FAILED", "[destroy-order]"),
    ("test_expected_finding_never_comes", "ERROR", "expected a finding of cq-size, but none"),
    ("test_misspelt_finding", "ERROR", "softverbs_ignore: \"leek\" is no finding"),
    ("test_skips_after_a_leak", "FAILED", "leaked cq 3"),
    ("test_known_leak", "XFAIL", ""),
    ("test_hung_child", "FAILED", "has no receive posted"),
    ("test_leaves_a_child_running", "ERROR", "leaked ctx"),
    ("test_leak_at_close", "FAILED", "still there at ibv_close_device"),
    ("test_never_closes", "ERROR", "leaked ctx"),
    ("test_leak_in_a_shared_context", "ERROR", "leaked pd"),
    ("test_fails_with_a_fault", "FAILED", "softverbs why"),
    ("test_misspelt_fault", "FAILED", "there is no such fault"),
    ("test_loss_without_packets", "FAILED", "--link udp"),
    ("test_lacks_a_fence[seed1]", "FAILED", "softverbs run --chaos=read-order --seed=1"),
    ("test_leak_under_chaos[seed1]", "FAILED", "leaked cq 3"),
    ("test_crash_under_chaos[seed1]", "FAILED", "pytest ended with signal 9"),
    ("test_skip_under_chaos[seed1]", "SKIPPED", ""),
    ("test_misspelt_chaos[seed1]", "FAILED", "invalid value 'lat'"),
    ("test_leaves_a_late_child", "ERROR", "leaked cq 3"),
    ("test_leaves_a_fork", "ERROR", "leaked ctx"),
    ("test_leak_that_a_fixture_closes", "ERROR", "leaked pd"),
    ("test_skip_test_after_a_misuse", "FAILED", "[destroy-order]"),
    ("test_raises_skip_test_after_a_misuse", "FAILED", "[destroy-order]"),
    ("test_expected_failure", "XFAIL", ""),
    ("test_leak_after_a_skipped_subtest", "ERROR", "leaked ctx"),
    ("test_uses_no_rdma", "FAILED", "--require-rdma fails the run"),
    ("test_skips_and_needs_no_rdma", "SKIPPED", ""),
    ("test_known_hang", "XFAIL", ""),
    ("test_options_in_a_list", "FAILED", "expected options in a string"),
    ("test_misspelt_seeds", "FAILED", "expected arguments such as seeds="),
    ("test_changing_id[first]", "FAILED", "the same in every process"),
];
const PASSES: usize = 30;

fn with_suite() -> Rig {
    let rig = Rig::new(HOST);
    // pyverbs is Debian's.
    install_wheel(&rig, "--system-site-packages", "pytest pytest-xdist");
    for example in ["leaked-cq", "busy-pd", "endless-rnr", "chaos/read-order"] {
        let source = repository().join(format!("examples/{example}.c"));
        rig.compile_file(&source, example.trim_start_matches("chaos/"), &["-g", "-libverbs"]);
    }
    for file in fs::read_dir(repository().join("tests/runners/pytest")).unwrap() {
        rig.install(file.unwrap().path());
    }
    rig
}

fn pytest(rig: &Rig, options: &str) -> Finished {
    rig.command(&format!("venv/bin/pytest -v -W error --strict-markers {options}")).finish()
}

/// The last verdict on each test, from lines such as `[gw0] [ 5%] PASSED a.py::b` or `a.py::b PASSED`.
fn verdicts(output: &str) -> BTreeMap<&str, &str> {
    // A report may quote the output of another pytest.
    let before_reports = output.split("\n__").next().unwrap();
    let progress = before_reports.lines().filter(|line| line.contains("%]"));
    let verdicts = progress.filter_map(|line| {
        let words = ["PASSED", "FAILED", "ERROR", "SKIPPED", "XFAIL"];
        let test = line.rsplit_once("::")?.1.split([' ', '@']).next()?;
        Some((test, line.split(' ').find(|word| words.contains(word))?))
    });
    verdicts.collect()
}

fn has_right_verdicts(options: &str) {
    let output = pytest(&with_suite(), &format!("--softverbs {options}")).exits_with(1).stdout;
    let mut seen = verdicts(&output);
    for (test, verdict, text) in VERDICTS {
        assert_eq!(seen.remove(test), Some(verdict), "{test}");
        let titles = [format!(" {test} _"), format!(".{test} _")];
        let report = output.split("\n__").find(|it| titles.iter().any(|title| it.contains(title)));
        let report = report.unwrap_or_default().split("short test summary").next().unwrap();
        assert!(report.contains(text), "the report of {test} lacks {text:?}");
    }
    assert!(seen.values().all(|it| *it == "PASSED") && seen.len() == PASSES, "{seen:#?}");
    assert!(!output.contains("outside any test"));
}

#[test]
fn each_test_gets_its_own_verdict() {
    has_right_verdicts("");
}

#[test]
fn each_test_gets_its_own_verdict_under_xdist() {
    has_right_verdicts("-n 2 --dist loadgroup");
}

#[test]
fn options_workers_and_the_session() {
    let rig = with_suite();
    let meeting = pytest(&rig, "--softverbs -n 2 --dist each two_workers.py");
    meeting.success().prints("2 passed");

    for workers in ["", "-n 1"] {
        let options = format!("--softverbs {workers} leaky_fixture.py");
        let ended = pytest(&rig, &options).exits_with(1).prints("1 passed");
        ended.prints("findings outside any test").prints("leaked ctx");
        pytest(&rig, &format!("{options} --softverbs-ignore 'Leak, '")).success();
    }
    let traced = pytest(&rig, "--softverbs --softverbs-backtrace -k test_child_leaks");
    traced.exits_with(1).prints("leaked-cq.c:7");
    pytest(&rig, "--softverbs --softverbs-ignore leek").exits_with(4).complains("is no finding");

    pytest(&rig, "--softverbs --setup-only -k test_expected_finding_never_comes").success();
    pytest(&rig, "--softverbs --log-file log -k 'test_logs or test_nearer'").success();
    let log = fs::read_to_string(rig.path("log")).unwrap();
    assert!(log.contains("first process") && log.contains("second process"), "{log}");
    let mut faulty = rig.command("venv/bin/pytest --softverbs suite_faults.py");
    faulty.env("SOFTVERBS_FAULTS", "port-down").finish().success().prints("2 passed");
    rig.command("venv/bin/python elsewhere.py").finish().success().prints("1 passed");

    // As on a machine with a NIC.
    let plain = pytest(&rig, "-k 'test_misspelt_fault or test_misspelt_chaos'");
    plain.success().prints("1 passed, 1 skipped");
}

#[test]
fn what_no_test_has_caused_fails_the_session() {
    let rig = with_suite();
    for (test, finding) in [
        ("test_set_up", "fixture wrong_set_up: ibv_dealloc_pd"),
        ("test_teardown", "fixture wrong_teardown: pid"),
        ("test_added_finalizer", "fixture at_the_end: pid"),
        ("test_server", "fixture never_stopped: pid"),
        ("TestLateProgram", "after outside_tests.py::TestLateProgram::test_starts_it: pid"),
    ] {
        let ended = pytest(&rig, &format!("--softverbs outside_tests.py::{test}"));
        let output = ended.exits_with(1).prints(finding).stdout;
        assert!(verdicts(&output).values().all(|it| *it == "PASSED"), "{output}");
    }
}

#[test]
fn signals() {
    let rig = with_suite();
    let interrupted = pytest(&rig, "--softverbs stopped.py::test_interrupted").exits_with(2);
    assert!(!interrupted.stdout.contains("leaked"), "{}", interrupted.stdout);

    let session = rig.command("venv/bin/pytest --softverbs stopped.py::test_terminated").start();
    wait_until("the test starts", || rig.path("started").exists());
    session.signal(Signal::TERM);
    wait_until("the test is told to end", || rig.path("terminated").exists());
}
