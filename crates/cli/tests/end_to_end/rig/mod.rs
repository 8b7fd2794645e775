//! A private host for one test: a network namespace, a folder and an unprivileged user.

mod network;
mod process;
mod programs;

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use self::network::Network;
pub use self::process::{Finished, Process, Start, state_of, wait_until};
pub use self::programs::{behaviour_suite, new_rdma_core, repository};

const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// The conditions that programs run under.
#[derive(Clone, Copy)]
pub struct Setting {
    /// Shell commands that set up the new network namespace.
    network: &'static str,
    /// The first device's first IPv4 address, which is GID 1.
    pub address: &'static str,
    direct_copies: bool,
    /// Each command is PID 1 of its own pid namespace, with 64 KiB of lockable memory.
    contained: bool,
}

pub const HOST: Setting = Setting {
    network: "ip link set lo up
              ip link add eth0 type veth peer name switch0
              ip link set eth0 addrgenmode none
              ip address add 10.99.0.1/24 dev eth0
              ip link set switch0 up
              ip link set eth0 up",
    address: "10.99.0.1",
    direct_copies: true,
    contained: false,
};

pub const WITHOUT_DIRECT_COPIES: Setting = Setting { direct_copies: false, ..HOST };

pub const CONTAINER: Setting = Setting {
    network: "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6
              ip link set lo up",
    address: "127.0.0.1",
    direct_copies: false,
    contained: true,
};

/// As a container, but with nothing except the pid namespaces in the way of direct copies.
pub const PID_NAMESPACES: Setting = Setting { direct_copies: true, ..CONTAINER };

pub const NO_NETWORK: Setting = Setting { network: "", ..HOST };

/// Makes `name::host` and `name::container` tests of each `name => |rig| ...`.
macro_rules! in_each_setting {
    ($($name:ident => $test:expr;)+) => {$(
        mod $name {
            use super::*;

            const TEST: fn(&Rig) = $test;

            #[test]
            fn host() {
                TEST(&Rig::new(crate::rig::HOST));
            }

            #[test]
            fn container() {
                TEST(&Rig::new(crate::rig::CONTAINER));
            }
        }
    )+};
}

pub struct Rig {
    pub setting: Setting,
    network: Network,
    folder: TempDir,
}

impl Rig {
    pub fn new(setting: Setting) -> Self {
        // In /tmp, because the test user may be unable to enter the repository or our TMPDIR.
        let folder = tempfile::Builder::new().prefix("rig-").tempdir_in("/tmp").unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o1777)).unwrap();
        let rig = Self { setting, network: Network::new(setting.network), folder };
        rig.install(env!("CARGO_BIN_EXE_softverbs"));
        if !setting.direct_copies {
            rig.compile("refuse-direct-copies", &[]);
        }
        rig
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Puts a program on the test user's PATH.
    pub fn install(&self, program: impl AsRef<OsStr>) {
        // A file that this process had open for writing could be busy when it is run.
        Command::new("install").arg(program).arg(self.folder.path()).finish().success();
    }

    /// Builds `tests/programs/NAME.c` as NAME, on the test user's PATH.
    pub fn compile(&self, name: &str, options: &[&str]) {
        self.compile_file(&repository().join(format!("tests/programs/{name}.c")), name, options);
    }

    pub fn compile_text(&self, name: &str, text: &str, options: &[&str]) {
        let source = self.path(format!("{name}.c"));
        fs::write(&source, text).unwrap();
        self.compile_file(&source, name, options);
    }

    fn compile_file(&self, source: &Path, name: &str, options: &[&str]) {
        let mut cc = Command::new("cc");
        cc.args(["-Wall", "-Werror", "-o"]).arg(self.path(name)).arg(source).args(options);
        cc.current_dir(self.folder.path()).finish().success();
        fs::set_permissions(self.path(name), Permissions::from_mode(0o755)).unwrap();
    }

    /// A command in the rig's network that keeps the test's own rights.
    pub fn privileged(&self, line: &str) -> Command {
        let mut command = self.network.enter();
        command.env_clear().current_dir(self.folder.path());
        command.env("PATH", format!("{}:{PATH}", self.folder.path().display()));
        command.env("TMPDIR", self.folder.path()).args(shlex::split(line).unwrap());
        command
    }

    /// A command, given as shell words, for the unprivileged user under the rig's setting.
    pub fn command(&self, line: &str) -> Command {
        let contain = match self.setting.contained {
            true => "unshare --pid --fork --mount-proc prlimit --memlock=65536",
            false => "",
        };
        let demote = match rustix::process::geteuid().is_root() {
            true => "setpriv --reuid=65534 --regid=65534 --clear-groups",
            // Our user namespace has a single user, so it gives up its capabilities instead.
            false => "setpriv --bounding-set=-all --inh-caps=-all",
        };
        let filter = if self.setting.direct_copies { "" } else { "refuse-direct-copies" };
        self.privileged(&format!("{contain} {demote} {filter} {line}"))
    }

    pub fn run(&self, line: &str) -> Command {
        self.command(&format!("softverbs run -- {line}"))
    }

    /// `softverbs run` around a shell script.
    pub fn run_script(&self, script: &str) -> Command {
        let mut command = self.run("sh -c");
        command.arg(script);
        command
    }

    /// Starts a server on softverbs, and returns once it listens on TCP or the connection manager.
    pub fn serve(&self, line: &str) -> Process {
        const SHIM: &str = "announce-listen";

        if !self.path(SHIM).exists() {
            self.compile(SHIM, &["-shared", "-fPIC", "-ldl"]);
        }
        let mut server = self.run(line).env("LD_PRELOAD", self.path(SHIM)).start();
        server.wait_for_output("[listening]");
        server
    }

    /// Runs a server and its client, which must both succeed. Returns the client's result.
    pub fn pair(&self, server: &str, client: &str) -> Finished {
        let server = self.serve(server);
        let client = self.run(client).finish().success();
        server.finish().success();
        client
    }

    /// The pid and command line of each process in the rig.
    pub fn processes(&self) -> Vec<(i32, String)> {
        self.network.processes()
    }
}
