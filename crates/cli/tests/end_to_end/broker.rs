//! The broker comes and goes without anybody's help.

use std::process::Stdio;

use rustix::process::{Pid, Signal};

use crate::rig::{HOST, Rig, Start, wait_until};

const USE_AND_WAIT: &str = "ibv_devinfo && echo ready && cat";

pub fn brokers(rig: &Rig) -> Vec<i32> {
    let processes = rig.processes().into_iter();
    processes.filter(|(_, line)| line.ends_with("softverbs broker")).map(|(pid, _)| pid).collect()
}

#[test]
fn twenty_programs_share_one() {
    let rig = Rig::new(HOST);
    let start = |_| rig.run_script(USE_AND_WAIT).start_with_input(Stdio::piped());
    let mut programs: Vec<_> = (0..20).map(start).collect();
    programs.iter_mut().for_each(|program| program.wait_for_output("ready"));
    assert_eq!(brokers(&rig).len(), 1);
    for program in programs {
        program.finish().success();
    }
    wait_until("nothing is left", || rig.processes().is_empty());
}

#[test]
fn each_instance_has_its_own() {
    let rig = Rig::new(HOST);
    let _programs = ["", "a", "b", "b"].map(|instance| {
        let mut command = rig.run_script(USE_AND_WAIT);
        let mut program =
            command.env("SOFTVERBS_INSTANCE", instance).start_with_input(Stdio::piped());
        program.wait_for_output("ready");
        program
    });
    assert_eq!(brokers(&rig).len(), 3);
}

#[test]
fn it_holds_no_pipe_open_and_nothing_is_left() {
    let rig = Rig::new(HOST);
    // The first run starts the broker, and a second keeps it alive after the first has ended.
    let script = "softverbs run -- sh -c 'ibv_devices; echo ready >&2; cat' 3>&1 | cat";
    let mut first = rig.command("sh -c").arg(script).start_with_input(Stdio::piped());
    first.wait_for_output("ready");
    let mut second = rig.run_script(USE_AND_WAIT).start_with_input(Stdio::piped());
    second.wait_for_output("ready");

    first.finish().success().prints("sv_eth0");
    assert_eq!(brokers(&rig).len(), 1);
    second.finish().success();
    wait_until("nothing is left", || rig.processes().is_empty());
}

#[test]
fn a_run_replaces_one_that_is_killed() {
    let rig = Rig::new(HOST);
    let server = rig.serve("ibv_rc_pingpong -g 1");
    for _ in 0..3 {
        let [broker] = brokers(&rig)[..] else { panic!("there is not exactly one broker") };
        rustix::process::kill_process(Pid::from_raw(broker).unwrap(), Signal::KILL).unwrap();
        wait_until("there is another", || matches!(brokers(&rig)[..], [next] if next != broker));
    }
    rig.run("ibv_rc_pingpong -g 1 localhost").finish().success();
    server.finish().success();
}

in_each_setting! {
    it_is_never_the_programs_child => |rig| {
        let program = "#include <infiniband/verbs.h>
                       #include <sys/wait.h>
                       int main(void) {
                           int opened = ibv_open_device(*ibv_get_device_list(NULL)) != NULL;
                           return !(opened && waitpid(-1, NULL, WNOHANG | __WALL) < 0);
                       }";
        rig.compile_text("childless", program, &["-libverbs"]);
        rig.run("childless").finish().success();
    };
}
