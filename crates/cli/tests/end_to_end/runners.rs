//! `run --expect`, and the manual's line for each test runner on the projects in `tests/runners`.

use std::fs;
use std::path::Path;

use crate::rig::{Finished, HOST, Rig, Start, repository, tool};

fn with_examples() -> Rig {
    let rig = Rig::new(HOST);
    for name in ["leaked-cq", "busy-pd"] {
        rig.compile_file(&repository().join(format!("examples/{name}.c")), name, &["-libverbs"]);
    }
    rig
}

#[test]
fn an_expected_finding_is_accepted_and_must_come() {
    let rig = with_examples();
    let unmet = "expected a finding of leak:cq";
    for (line, code, complaint) in [
        ("softverbs run --strict --expect 'Leak : CQ,' leaked-cq", 0, ""),
        ("softverbs run --expect leak:cq true", 99, unmet),
        ("softverbs run --expect leak:cq false", 1, ""),
        ("softverbs run --strict --expect leak:cq sh -c 'leaked-cq; busy-pd'", 99, "misuse: 1"),
        ("softverbs run --expect leek true", 2, "expected one of"),
        ("env SOFTVERBS_EXPECT=leak:cq softverbs run --strict leaked-cq", 0, ""),
        ("env SOFTVERBS_EXPECT=leak:cq softverbs run --strict true", 99, unmet),
        ("env SOFTVERBS_EXPECT=leak softverbs run sh -c 'leaked-cq; softverbs run true'", 0, ""),
        ("env SOFTVERBS_EXPECT=leek softverbs run true", 125, "SOFTVERBS_EXPECT"),
        ("softverbs run --strict sh -c 'softverbs expect leak:cq && leaked-cq'", 0, ""),
        ("softverbs run --strict sh -c 'leaked-cq; softverbs expect leak:cq'", 99, "leak: 1"),
        ("softverbs run --strict softverbs run softverbs expect leak:cq", 99, unmet),
        ("softverbs run softverbs expect leak:cq", 0, ""),
        ("softverbs expect leak:cq", 1, "only for inside `softverbs run`"),
    ] {
        rig.command(line).finish().exits_with(code).complains(complaint);
    }
    let mut in_cluster = rig.cluster("--nodes 2 --strict", "softverbs expect leak");
    in_cluster.finish().exits_with(1).complains("give it --expect");
}

/// Runs the manual's line that has `words` in a copy of `project`, with `tools` first on PATH.
fn follow(words: &str, project: &str, tools: &[&Path]) -> Finished {
    let manual = fs::read_to_string(repository().join("docs/ci.md")).unwrap();
    let line = manual.lines().find(|it| it.starts_with("    ") && it.contains(words)).unwrap();
    let rig = with_examples();
    let mut copy = rig.privileged("cp -r");
    copy.arg(repository().join("tests/runners").join(project)).arg("project").finish().success();
    let path: String = tools.iter().map(|it| format!("{}:", it.display())).collect();
    let mut shell = rig.privileged("sh -c");
    shell.arg(format!("PATH={path}$PATH; cd project && {{ {line}; }} 2>&1"));
    shell.env("HOME", rig.path("")).finish()
}

fn ctest(variable: &str, tools: &[&Path]) {
    let ended = follow(variable, "cmake", tools).exits_with(8);
    let ended = ended.prints("4 tests failed out of 7");
    let ended = ended.prints("- leaks (").prints("- expects_in_vain (");
    ended.prints("- matches_and_leaks (").prints("- matches_in_vain (");
}

#[test]
fn new_ctest() {
    ctest("CMAKE_TEST_LAUNCHER", &[tool("cmake/bin").as_ref()]);
}

#[test]
fn old_ctest() {
    ctest("CMAKE_CROSSCOMPILING_EMULATOR", &[]);
}

fn toolchain() -> &'static Path {
    Path::new(env!("CARGO")).parent().unwrap()
}

#[test]
fn cargo_test() {
    let ended = follow("cargo test", "cargo", &[toolchain()]).exits_with(99);
    ended.prints("3 passed").prints("fails the run for its findings (leak: 1)");
}

#[test]
fn nextest() {
    let tools = [toolchain(), &Path::new(&tool("cargo-nextest")).join("bin")];
    let ended = follow("cargo nextest", "cargo", &tools).exits_with(100);
    let output = ended.prints("2 passed, 1 failed").stdout;
    assert!(output.lines().any(|line| line.contains("FAIL") && line.ends_with(" leaks")));
}

#[test]
fn go_test() {
    let ended = follow(" go test", "go", &[]).exits_with(1);
    ended.prints("ok  \texample/expects").prints("FAIL\texample/leaks").prints("leaked ctx");
}
