//! Open MPI and MPICH, started by their own `mpirun`, with no device name and the fewest flags.

use super::{check_moved, counted};
use crate::rig::{Host, Process, Rig, Start, tool};

const RANKS: usize = 4;
/// Each rank exchanges more than this with those on the other host.
const LEAST_BYTES: u64 = 4 << 20;

/// Runs one command on the other host, and passes on no environment.
const SSH: &str = r#"#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
shift
echo "$*" >ssh-command
exit "$(cat ssh-status)"
"#;
const SSH_SERVER: &str = "sh -c 'sh ssh-command; echo $? >ssh-status'";

struct Mpi {
    /// For `cc`.
    options: Vec<String>,
    launcher: String,
    /// What it needs in order to choose RDMA, on a RoCE NIC too.
    between_hosts: &'static str,
}

impl Mpi {
    fn debians(package: &str, launcher: &str, between_hosts: &'static str) -> Self {
        let mut query = std::process::Command::new("pkg-config");
        let flags = query.args(["--cflags", "--libs", package]).finish().success().stdout;
        let options = flags.split_whitespace().map(str::to_owned).collect();
        Self { options, launcher: launcher.into(), between_hosts }
    }

    fn condas(package: &str, flags: &str) -> Self {
        let prefix = tool(package);
        let flags_for_cc =
            format!("-I{prefix}/include -L{prefix}/lib -Wl,-rpath,{prefix}/lib -lmpi");
        let options = flags_for_cc.split(' ').map(str::to_owned).collect();
        Self { options, launcher: format!("{prefix}/bin/mpirun {flags}"), between_hosts: "" }
    }

    fn check(&self, rig: &Rig) {
        rig.compile("mpi-checks", &self.options.iter().map(String::as_str).collect::<Vec<_>>());
        if rig.setting.is_wire() { self.on_two_hosts(rig) } else { self.on_one_host(rig) }
    }

    /// The ranks use their own shared memory, as they would beside a NIC, after probing our device.
    fn on_one_host(&self, rig: &Rig) {
        let line = format!("{} -n {RANKS} --host localhost:{RANKS} mpi-checks", self.launcher);
        let ended = rig.run(&line).env("HOME", rig.path("")).finish().success();
        assert_eq!(ended.stdout.matches("verified on ").count(), RANKS);
        assert!(!ended.stderr.contains("softverbs:"));
    }

    fn on_two_hosts(&self, rig: &Rig) {
        // Each host has its address for a name, so that neither needs a resolver.
        let (here, there) = (rig.setting.client_address(), rig.setting.address);
        let _server = start_ssh_server(rig, there);
        let rank = counted("mpi-checks", "counters-$OMPI_COMM_WORLD_RANK$PMI_RANK");
        let (launcher, flags, half) = (&self.launcher, self.between_hosts, RANKS / 2);
        let line = format!(
            "{launcher} -n {RANKS} --host {here}:{half},{there}:{half} {flags} softverbs run -- {rank}"
        );
        let mut mpirun = rig.command_with_name(Host::Client, here, &line);
        let ended = mpirun.env("HOME", rig.path("")).finish().success();
        for host in [here, there] {
            assert_eq!(ended.stdout.matches(&format!("verified on {host}")).count(), half);
        }
        // MPICH 4.3 can destroy a QP while its peer still flushes it, which UCX tolerates.
        let mut messages = ended.stderr.lines().filter(|line| line.starts_with("softverbs:"));
        assert!(messages.all(|line| line.contains("WRITE: RETRY_EXC_ERR")));
        (0..RANKS).for_each(|rank| check_moved(rig, &[&format!("counters-{rank}")], LEAST_BYTES));
    }
}

/// Both launchers look for `ssh` on the PATH.
fn start_ssh_server(rig: &Rig, name: &str) -> Process {
    let script = r#"mkfifo ssh-command ssh-status; printf %s "$1" >ssh; chmod +x ssh"#;
    rig.command("sh -ec").args([script, "sh", SSH]).finish().success();
    rig.command_with_name(Host::Server, name, SSH_SERVER).env("HOME", rig.path("")).start()
}

/// Without root, the tests' user is the root of a user namespace. And there may be fewer cores than
/// ranks.
const ANYWHERE: &str = "--allow-run-as-root --bind-to none";
/// `docs/compatibility.md` says why Open MPI needs these.
const OVER_UCX: &str = "--mca pml ucx --mca osc ucx";

on_one_host_and_two! {
    debians_open_mpi => |rig| {
        Mpi::debians("ompi-c", &format!("mpirun.openmpi {ANYWHERE}"), OVER_UCX).check(rig)
    };
    debians_mpich => |rig| Mpi::debians("mpich", "mpirun.mpich", "").check(rig);
    condas_open_mpi => |rig| {
        let flags = format!("{ANYWHERE} {OVER_UCX} -x UCX_FENCE_MODE=ep_based");
        Mpi::condas("openmpi", &flags).check(rig)
    };
    condas_mpich => |rig| Mpi::condas("mpich", "").check(rig);
}
