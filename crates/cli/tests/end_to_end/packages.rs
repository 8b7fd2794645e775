//! What `scripts/package` makes. `PACKAGES=FOLDER` tests a release in place of this build.

use std::process::Command;

use crate::rig::{HOST, Rig, Start, repository};

#[test]
fn each_installs_outside_the_checkout_and_runs_rping() {
    let rig = Rig::new(HOST);
    let packages =
        std::env::var_os("PACKAGES").map(|it| repository().join(it)).unwrap_or_else(|| {
            let mut package = Command::new(repository().join("scripts/package"));
            package.args([rig.path("softverbs"), rig.path("dist")]).finish().success();
            rig.path("dist")
        });
    let install = r#"rm softverbs; mkdir -p root/var/lib/dpkg local
                     dpkg --root=root --log=/dev/null --force-depends --force-not-root --install "$1"/*.deb
                     tar -xf "$1"/*.tar.gz -C local --strip-components=1 --no-same-owner"#;
    rig.privileged("sh -ec").args([install, "sh"]).arg(packages).finish().success();

    for prefix in ["root/usr", "local"] {
        let line = format!("{prefix}/bin/softverbs run -- rping -a 10.99.0.1 -C 3 -V");
        let mut server = rig.command(&format!("stdbuf -oL {line} -s -d")).start();
        server.wait_for_output("rdma_listen");
        rig.command(&format!("{line} -c -v")).finish().success().prints("rdma-ping-2:");
        server.finish().success();

        let manual = rig.command(&format!("man -M {prefix}/share/man softverbs-run")).finish();
        manual.success().prints("--strict");
        let complete = format!(
            "source {prefix}/share/bash-completion/completions/softverbs
             COMP_WORDS=(softverbs doc) COMP_CWORD=1; _softverbs softverbs doc softverbs; echo $COMPREPLY"
        );
        rig.command("bash -c").arg(complete).finish().success().prints("doctor");
    }
}
