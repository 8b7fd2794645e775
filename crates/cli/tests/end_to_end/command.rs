//! Options, `env`, `gids`, `demo`, and where the libraries are unpacked.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::rig::{CONTAINER, HOST, NO_NETWORK, Rig, Start};

fn columns(table: &str) -> Vec<Vec<&str>> {
    table.lines().map(|line| line.split_whitespace().collect()).collect()
}

fn device_names(rig: &Rig, line: &str) -> Vec<String> {
    let table = rig.command(line).finish().success().stdout;
    columns(&table)[2..].iter().map(|row| row[0].to_owned()).collect()
}

#[test]
fn loopback_is_a_default_device_only_where_there_is_no_other() {
    assert_eq!(device_names(&Rig::new(HOST), "softverbs run ibv_devices"), ["sv_eth0"]);
    assert_eq!(device_names(&Rig::new(CONTAINER), "softverbs run ibv_devices"), ["sv_lo"]);
}

in_settings! {
    [host: HOST, link_udp: LINK_UDP]
    localhost_needs_no_loopback_device => |rig| {
        // This becomes the first device, and has no carrier.
        let idle = "ip link add idle0 type veth; ip address add 10.98.0.1/24 dev idle0
                    ip link set idle0 up; ip route add default dev idle0";
        rig.privileged("sh -ec").arg(idle).finish().success();
        assert_eq!(device_names(rig, "softverbs run ibv_devices"), ["sv_idle0", "sv_eth0"]);
        for (bound, called) in [("127.0.0.1", "127.0.0.1"), ("0.0.0.0", "127.0.0.1"), ("::1", "::1")] {
            let client = format!("rping -c -C 3 -V -v -a {called}");
            rig.pair(&format!("rping -s -C 3 -V -a {bound}"), &client).prints("rdma-ping-2:");
        }
    };
}

#[test]
fn named_devices_replace_the_default_ones() {
    let rig = Rig::new(HOST);
    for line in [
        "softverbs run --device mlx5_1=lo --device=mlx5_0=eth0 -- ibv_devices",
        "softverbs run -d mlx5_1=lo,mlx5_0=eth0 sh -c ibv_devices",
        "env SOFTVERBS_DEVICES=mlx5_1=lo,mlx5_0=eth0 softverbs run ibv_devices",
        "env SOFTVERBS_DEVICES=other=lo softverbs run -d mlx5_1=lo,mlx5_0=eth0 ibv_devices",
    ] {
        assert_eq!(device_names(&rig, line), ["mlx5_1", "mlx5_0"]);
    }
}

#[test]
fn a_bad_device_is_named_and_nothing_runs() {
    let rig = Rig::new(HOST);
    for (prefix, code, message) in [
        ("softverbs run --device mlx5_0", 2, "NAME=INTERFACE"),
        ("softverbs run --device a/b=lo", 2, "a name is"),
        ("softverbs run --device a=eth9", 125, "eth9, which does not exist"),
        ("softverbs run --device a=lo --device a=eth0", 125, "already a device named a"),
        ("env SOFTVERBS_DEVICES=oops softverbs run", 125, "SOFTVERBS_DEVICES"),
    ] {
        let finished = rig.command(&format!("{prefix} -- echo ran")).finish();
        assert_eq!(finished.exits_with(code).complains(message).stdout, "");
    }
    rig.command("softverbs env --device a=eth9").finish().exits_with(1).complains("eth9");
}

#[test]
fn failures_are_explained_unless_quiet() {
    let rig = Rig::new(HOST);
    let program = "#include <infiniband/verbs.h>
                   int main(void) {
                       struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
                       return ibv_create_cq(context, 1 << 30, NULL, NULL, 0) != NULL;
                   }";
    rig.compile_text("mistaken", program, &["-libverbs"]);
    rig.run("mistaken").finish().success().complains("ibv_create_cq");
    assert_eq!(rig.command("softverbs run --quiet mistaken").finish().success().stderr, "");
}

#[test]
fn having_no_devices_is_explained() {
    let rig = Rig::new(NO_NETWORK);
    rig.run("true").finish().success().complains("ip link set lo up");
    assert_eq!(rig.command("softverbs run -q true").finish().success().stderr, "");
    for subcommand in ["gids", "demo"] {
        rig.command("softverbs").arg(subcommand).finish().exits_with(1).complains("no devices");
    }
}

#[test]
fn env_sets_up_a_shell_and_can_be_applied_twice() {
    let rig = Rig::new(HOST);
    let script = r#"eval "$(softverbs env --device mlx5_0=lo)"
                    ibv_devinfo
                    once=$(env | sort)
                    eval "$(softverbs env)"
                    [ "$once" = "$(env | sort)" ]"#;
    rig.command("sh -ec").arg(script).finish().success().prints("mlx5_0");
}

#[test]
fn env_quotes_what_it_prints() {
    let rig = Rig::new(HOST);
    let text = "a='b' \"c\" $(echo d) `echo e`;\n\\f";
    let script = r#"eval "$(softverbs env)"; printf %s "$ASAN_OPTIONS ${SOFTVERBS_RUN-unset}""#;
    let mut shell = rig.run_script(script);
    let printed = shell.env("ASAN_OPTIONS", text).finish().success().stdout;
    assert_eq!(printed, format!("{text}:verify_asan_link_order=0 unset"));
}

#[test]
fn gids_lists_every_address() {
    let rig = Rig::new(HOST);
    let table = rig.command("softverbs gids").finish().success().stdout;
    let rows = columns(&table);
    assert_eq!(rows[0], ["DEVICE", "INDEX", "ADDRESS", "INTERFACE"]);
    assert_eq!(rows[2], ["sv_eth0", "1", "10.99.0.1", "eth0"]);
    assert_eq!(rows.len(), 3);

    let table = rig.command("softverbs gids --device mlx5_0=lo").finish().success().stdout;
    let expected = [["mlx5_0", "1", "127.0.0.1", "lo"], ["mlx5_0", "2", "::1", "lo"]];
    assert_eq!(columns(&table)[2..], expected);
}

in_each_setting! {
    demo_needs_no_other_program => |rig| {
        let line = format!("env PATH=/nowhere {} demo", rig.path("softverbs").display());
        let report = rig.command(&line).finish().success();
        assert_eq!(report.stderr, "");
        report.prints("µs one way").prints("WRITE").prints("READ");
    };
}

#[test]
fn demo_works_on_one_core() {
    let core = rustix::thread::sched_getcpu();
    let rig = Rig::new(HOST);
    rig.command(&format!("taskset -c {core} softverbs demo")).finish().success().prints("GB/s");
}

/// Where the core library goes with this TMPDIR.
fn unpacked_with(rig: &Rig, tmpdir: &Path) -> PathBuf {
    let mut command = rig.run("printenv LD_PRELOAD");
    // In a user namespace we pass for root, whose folder in /tmp may be the real root's.
    command.env("TMPDIR", tmpdir).env("XDG_RUNTIME_DIR", rig.path("spare"));
    let preload = command.finish().success();
    assert_eq!(preload.stderr, "");
    preload.stdout.split(':').next().unwrap().into()
}

#[test]
fn damaged_libraries_are_written_again() {
    let rig = Rig::new(HOST);
    let core = unpacked_with(&rig, &rig.path(""));
    let whole = fs::read(&core).unwrap();
    fs::write(&core, &whole[..1000]).unwrap();
    assert_eq!(unpacked_with(&rig, &rig.path("")), core);
    assert!(fs::read(&core).unwrap() == whole);
}

#[test]
fn unsafe_or_unusable_places_are_passed_over() {
    let rig = Rig::new(HOST);
    let core = unpacked_with(&rig, &rig.path(""));
    assert!(core.starts_with(rig.path("")));
    let user_folder = core.ancestors().nth(2).unwrap();
    assert_eq!(user_folder.metadata().unwrap().permissions().mode() & 0o777, 0o700);

    fs::set_permissions(user_folder, Permissions::from_mode(0o777)).unwrap();
    rig.command("mkdir 'with space' spare").finish().success();
    for tmpdir in ["", "with space", "missing"] {
        let core = unpacked_with(&rig, &rig.path(tmpdir));
        assert_ne!(core.ancestors().nth(3).unwrap(), rig.path(tmpdir));
    }
}

#[test]
fn lists_may_have_spaces_and_spare_separators() {
    let rig = Rig::new(HOST);
    for line in [
        "softverbs run --device ' a=eth0, b = lo,' ibv_devices",
        "env SOFTVERBS_DEVICES='a=eth0, b=lo,' SOFTVERBS_FAULTS='Loss=1%;' softverbs run ibv_devices",
    ] {
        assert_eq!(device_names(&rig, line), ["a", "b"]);
    }
}

#[test]
fn a_limit_on_file_sizes_is_named() {
    const CAUSE: &str = "but `ulimit -f` allows only 500000";
    let rig = Rig::new(HOST);
    let limited =
        |line| rig.command(&format!("prlimit --fsize=500000 softverbs run {line}")).finish();
    limited("true").exits_with(125).complains("cannot unpack the libraries").complains(CAUSE);
    rig.run("true").finish().success();
    limited("true").success();
    limited("ibv_devices").exits_with(1).complains(CAUSE);
}
