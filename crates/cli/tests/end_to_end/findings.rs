//! `run --report`, `--strict`, `--ignore` and `--backtrace`.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use serde_json::Value;

use crate::control_plane::kill_brokers;
use crate::life_cycle::{Stuck, install_leaks};
use crate::rig::{Finished, HOST, Host, Rig, Start, repository, wait_until};

pub const ODD_NAME: &str = "a\"b\n\x1b[2J\\c";
pub const ODD_NAME_SHOWN: &str = r#"a"b\n\u{1b}[2J\\c"#;

const IN_CONTEXT: [&str; 7] = ["pd", "mr", "cq", "qp", "srq", "ah", "comp_channel"];

pub fn audit(rig: &Rig, options: &str, line: &str) -> (Finished, Vec<Value>) {
    let ended = rig.run_on(Host::Client, &format!("--report report {options}"), line).finish();
    (ended, report(rig, "report"))
}

fn report(rig: &Rig, name: &str) -> Vec<Value> {
    let text = fs::read_to_string(rig.path(name)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn types<'a>(findings: &'a [Value], kind: &str) -> Vec<&'a str> {
    assert!(findings.iter().all(|finding| finding["kind"] == kind), "{findings:#?}");
    findings.iter().map(|finding| finding["type"].as_str().unwrap()).collect()
}

in_each_setting! {
    leaks_count_however_the_process_ends => |rig| {
        install_leaks(rig);
        let (closed, findings) = audit(rig, "", "leaks close");
        assert_eq!(types(&findings, "leak"), IN_CONTEXT);
        let pid: u32 = closed.success().stdout.trim().parse().unwrap();
        for finding in &findings {
            assert_eq!((&finding["pid"], &finding["comm"]), (&pid.into(), &"leaks".into()));
            assert!(finding["device"].as_str().unwrap().starts_with("sv_"));
            assert!(finding["message"].as_str().unwrap().contains("ibv_close_device"));
        }

        // librdmacm has a context, a PD and two CQs of its own in there too.
        let all = [&["ctx"], &IN_CONTEXT[..], &["cm_id", "cm_channel"]].concat();
        let (exited, findings) = audit(rig, "--strict", "leaks exit");
        assert_eq!(types(&findings, "leak"), all);
        exited.exits_with(99).complains("leaked cm_id 1 (RC, in ADDR_BOUND) on sv_");
        let (killed, findings) = audit(rig, "--strict", "leaks kill");
        assert_eq!(types(&findings, "leak"), all);
        assert!(killed.status.signal() == Some(9) || killed.status.code() == Some(128 + 9));
    };
}

#[test]
fn strict_fails_only_a_success_with_findings() {
    let rig = Rig::new(HOST);
    install_leaks(&rig);
    for (options, line, code, count) in [
        ("", "leaks none", 0, 0),
        ("", "leaks busy", 99, 1),
        ("", "sh -c 'leaks close; leaks close; exit 3'", 3, 14),
        ("--ignore LEAK", "leaks exit", 0, 0),
        ("--ignore leak", "leaks busy", 99, 1),
        ("--ignore 'leak: Comp-Channel',misuse", "leaks close", 99, 6),
    ] {
        let (ended, findings) = audit(&rig, &format!("--strict {options}"), line);
        assert_eq!((ended.status.code(), findings.len()), (Some(code), count), "{options} {line}");
    }
    audit(&rig, "--ignore leek", "true").0.exits_with(2).complains("leak, misuse, excess-ack");
}

#[test]
fn a_mistake_is_misuse_and_a_fault_is_not() {
    let rig = Rig::new(HOST);
    Stuck::install(&rig);
    let (_, findings) = audit(&rig, "--ignore leak", "stuck bad-key");
    assert_eq!(types(&findings, "misuse"), ["qp"]);
    assert!(findings[0]["message"].as_str().unwrap().contains("wr_id 7 SEND: LOC_PROT_ERR"));
    let (_, findings) = audit(&rig, "--ignore leak", "stuck excess-ack");
    assert_eq!(types(&findings, "excess-ack"), ["cq"]);

    rig.install(crate::rig::behaviour_suite());
    let (ended, findings) = audit(&rig, "--strict", "behaviour life_cycle.a_[fl]*/processes");
    assert_eq!(findings, [Value::Null; 0]);
    ended.success().complains("DEVICE_FATAL");
}

#[test]
fn stock_programs_have_only_their_true_findings() {
    let rig = Rig::new(HOST);
    let pair = |server: &str, client: &str| {
        let server = rig.serve_on(Host::Server, "--report served", server);
        let (client, findings) = audit(&rig, "", client);
        client.success();
        server.finish().success();
        (report(&rig, "served"), findings)
    };
    let none = (Vec::new(), Vec::new());
    assert_eq!(pair("rping -s -C 3", "rping -c -C 3 -a 10.99.0.1"), none);
    assert_eq!(pair("ibv_rc_pingpong -g 1 -e", "ibv_rc_pingpong -g 1 -e 10.99.0.1"), none);
    let (_, findings) = pair("ib_send_bw -F -n 5", "ib_send_bw -F -n 5 10.99.0.1");
    assert_eq!(types(&findings, "leak"), ["cq"]);
}

#[test]
fn a_backtrace_names_the_line_that_made_each_object() {
    let rig = Rig::new(HOST);
    install_leaks(&rig);
    let (ended, findings) = audit(&rig, "--backtrace", "leaks exit");
    for (subject, function, file, call) in [
        ("pd", "leak", "leaks.c", "= ibv_alloc_pd(context)"),
        ("mr", "register_buffer", "leaks.c", "ibv_reg_mr("),
        ("cq", "make_cq", "leaky-library.c", "ibv_create_cq("),
        ("cm_id", "bound_id", "leaks.c", "rdma_create_id("),
    ] {
        let source = fs::read_to_string(repository().join("tests/programs").join(file)).unwrap();
        let line = 1 + source.lines().position(|line| line.contains(call)).unwrap();
        let finding = findings.iter().find(|finding| finding["type"] == subject).unwrap();
        let frames = finding["backtrace"].as_array().unwrap();
        let frame = frames.iter().find(|frame| frame["function"] == function).unwrap();
        assert_eq!(frame["line"], line);
        assert!(frame["file"].as_str().unwrap().ends_with(file));
        assert!(ended.stderr.contains(&format!("/{file}:{line})\n")));
    }
    let closed = rig.run_on(Host::Client, "--backtrace", "leaks close").finish().success();
    assert_eq!(closed.complains("\n    at make_cq (").stderr.matches(" leaked ").count(), 7);
}

#[test]
fn a_report_that_cannot_be_written_is_an_error() {
    let rig = Rig::new(HOST);
    for path in ["missing/report", "/etc", "/proc/version/x"] {
        let refused = rig.run_on(Host::Client, &format!("--report {path}"), "touch ran").finish();
        refused.exits_with(125).complains(&format!("cannot write the report {path:?}"));
        assert!(!rig.path("ran").exists());
    }
    Stuck::install(&rig);
    let full = rig.run_on(Host::Client, "--report /dev/full", "stuck idle").finish();
    full.exits_with(125).complains("No space left");
}

#[test]
fn an_odd_process_name_stays_plain_text() {
    let rig = Rig::new(HOST);
    install_leaks(&rig);
    fs::rename(rig.path("leaks"), rig.path(ODD_NAME)).unwrap();
    let (ended, findings) = audit(&rig, "", &format!("'{ODD_NAME}' close"));
    assert_eq!(findings[0]["comm"], ODD_NAME);
    assert_eq!(ended.complains(ODD_NAME_SHOWN).stderr.lines().count(), IN_CONTEXT.len());
}

#[test]
fn an_audit_outlives_the_broker() {
    let rig = Rig::new(HOST);
    let mut stuck = Stuck::start(&rig, "--strict --report report", "idle").process;
    kill_brokers(&rig);
    stuck.wait_for_output("the broker was killed");
    let res = || rig.command(&format!("softverbs res --pid {}", stuck.pid())).finish().stdout;
    wait_until("the run and its process are back", || res().contains("qp 2"));
    stuck.finish().exits_with(99);
    let findings = report(&rig, "report");
    assert_eq!(types(&findings, "leak"), ["ctx", "pd", "cq", "qp", "qp", "comp_channel"]);
}

#[test]
fn a_run_holds_whatever_becomes_of_the_environment() {
    let rig = Rig::new(HOST);
    rig.compile("forgetful", &["-lrdmacm"]);
    rig.run("forgetful keeps").finish().success().prints("let out");
    for script in [
        "forgetful clears",
        "forgetful changes",
        "forgetful retitles",
        "env -i LD_PRELOAD=$LD_PRELOAD ./forgetful keeps",
        "env -u SOFTVERBS_RUN -u SOFTVERBS_AUDITED SOFTVERBS_LOCAL=0 forgetful keeps",
        r#"eval "$(softverbs env)"; forgetful keeps"#,
        "softverbs run -- forgetful keeps",
        "softverbs run --strict --ignore leak -- softverbs run -- forgetful clears",
        "env -i TMPDIR=$TMPDIR ./softverbs run -- ./forgetful keeps",
        // An orphan has no run among its ancestors.
        "mkfifo go; { (sh -c 'cat go; exec forgetful clears' &); : >go; } | cat",
    ] {
        let mut run = rig.run_on(Host::Client, "--strict --local --report report", "sh -c");
        let ended = run.arg(script).finish().prints("kept in").exits_with(99);
        ended.complains("--local keeps other hosts out");
        assert_eq!(types(&report(&rig, "report"), "leak"), ["cm_id"], "{script}");
    }
}

#[test]
fn a_process_that_its_run_cannot_see_gets_no_rdma() {
    let rig = Rig::new(HOST);
    rig.compile("forgetful", &["-lrdmacm"]);
    for (script, cause) in [
        ("SOFTVERBS_INSTANCE=other forgetful keeps", "would hide this process from the --strict"),
        (
            "mkfifo go; orphan='cat go; ./forgetful keeps'
             { (env -i LD_PRELOAD=$LD_PRELOAD sh -c \"$orphan\" &); : >go; } | cat",
            "has lost its SOFTVERBS_ variables",
        ),
    ] {
        let mut run = rig.run_on(Host::Client, "--strict", "sh -c");
        run.arg(script).finish().prints("no RDMA").complains(cause);
    }
}

#[test]
fn misuse_in_an_inner_run_fails_the_outer_one() {
    let rig = Rig::new(HOST);
    Stuck::install(&rig);
    let (ended, findings) = audit(&rig, "--strict --ignore leak,", "softverbs run stuck bad-key");
    assert_eq!(types(&findings, "misuse"), ["qp"]);
    ended.exits_with(99);
}

#[test]
fn a_report_can_go_to_standard_output() {
    let rig = Rig::new(HOST);
    install_leaks(&rig);
    let ended = rig.run_on(Host::Client, "--report -", "leaks close").finish().success();
    // The number is the program's own.
    let lines = ended.stdout.lines().filter(|line| line.parse::<u32>().is_err());
    let findings: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(types(&findings, "leak"), IN_CONTEXT);
    assert!(!rig.path("-").exists());
}
