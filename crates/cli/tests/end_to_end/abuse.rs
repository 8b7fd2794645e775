//! Limits, hostile surroundings, and other users. The C cases are in `tests/behaviour/abuse`.

use std::process::{Command, Stdio};

use crate::rig::{Finished, HOST, LINK_UDP, Rig, Setting, Start, abuse_cases};

fn passes(setting: Setting, cases: &str) -> Finished {
    // Objects that were half made would be left as leaks.
    let setting =
        if setting.is_wire() { setting } else { setting.with_options("--strict --ignore misuse") };
    Rig::new(setting).run_cases(&abuse_cases(), cases).finish().success().prints(" 0 failed")
}

#[test]
fn limits_hold() {
    // Each has a deadline of its own.
    for cases in ["limits.count*", "limits.memory*", "limits.[!cm]*"] {
        passes(HOST, cases);
    }
}

#[test]
fn fork_exit_and_cancellation_do_no_harm() {
    for rig in [HOST, LINK_UDP].map(Rig::new) {
        rig.run_cases(&abuse_cases(), "guest.*").finish().success().prints(" 0 failed");
    }
}

#[test]
fn a_child_can_be_forked_at_each_step_of_the_first_calls() {
    let rig = Rig::new(HOST);
    rig.compile(
        "fork-at-each-step",
        &["-fno-builtin", "-rdynamic", "-libverbs", "-lrdmacm", "-ldl"],
    );
    let forks = rig.run("fork-at-each-step").finish().success().stdout;
    assert!(forks.trim().parse::<u32>().unwrap() > 20, "{forks}");
}

#[test]
fn random_calls_end_alike_on_both_links() {
    let [local, wire] = [HOST, LINK_UDP].map(|setting| passes(setting, "random.*").stdout);
    let outcomes = |text| str::lines(text).filter(|line| line.starts_with('>')).collect::<Vec<_>>();
    let (local, wire) = (outcomes(&local), outcomes(&wire));
    for kind in ["success", "remote access error", "RNR retry", "local protection", "event"] {
        assert!(local.iter().any(|line| line.contains(kind)), "no call ended in {kind}");
    }
    if let Some(at) = local.iter().zip(&wire).position(|(one, other)| one != other) {
        let seed = local[..at].iter().rfind(|line| line.starts_with("> seed"));
        assert_eq!(local[at.saturating_sub(8)..=at], wire[at.saturating_sub(8)..=at], "{seed:?}");
    }
    assert_eq!(local.len(), wire.len());
}

#[test]
fn the_library_can_be_unloaded() {
    let rig = Rig::new(HOST);
    rig.compile("unload", &["-ldl"]);
    let script = r#"path=${LD_PRELOAD%%:*}; unset LD_PRELOAD; unload "$path""#;
    assert_eq!(rig.run_script(script).finish().success().stderr, "");
}

#[test]
fn read_only_and_noexec_folders_are_passed_over_or_named() {
    let rig = Rig::new(HOST);
    let with = |tmp: &str, home: &str| {
        let script = format!(
            "mount -t tmpfs -o mode=755 none /mnt; mkdir /mnt/home; cp softverbs /mnt; cd /
             mount -t tmpfs -o {tmp} none /tmp; mount -t tmpfs -o mode=700 none /mnt/home
             mount -o remount,{home} /mnt/home
             env -u TMPDIR HOME=/mnt/home /mnt/softverbs run ibv_devices"
        );
        rig.privileged("unshare --mount sh -ec").arg(script).finish()
    };
    with("noexec", "rw").success().prints("sv_eth0");
    with("ro", "rw").success().prints("sv_eth0");
    with("ro", "noexec").exits_with(125).complains("/tmp: Read-only").complains("mounted noexec");
    with("noexec", "ro").exits_with(125).complains("set SOFTVERBS_DIR");
}

fn as_stranger(rig: &Rig, line: &str) -> Command {
    assert!(rustix::process::geteuid().is_root(), "only root can be two users");
    rig.privileged(&format!("setpriv --reuid=65533 --regid=65533 --clear-groups {line}"))
}

/// Python, with `s` as a socket of the broker's kind and `name` as the test user's broker's.
fn with_socket(mut python: Command, script: &str) -> Command {
    let start = r"import socket; s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET); name = '\0softverbs/%d/'";
    // In a user namespace the test user passes for root.
    let user = if rustix::process::geteuid().is_root() { 65534 } else { 0 };
    python.arg(format!("{start} % {user}\n{script}"));
    python
}

#[test]
fn another_user_cannot_use_our_broker() {
    let rig = Rig::new(HOST);
    let _holder = rig.serve("rping -s");
    // The broker answers any version with its own.
    let greet = r"s.connect(name)
try: s.send(b'\0\0'); print(bool(s.recv(99)))
except ConnectionError: print(False)";
    with_socket(rig.command("python3 -c"), greet).finish().success().prints("True");
    with_socket(as_stranger(&rig, "python3 -c"), greet).finish().success().prints("False");
}

#[test]
fn another_user_cannot_pose_as_our_broker() {
    let rig = Rig::new(HOST);
    let pose = "s.bind(name); s.listen(); print('ready', flush=True); input()";
    let mut impostor =
        with_socket(as_stranger(&rig, "python3 -c"), pose).start_with_input(Stdio::piped());
    impostor.wait_for_output("ready");
    rig.run("ibv_devices").finish().exits_with(125).complains("belongs to user 65533");
    rig.run("ibv_devices").env("SOFTVERBS_INSTANCE", "mine").finish().success();
}

#[test]
fn another_user_cannot_swap_the_libraries() {
    let rig = Rig::new(HOST);
    rig.privileged("sh -ec 'mkdir -m 1777 squatted linked; mkdir -m 777 open'").finish().success();
    rig.command("mkdir -m 700 spare open/inner").finish().success();
    let traps = "mkdir -m 777 squatted/softverbs-65534 theirs; chmod +t theirs
                 ln -s ../spare linked/softverbs-65534";
    as_stranger(&rig, "sh -ec").arg(traps).finish().success();
    for place in ["squatted", "linked", "open", "open/inner", "theirs"] {
        let mut run = rig.run("printenv LD_PRELOAD");
        let preload = run.env("TMPDIR", rig.path(place)).finish().success().stdout;
        assert!(preload.starts_with("/tmp/softverbs-65534/"), "{place} was used");
    }
    let mut trusting = rig.run("printenv LD_PRELOAD");
    trusting
        .env("SOFTVERBS_DIR", rig.path("open"))
        .finish()
        .success()
        .prints("/open/softverbs-65534/");
}

#[test]
fn another_version_gets_a_message_and_can_run_beside() {
    let rig = Rig::new(HOST);
    // The first message is the protocol's number and the release, in every version.
    let other = r"s.bind(name); s.listen(); print('ready', flush=True)
peer = s.accept()[0]; peer.recv(99); peer.send(b'\x63\x059.9.9'); input()";
    let mut broker = with_socket(rig.command("python3 -c"), other).start_with_input(Stdio::piped());
    broker.wait_for_output("ready");
    let refused = rig.run("ibv_devices").finish().exits_with(125);
    refused.complains("the running broker is softverbs 9.9.9").complains("SOFTVERBS_INSTANCE");
    rig.run("ibv_devices").env("SOFTVERBS_INSTANCE", "mine").finish().success();
}
