//! `softverbs run` stays out of the way: streams, signals and exit status.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal};
use rustix::pty::{self, OpenptFlags};

use crate::rig::{CONTAINER, HOST, Process, Rig, Start, state_of, wait_until};

/// Prints its own and its parent's pid, then the name of each signal, until SIGTERM.
const REPORT_SIGNALS: &str = r#"
    for name in HUP INT USR1; do trap "echo $name" $name; done
    trap 'exit 7' TERM
    echo "$$ $PPID ready"
    while [ $((ticks += 1)) -lt 12000 ]; do sleep 0.01; done"#;

/// Returns the pids of the program and of its `run`.
fn await_reporter(process: &mut Process) -> [i32; 2] {
    process.wait_for_output("ready");
    let report = process.stdout();
    let mut pids = report.split(' ').map(|word| word.parse().unwrap());
    [(); 2].map(|()| pids.next().unwrap())
}

fn signal(pid: i32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

in_each_setting! {
    streams_and_status_pass_through => |rig| {
        let mut process = rig.run_script("cat; echo err >&2; exit 42").start_with_input(Stdio::piped());
        process.child.stdin.as_ref().unwrap().write_all(b"in").unwrap();
        process.wait_for_output("in");
        let finished = process.finish().exits_with(42);
        assert_eq!((&*finished.stdout, &*finished.stderr), ("in", "err\n"));
    };
}

#[test]
fn arguments_pass_through_with_or_without_the_separator() {
    let rig = Rig::new(HOST);
    for separator in ["", "--"] {
        let line = format!("softverbs run -q {separator} printf '%s|' --quiet '' 'a b' -- --help");
        assert_eq!(rig.command(&line).finish().success().stdout, "--quiet||a b|--|--help|");
    }
}

#[test]
fn the_program_inherits_only_what_run_did() {
    let rig = Rig::new(HOST);
    let inherit = "env --ignore-signal=HUP,CHLD,PIPE --block-signal=USR2";
    for probe in ["grep -E ^Sig(Blk|Ign) /proc/self/status", "ls /proc/self/fd"] {
        let plain = rig.command(&format!("{inherit} {probe}")).finish().success();
        let run = rig.command(&format!("{inherit} softverbs run -- {probe}")).finish().success();
        assert_eq!(run.stdout, plain.stdout);
    }
}

#[test]
fn death_by_signal_passes_through() {
    let rig = Rig::new(HOST);
    for signal in [Signal::TERM, Signal::KILL, Signal::SEGV, Signal::PIPE].map(Signal::as_raw) {
        let finished = rig.run_script(&format!("ulimit -c 0; kill -{signal} $$")).finish();
        assert_eq!(finished.status.signal(), Some(signal));
    }
}

#[test]
fn signals_are_forwarded() {
    let rig = Rig::new(HOST);
    let mut run = rig.run_script(REPORT_SIGNALS).start();
    await_reporter(&mut run);
    for (signal, name) in [(Signal::HUP, "HUP"), (Signal::INT, "INT"), (Signal::USR1, "USR1")] {
        run.signal(signal);
        run.wait_for_output(name);
    }
    run.signal(Signal::TERM);
    run.finish().exits_with(7);
}

#[test]
fn an_asker_that_says_nothing_holds_up_neither_others_nor_signals() {
    let rig = Rig::new(HOST);
    let program = r#"if True:
        import os, signal, socket, subprocess
        silent = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        silent.connect("\0softverbs-run-" + os.environ["SOFTVERBS_RUN"])
        subprocess.run(["softverbs", "expect", "leak"], check=True)
        # The run has not given up on it, so it has not waited for it either.
        silent.send(b'"why"')
        assert silent.recv(1)
        print("answered", flush=True)
        signal.pause()"#;
    let mut run = rig.command("softverbs run --strict -- /usr/bin/python3 -c").arg(program).start();
    run.wait_for_output("answered");
    run.signal(Signal::TERM);
    assert_eq!(run.finish().status.signal(), Some(Signal::TERM.as_raw()));
}

#[test]
fn killing_run_kills_the_program() {
    let rig = Rig::new(HOST);
    let mut run = rig.run_script(REPORT_SIGNALS).start();
    let [program, _] = await_reporter(&mut run);
    run.signal(Signal::KILL);
    wait_until("the program is dead", || matches!(state_of(program), None | Some('Z')));
}

#[test]
fn job_control_stops_and_continues_both() {
    let rig = Rig::new(HOST);
    let mut run = rig.run_script("echo $$ $PPID ready; exec cat").start_with_input(Stdio::piped());
    let pids = await_reporter(&mut run);
    for _ in 0..2 {
        run.signal(Signal::TSTP);
        wait_until("both have stopped", || pids.map(state_of) == [Some('T'); 2]);
        run.signal(Signal::CONT);
        wait_until("both run again", || pids.map(state_of) == [Some('S'); 2]);
    }
    run.finish().success();
}

#[test]
fn the_terminals_interrupt_arrives_once_and_its_hang_up_arrives() {
    let rig = Rig::new(HOST);
    let keyboard =
        pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&keyboard).unwrap();
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let terminal =
        rustix::fs::open(pty::ptsname(&keyboard, []).unwrap(), flags, Mode::empty()).unwrap();
    let mut command = rig.command("setsid --wait --ctty softverbs run -- sh -c");
    let mut session = command.arg(REPORT_SIGNALS).start_with_input(terminal.into());
    let [_, run] = await_reporter(&mut session);

    // With `run` held back, a second SIGINT could not merge into the first.
    signal(run, Signal::STOP);
    wait_until("run has stopped", || state_of(run) == Some('T'));
    let mut keyboard = File::from(keyboard);
    keyboard.write_all(b"\x03").unwrap();
    session.wait_for_output("INT");
    signal(run, Signal::CONT);
    drop(keyboard);
    session.wait_for_output("HUP");
    signal(run, Signal::TERM);
    assert_eq!(session.finish().exits_with(7).stdout.matches("INT").count(), 1);
}

#[test]
fn as_pid_1_it_reaps_orphans_and_reports_signals_by_number() {
    let rig = Rig::new(CONTAINER);
    let script = r#"echo "parent $PPID"
                    orphan=$(true & echo $!)
                    while [ -e "/proc/$orphan" ]; do sleep 0.01; done
                    kill -TERM $$"#;
    rig.run_script(script).finish().exits_with(128 + 15).prints("parent 1\n");
}

#[test]
fn a_command_that_cannot_start_has_the_usual_codes() {
    let rig = Rig::new(HOST);
    fs::write(rig.path("text"), "").unwrap();
    rig.run("no-such-program").finish().exits_with(127).complains("cannot run no-such-program");
    rig.run("./text").finish().exits_with(126).complains("Permission denied");
    rig.run("/").finish().exits_with(126);
    rig.command("softverbs run").finish().exits_with(2).complains("Usage");
}

#[test]
fn an_existing_preload_stays_first_and_ours_are_not_repeated() {
    let rig = Rig::new(HOST);
    let line =
        "env 'LD_PRELOAD=libm.so.6 libdl.so.2' softverbs run softverbs run printenv LD_PRELOAD";
    let preload = rig.command(line).finish().success().stdout;
    assert!(preload.starts_with("libm.so.6:libdl.so.2:/"), "{preload}");
    assert_eq!(preload.matches("/libibverbs.so.1").count(), 1);
}
