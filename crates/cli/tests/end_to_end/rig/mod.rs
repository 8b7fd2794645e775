//! A private host or two for one test: network namespaces, a folder and an unprivileged user.

#[macro_use]
mod setting;

mod firewall;
mod linux;
mod network;
mod process;
mod programs;
mod reports;

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

pub use self::linux::Linux;
use self::network::Network;
pub use self::process::{Finished, Process, Start, state_of, wait_until};
pub use self::programs::*;
pub use self::setting::*;

const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// In a setting with one host, both are the same.
#[derive(Clone, Copy)]
pub enum Host {
    Client,
    Server,
}

pub struct Rig {
    pub setting: Setting,
    network: Network,
    servers_network: Option<Network>,
    folder: TempDir,
}

impl Rig {
    pub fn new(setting: Setting) -> Self {
        let network = Network::new(setting.network);
        let servers_network = setting.two_hosts.then(|| network.add_neighbour());
        Self::in_networks(setting, network, servers_network)
    }

    fn in_networks(setting: Setting, network: Network, servers_network: Option<Network>) -> Self {
        // In /tmp, because the test user may be unable to enter the repository or our TMPDIR.
        let folder = tempfile::Builder::new().prefix("rig-").tempdir_in("/tmp").unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o1777)).unwrap();
        let rig = Self { setting, network, servers_network, folder };
        rig.install(env!("CARGO_BIN_EXE_softverbs"));
        if !setting.withheld.is_empty() {
            rig.compile("withhold", &[]);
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

    pub fn compile_file(&self, source: &Path, name: &str, options: &[&str]) {
        let mut cc = Command::new("cc");
        cc.args(["-Wall", "-Werror", "-o"]).arg(self.path(name)).arg(source).args(options);
        cc.current_dir(self.folder.path()).finish().success();
        fs::set_permissions(self.path(name), Permissions::from_mode(0o755)).unwrap();
    }

    fn network(&self, host: Host) -> &Network {
        match (host, &self.servers_network) {
            (Host::Server, Some(network)) => network,
            _ => &self.network,
        }
    }

    /// A command in the rig's network that keeps the test's own rights.
    pub fn privileged(&self, line: &str) -> Command {
        self.privileged_on(Host::Client, line)
    }

    pub fn privileged_on(&self, host: Host, line: &str) -> Command {
        self.with_environment(self.network(host).enter(), line)
    }

    fn with_environment(&self, mut command: Command, line: &str) -> Command {
        command.env_clear().current_dir(self.folder.path());
        // So that any test can be run under chaos by hand.
        command.envs(
            std::env::vars()
                .filter(|(name, _)| ["SOFTVERBS_CHAOS", "SOFTVERBS_SEED"].contains(&&**name)),
        );
        command.env("PATH", format!("{}:{PATH}", self.folder.path().display()));
        command.env("TMPDIR", self.folder.path()).args(shlex::split(line).unwrap());
        command
    }

    /// A command, given as shell words, for the unprivileged user under the rig's setting.
    pub fn command(&self, line: &str) -> Command {
        self.command_on(Host::Client, line)
    }

    pub fn command_on(&self, host: Host, line: &str) -> Command {
        let contain = match self.setting.contained {
            true => "unshare --pid --fork --mount-proc prlimit --memlock=65536",
            false => "",
        };
        let filter = self.setting.filter();
        self.privileged_on(host, &format!("{contain} {} {filter} {line}", demote("-all")))
    }

    /// Like [`Self::command`], for one that makes user namespaces of its own.
    pub fn in_user_namespaces(&self, line: &str) -> Command {
        if rustix::process::geteuid().is_root() {
            return self.command(line);
        }
        // The root of the rig's user namespace could make none, once it has no capabilities.
        self.with_environment(Command::new("env"), line)
    }

    /// `softverbs run` around a shell script, with `options` such as `--nodes 2`.
    pub fn cluster(&self, options: &str, script: &str) -> Command {
        let mut command = self.in_user_namespaces(&format!("softverbs run {options} -- sh -c"));
        command.arg(script).env("HOME", self.folder.path());
        command
    }

    pub fn run(&self, line: &str) -> Command {
        self.run_on(Host::Client, self.setting.options, line)
    }

    /// `softverbs run` with `options` in place of the setting's.
    pub fn run_on(&self, host: Host, options: &str, line: &str) -> Command {
        self.command_on(host, &format!("softverbs run {options} -- {line}"))
    }

    /// Runs a program built on the behaviour suite's harness, with responders on the server's host.
    pub fn run_cases(&self, program: &Path, arguments: &str) -> Command {
        self.install(program);
        let (setting, name) = (self.setting, program.file_name().unwrap().display());
        let (index, address) = (setting.gid_index(), setting.client_address());
        let wire = if setting.is_wire() { "--wire" } else { "" };
        let line = format!("{name} {wire} --gid-index {index} --address {address} {arguments}");
        let Some(network) = &self.servers_network else { return self.run(&line) };
        // The harness needs this capability to enter the namespace, and drops it before each case.
        let demote = demote("-all,+sys_admin");
        let (address, namespace) = (setting.server_address(), network.path());
        let peer = format!("--peer-address {address} --peer-netns /proc/self/fd/9");
        let open = format!("sh -c 'exec \"$@\" 9<{namespace}' sh");
        let run = format!("{} softverbs run {}", setting.filter(), setting.options);
        self.privileged(&format!("{open} {demote} {run} -- {line} {peer}"))
    }

    /// `softverbs run` around a shell script.
    pub fn run_script(&self, script: &str) -> Command {
        if self.setting.has_nodes() {
            return self.cluster(self.setting.options, script);
        }
        let mut command = self.run("sh -c");
        command.arg(script);
        command
    }

    /// Starts a server on softverbs, and returns once it listens on TCP or the connection manager.
    pub fn serve(&self, line: &str) -> Process {
        self.serve_on(Host::Server, self.setting.options, line)
    }

    pub fn serve_on(&self, host: Host, options: &str, line: &str) -> Process {
        let mut server = self.run_on(host, options, line);
        let mut server = server.env("LD_PRELOAD", self.listening_shim()).start();
        server.wait_for_output("[listening]");
        server
    }

    /// A library that makes a program print `[listening]`.
    pub fn listening_shim(&self) -> PathBuf {
        const SHIM: &str = "announce-listen";

        if !self.path(SHIM).exists() {
            self.compile(SHIM, &["-shared", "-fPIC", "-ldl"]);
        }
        self.path(SHIM)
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
        let networks = std::iter::once(&self.network).chain(&self.servers_network);
        networks.flat_map(Network::processes).collect()
    }
}

/// A command prefix that leaves only `capabilities`, as `setpriv` spells them.
fn demote(capabilities: &str) -> String {
    let user = match rustix::process::geteuid().is_root() {
        true => "--reuid=65534 --regid=65534 --clear-groups".to_owned(),
        // Our user namespace has a single user, so it gives up its capabilities instead.
        false => format!("--bounding-set={capabilities}"),
    };
    format!("setpriv {user} --inh-caps={capabilities} --ambient-caps={capabilities}")
}
