//! `softverbs doctor` on hosts and programs with something wrong.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::rig::{Finished, HOST, NO_NETWORK, Rig, Start, WITHOUT_DIRECT_COPIES};

const CALLS_VERBS: &str = "#include <infiniband/verbs.h>
                           int main(void) { return !ibv_get_device_list(NULL); }";

fn doctor(rig: &Rig, program: &str) -> Finished {
    rig.command(&format!("softverbs doctor {program}")).finish()
}

#[test]
fn a_healthy_host_has_no_problem() {
    let report = doctor(&Rig::new(HOST), "").success().prints("sv_eth0");
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let direct_copies =
        if matches!(scope.trim(), "" | "0") { "allowed" } else { "refused by Yama" };
    report.prints("SEND, WRITE and READ work").prints(direct_copies);
}

#[test]
fn a_seccomp_filter_is_slower_but_no_problem() {
    let report = doctor(&Rig::new(WITHOUT_DIRECT_COPIES), "").success();
    report.prints("refused by a seccomp filter").prints("SEND, WRITE and READ work");
}

#[test]
fn having_no_devices_is_a_problem() {
    doctor(&Rig::new(NO_NETWORK), "").exits_with(1).prints("PROBLEM  devices");
}

#[test]
fn a_stock_program_can_be_served() {
    doctor(&Rig::new(HOST), "ib_send_lat").success().prints("resolve to us");
}

#[test]
fn imports_that_only_fail_are_listed() {
    let rig = Rig::new(HOST);
    let text = "#include <rdma/rsocket.h>\nint main(void) { return rsocket(0, 0, 0); }";
    rig.compile_text("program", text, &["-lrdmacm"]);
    doctor(&rig, "program").success().prints("EOPNOTSUPP if it calls them: rsocket\n");
}

#[test]
fn a_static_program_is_a_problem() {
    let rig = Rig::new(HOST);
    for linking in ["-static", "-static-pie"] {
        rig.compile_text("program", "int main(void) {}", &["-fPIE", linking]);
        doctor(&rig, "./program").exits_with(1).prints("is statically linked");
    }
}

#[test]
fn a_program_with_libibverbs_inside_is_a_problem() {
    let rig = Rig::new(HOST);
    rig.compile_text("program", CALLS_VERBS, &["-s", "-l:libibverbs.a", "-lnl-route-3", "-lnl-3"]);
    doctor(&rig, "program").exits_with(1).prints("has libibverbs linked into it");
}

#[test]
fn a_setuid_program_of_another_user_is_a_problem() {
    doctor(&Rig::new(HOST), "su").exits_with(1).prints("is setuid");
}

#[test]
fn a_missing_symbol_or_version_is_a_problem() {
    let rig = Rig::new(HOST);
    for (node, message) in [
        ("IBVERBS_1.1", "undefined symbol: ibv_from_the_future"),
        ("IBVERBS_9.9", "version `IBVERBS_9.9' not found"),
    ] {
        fs::write(rig.path("versions"), format!("{node} {{ ibv_from_the_future; }};")).unwrap();
        let options = ["-shared", "-Wl,-soname,libibverbs.so.1,--version-script,versions"];
        rig.compile_text("future.so", "void ibv_from_the_future(void) {}", &options);
        let text = "void ibv_from_the_future(void); int main(void) { ibv_from_the_future(); }";
        rig.compile_text("program", text, &["future.so"]);
        doctor(&rig, "program").exits_with(1).prints(message);
    }
}

#[test]
fn a_script_is_judged_by_its_interpreter() {
    let rig = Rig::new(HOST);
    for (content, code, message) in [
        ("#!/usr/bin/env -S sh -e\n", 0, "is a script for sh"),
        ("#! /no/such/shell\n", 1, "found no executable file /no/such/shell"),
        ("#!./script\n", 1, "a loop of interpreters"),
        ("plain text", 1, "neither a script nor"),
    ] {
        fs::write(rig.path("script"), content).unwrap();
        fs::set_permissions(rig.path("script"), Permissions::from_mode(0o755)).unwrap();
        doctor(&rig, "./script").exits_with(code).prints(message);
    }
}

#[test]
fn a_nic_that_takes_the_port_is_named() {
    let rig = Rig::new(HOST);
    let nic = "mount -t tmpfs none /sys && mkdir -p /sys/class/net/eth0/device/infiniband/mlx5_0";
    let report =
        rig.privileged(&format!("unshare --mount sh -c '{nic} && softverbs doctor'")).finish();
    report.success().prints("eth0 is the RDMA NIC mlx5_0, which keeps UDP port 4791");
}
