//! Open MPI and MPICH, started by their own `mpirun`, with no device name and the fewest flags.

use super::{COUNT, check_moved};
use crate::rig::{HOST, Rig, Start, tool};

const RANKS: usize = 4;
/// Each rank exchanges more than this with the others.
const LEAST_BYTES: u64 = 4 << 20;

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

    fn compile(&self, rig: &Rig) {
        rig.compile("mpi-checks", &self.options.iter().map(String::as_str).collect::<Vec<_>>());
    }

    /// The ranks use their own shared memory, as they would beside a NIC, after probing our device.
    fn on_one_host(&self) {
        let rig = Rig::new(HOST);
        self.compile(&rig);
        let line = format!("{} -n {RANKS} --host localhost:{RANKS} mpi-checks", self.launcher);
        let ended = rig.run(&line).env("HOME", rig.path("")).finish().success();
        assert_eq!(ended.stdout.matches("verified on ").count(), RANKS);
        assert!(!ended.stderr.contains("softverbs:"));
    }

    fn on_four_nodes(&self) {
        let rig = Rig::new(HOST);
        self.compile(&rig);
        let (launcher, flags) = (&self.launcher, self.between_hosts);
        let line =
            format!("{launcher} -n {RANKS} --host node1,node2,node3,node4 {flags} mpi-checks");
        let ended = rig.cluster("--nodes 4", &format!("{line} && {COUNT}")).finish().success();
        for node in 1..=RANKS {
            assert_eq!(ended.stdout.matches(&format!("verified on node{node}")).count(), 1);
        }
        // MPICH 4.3 can destroy a QP while its peer still flushes it, which UCX tolerates.
        let mut messages = ended.stderr.lines().filter(|line| line.starts_with("softverbs:"));
        assert!(messages.all(|line| line.contains("WRITE: RETRY_EXC_ERR")));
        check_moved(&rig, RANKS as u64 * LEAST_BYTES);
    }
}

/// Without root, the tests' user is the root of a user namespace. And there may be fewer cores than
/// ranks.
const ANYWHERE: &str = "--allow-run-as-root --bind-to none";
/// `docs/compatibility.md` says why Open MPI needs these.
const OVER_UCX: &str = "--mca pml ucx --mca osc ucx";

macro_rules! on_one_host_and_four {
    ($($name:ident => $mpi:expr;)+) => {$(
        mod $name {
            use super::*;

            #[test]
            fn host() {
                $mpi.on_one_host()
            }

            #[test]
            fn four_nodes() {
                $mpi.on_four_nodes()
            }
        }
    )+};
}

on_one_host_and_four! {
    debians_open_mpi => Mpi::debians("ompi-c", &format!("mpirun.openmpi {ANYWHERE}"), OVER_UCX);
    debians_mpich => Mpi::debians("mpich", "mpirun.mpich", "");
    condas_open_mpi =>
        Mpi::condas("openmpi", &format!("{ANYWHERE} {OVER_UCX} -x UCX_FENCE_MODE=weak"));
    condas_mpich => Mpi::condas("mpich", "");
}
