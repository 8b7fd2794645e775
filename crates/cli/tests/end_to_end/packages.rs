//! What `scripts/package` makes, installed outside the checkout.

use std::env::consts::ARCH;
use std::process::Command;

use crate::rig::{HOST, Rig, Start, new_rdma_core, packages, repository, tool, wait_until};

const PREFIXES: [&str; 3] = ["root/usr", "local", "venv"];

/// Installs the wheel and `others` in `venv`, and takes away the command that the rig came with.
pub fn install_wheel(rig: &Rig, venv_options: &str, others: &str) {
    let install = format!(
        r#"umask 022; rm softverbs; /usr/bin/python3 -m venv {venv_options} venv
           venv/bin/pip install --no-index --ignore-installed --find-links "$2" \
               "$1"/softverbs-*-manylinux_2_28_{ARCH}.whl {others}"#
    );
    let mut shell = rig.privileged("sh -ec");
    shell.args([&install, "sh"]).arg(packages()).arg(tool("wheels")).finish().success();
}

fn with_each_package() -> Rig {
    let rig = Rig::new(HOST);
    install_wheel(&rig, "", "");
    let install = r#"mkdir -p root/var/lib/dpkg local
                     dpkg --root=root --log=/dev/null --force-depends --force-not-root --install "$1"/*.deb
                     tar -xf "$1"/*.tar.gz -C local --strip-components=1 --no-same-owner"#;
    rig.privileged("sh -ec").args([install, "sh"]).arg(packages()).finish().success();
    rig
}

fn rping(run: impl Fn(&str) -> Command) {
    let line = "rping -a 10.99.0.1 -C 3 -V";
    let server = run(&format!("{line} -s")).start();
    wait_until("the client gets through", || {
        let client = run(&format!("{line} -c -v")).finish();
        client.status.success() && client.stdout.contains("rdma-ping-2:")
    });
    server.finish().success();
}

#[test]
fn each_installs_outside_the_checkout_and_runs_rping() {
    let rig = with_each_package();
    for prefix in PREFIXES {
        rping(|line| rig.command(&format!("{prefix}/bin/softverbs run -- {line}")));
    }
    for prefix in ["root/usr", "local"] {
        let manual = rig.command(&format!("man -M {prefix}/share/man softverbs-run")).finish();
        manual.success().prints("--strict");
        let complete = format!(
            "source {prefix}/share/bash-completion/completions/softverbs
             COMP_WORDS=(softverbs doc) COMP_CWORD=1; _softverbs softverbs doc softverbs; echo $COMPREPLY"
        );
        rig.command("bash -c").arg(complete).finish().success().prints("doctor");
    }
}

/// The rig's folder becomes the root, so the command and its broker have no other glibc either.
#[test]
fn each_runs_rping_on_glibc_2_28() {
    let rig = with_each_package();
    let name = ARCH.trim_start_matches("x86_");
    let sysroot = tool(&format!("sysroot_linux-{name}/{ARCH}-conda-linux-gnu/sysroot"));
    let furnish = r#"mkdir lib64 bin proc dev tmp; ln -s lib64 lib
                     cp -L "$1"/lib64/ld-linux* "$1"/lib64/lib[cm].so.6 "$2"/lib/libgcc_s.so.1 lib64
                     for name in dl pthread rt util; do cp -L "$1"/lib64/lib$name.so.? lib64; done
                     cp "$2"/bin/rping bin; chmod 755 ."#;
    let mut shell = rig.privileged("sh -ec");
    shell.args([furnish, "sh", &sysroot]).arg(new_rdma_core()).finish().success();
    let inside = |line: &str| {
        let mut command = rig.privileged("unshare --mount sh -ec");
        command.arg(format!("mount -R /proc proc; mount -R /dev dev; exec chroot . {line}"));
        command
    };

    inside("/lib64/libc.so.6").finish().success().prints("release version 2.28");
    for (prefix, link) in PREFIXES.into_iter().zip(["auto", "udp", "auto"]) {
        rping(|line| inside(&format!("/{prefix}/bin/softverbs run --link {link} -- {line}")));
    }
}

/// This is how the action installs a release, with a `gh` that has the release in a folder.
#[test]
fn the_action_unpacks_a_release() {
    let rig = Rig::new(HOST);
    let script = r#"cat >gh <<'END'
#!/bin/sh -e
test "$1 $2 $3 $4 $5 $6 $8 $9" = "release download v1 --repo some/where --pattern --output -"
cat "$PACKAGES"/$7
END
        chmod +x gh; RUNNER_TEMP=$PWD/runner "$1"/scripts/install-for-action download some/where v1"#;
    let mut shell = rig.privileged("sh -ec");
    shell.args([script, "sh"]).arg(repository()).env("PACKAGES", packages());
    shell.finish().success();
    rig.privileged("runner/softverbs/bin/softverbs run -- true").finish().success();
}
