//! Devices that change or fail, and teardown that goes wrong.

use std::process::Stdio;

use rustix::process::{Pid, Signal};

use crate::control_plane::kill_brokers;
use crate::rig::{HOST, Process, Rig, Start, admin_cases, state_of, wait_until};

/// `tests/programs/stuck.c`, once it has got stuck.
pub struct Stuck {
    pub process: Process,
    pub pid: i32,
}

impl Stuck {
    pub fn start(rig: &Rig, options: &str, way: &str) -> Self {
        Self::install(rig);
        let line = format!("softverbs run {options} -- stuck {way}");
        let mut process = rig.command(&line).start_with_input(Stdio::piped());
        process.wait_for_output("stuck ");
        let pid = process.stdout().trim_start_matches("stuck ").trim().parse().unwrap();
        Self { process, pid }
    }

    pub fn install(rig: &Rig) {
        if !rig.path("stuck").exists() {
            rig.compile("stuck", &["-pthread", "-libverbs"]);
        }
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_raw(self.pid).unwrap(), signal).unwrap();
    }

    pub fn stop(&self) {
        self.signal(Signal::STOP);
        wait_until("it has stopped", || state_of(self.pid) == Some('T'));
    }

    fn events(self) -> Vec<String> {
        self.process.finish().success().stdout.lines().skip(1).map(str::to_owned).collect()
    }
}

pub fn install_leaks(rig: &Rig) {
    rig.compile("leaks", &["-g", "-pthread", "-ldl", "-libverbs", "-lrdmacm"]);
    rig.compile("leaky-library", &["-g", "-shared", "-fPIC", "-libverbs"]);
    std::fs::rename(rig.path("leaky-library"), rig.path("libleaky.so")).unwrap();
}

in_settings! {
    [host: HOST, link_udp: LINK_UDP]
    interfaces_and_addresses_change => |rig| {
        rig.install(admin_cases());
        let line = format!("softverbs run {} --report report -- admin-cases", rig.setting.options);
        rig.privileged(&line).finish().success().prints(" 0 failed");
        // The holder that is killed leaks its objects, but no reference outlives its object.
        let report = std::fs::read_to_string(rig.path("report")).unwrap();
        assert!(report.contains(r#""type":"ah""#) && !report.contains(r#""type":"gid""#));
    };
}

#[test]
fn closing_a_device_names_each_object_that_is_left() {
    let rig = Rig::new(HOST);
    install_leaks(&rig);
    let leaky = rig.run("leaks close").finish().success();
    let owner = format!("softverbs: pid {} (leaks) leaked ", leaky.stdout.trim());
    let object = |line: &str| {
        let place = " on sv_eth0: it was still there at ibv_close_device [destroy-objects]";
        let object = line.strip_prefix(&owner).unwrap().strip_suffix(place).unwrap();
        object.split(' ').next().unwrap().to_owned()
    };
    let objects: Vec<_> = leaky.stderr.lines().map(object).collect();
    assert_eq!(objects, ["pd", "mr", "cq", "qp", "srq", "ah", "comp_channel"]);
    leaky.complains("mr 1 (100 bytes at 0x").complains("cq 1 (7 entries)");

    assert!(!rig.run("leaks busy").finish().success().stderr.contains("leaked"));
}

#[test]
fn stuck_destroys_and_excess_acknowledgements_are_explained() {
    let rig = Rig::new(HOST);
    let mut stuck = Stuck::start(&rig, "", "destroys").process;
    stuck.wait_for_output(
        "on sv_eth0 (in ERR on entry, now in RESET) has waited 10s: \
         ibv_ack_async_event is missing for 1 QP_LAST_WQE_REACHED\n",
    );
    stuck.wait_for_output(
        "destroying cq 2 on sv_eth0 (0 completions to poll on entry, now 0) has waited 10s: \
         ibv_ack_cq_events is missing for 1 completion event\n",
    );
    stuck.finish().success();

    rig.run("stuck excess-ack").finish().success().complains(
        "cq 1 on sv_eth0: ibv_ack_cq_events has acknowledged 2 completion events more than were \
         fetched, so ibv_destroy_cq will hang",
    );
}

#[test]
fn a_fault_reaches_only_those_it_is_for() {
    let rig = Rig::new(HOST);
    let [first, second, third] = [(); 3].map(|()| Stuck::start(&rig, "", "idle"));
    let fault = |words: &str| rig.command(&format!("softverbs fault {words}")).finish();
    fault("fatal").exits_with(2).complains("--pid PID or --all");
    fault("unplug --all").exits_with(2).complains("fatal  remove  port-down  port-up");
    fault("fatal --pid 1").exits_with(1).complains("pid 1 has no softverbs device open");

    // From inside a run, it also holds for the processes that start later.
    let script = "softverbs fault Port Down && ibv_devinfo -d sv_eth0";
    rig.run_script(script).finish().success().prints("PORT_DOWN");
    fault(&format!("port-down --pid {}", first.pid)).success();
    fault(&format!("fatal --pid {}", second.process.pid())).success();
    assert_eq!(first.events(), ["port error"]);
    assert_eq!(second.events(), ["local catastrophic error"]);
    fault("port-down --all").success();
    kill_brokers(&rig);
    fault("port-up --all").success();
    assert_eq!(third.events(), ["port error", "port active"]);
}

#[test]
fn a_device_that_goes_names_the_holders_of_its_gids() {
    let rig = Rig::new(HOST);
    let stuck = Stuck::start(&rig, "", "idle");
    rig.command("softverbs fault remove --all").finish().success();
    let holder = format!("sv_eth0 is gone, and pid {} (stuck) still has qp ", stuck.pid);
    let ended = stuck.process.finish().success().complains(&holder);
    assert_eq!(ended.stderr.matches("'s reference to GID index 1 (10.99.0.1)").count(), 2);
}

#[test]
fn a_stopped_process_takes_its_fault_when_it_runs_again() {
    let rig = Rig::new(HOST);
    let stuck = Stuck::start(&rig, "", "idle");
    let fault = |name| rig.command(&format!("softverbs fault {name} --all")).finish();
    stuck.stop();
    fault("port-down")
        .exits_with(1)
        .complains(&format!("pid {} (stuck) may be stopped", stuck.pid));
    stuck.signal(Signal::CONT);
    fault("port-up").success();
    assert_eq!(stuck.events(), ["port error", "port active"]);
}

#[test]
fn a_slot_stays_pending_under_a_new_broker() {
    let rig = Rig::new(HOST);
    let (holder, _bystander) = (Stuck::start(&rig, "", "idle"), rig.serve("rping -s"));
    let row_after = |change: &str, start: &str| {
        rig.privileged(&format!("ip address {change}/24 dev eth0")).finish().success();
        let table = rig.command("softverbs gids").finish().success().stdout;
        let rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" "));
        assert_eq!(rows.filter(|row| row.starts_with(start)).count(), 1, "{start}");
    };
    row_after("delete 10.99.0.1", "sv_eth0 1 10.99.0.1 eth0 pending: held by qp ");
    kill_brokers(&rig);
    row_after("add 10.97.0.1", "sv_eth0 2 10.97.0.1");
    holder.process.finish().success();
    row_after("add 10.96.0.1", "sv_eth0 1 10.96.0.1");
}
