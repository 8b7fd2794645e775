//! `run --nodes`: a private cluster, made of the kernel's namespaces.
//!
//! The run moves to a network namespace that holds only the switches. For each node it starts a
//! keeper, which makes the node's namespaces, and whose child is the node's agent. An agent exits
//! when its socket to the run closes, and the kernel then kills all else on the node.

pub mod agent;
mod device_files;
mod files;
mod network;
pub mod on;
pub mod power;
pub mod ssh;

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, value_parser};
use control::{DeviceProfile, Node, Settings};
use os::signals::Signals;
use rustix::io::Errno;
use rustix::process::{self, Pid, WaitOptions};

use self::network::Switches;
use crate::session::{self, Session};

/// What a node's agent says when a step of its start has worked. Anything else is an error.
const READY: &str = "ready\n";

const USUAL_NICS: u8 = 1;
const USUAL_MTU: u32 = 9000;

#[derive(Args, Clone, Copy)]
pub struct Shape {
    /// Start the command on node1 of a private cluster with this many nodes, at most 128
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=i64::from(Node::MOST)))]
    pub nodes: Option<u8>,
    /// Give each node this many devices, on separate networks, at most 8
    #[arg(long, value_name = "N", requires = "nodes", default_value_t = USUAL_NICS,
        value_parser = value_parser!(u8).range(1..=i64::from(Node::MOST_NICS)))]
    nics: u8,
    /// The MTU of the cluster's networks
    #[arg(long, value_name = "BYTES", requires = "nodes", default_value_t = USUAL_MTU,
        value_parser = value_parser!(u32).range(576..=65_535))]
    mtu: u32,
}

impl Shape {
    /// The options that ask another run for the same, leaving out the defaults.
    pub fn options(self) -> Vec<String> {
        let Self { nodes, nics, mtu } = self;
        let options = [
            nodes.map(|nodes| format!("--nodes={nodes}")),
            (nics != USUAL_NICS).then(|| format!("--nics={nics}")),
            (mtu != USUAL_MTU).then(|| format!("--mtu={mtu}")),
        ];
        options.into_iter().flatten().collect()
    }
}

pub struct Cluster {
    shape: Shape,
    folder: PathBuf,
    switches: Switches,
    running: BTreeMap<Node, Running>,
}

struct Running {
    /// Its other end is the standard input of the node's keeper and agent.
    socket: BufReader<UnixStream>,
    keeper: Pid,
    ports: Vec<u32>,
}

impl Cluster {
    /// Moves this process, which must have one thread, to the switches' namespaces. No node runs yet.
    pub fn enter(shape: Shape, settings: &mut Settings) -> Result<Option<Self>> {
        let Some(nodes) = shape.nodes else { return Ok(None) };
        ensure!(settings.node.is_none(), "a cluster cannot be started inside another");
        ensure!(
            !settings.audited,
            "the run around this one could not hear a cluster's findings; \
             give --strict or --report to the run that has --nodes"
        );
        ensure!(
            settings.profile != DeviceProfile::Infiniband || nodes == 1,
            "the infiniband profile has no packets, so it cannot join several nodes"
        );
        let folder = crate::libraries::Libraries::unpack()?.users_folder().join("cluster");
        os::namespaces::enter_private_network().map_err(explain_refusal)?;
        files::prepare_cluster(&folder, nodes)?;
        let switches = Switches::new(shape)?;
        // No other host can be reached, and the nodes are not strangers.
        settings.local &= nodes == 1;
        (settings.cluster, settings.nodes, settings.node) = (Some(folder.clone()), nodes, None);
        settings.outer_runs.clear();
        settings.shared = process::geteuid().is_root().then(|| folder.clone());
        Ok(Some(Self { shape, folder, switches, running: BTreeMap::new() }))
    }

    /// What starts `program` on the first node.
    pub fn command(&self, session: &Session, program: &OsStr) -> Result<Command> {
        let mut command = session.command(env::current_exe()?)?;
        command.args(["on", &Node::FIRST.to_string(), "--"]).arg(program);
        command.env("PATH", files::search_path(&self.folder)?);
        Ok(command)
    }

    pub fn is_running(&self, node: Node) -> bool {
        self.running.contains_key(&node)
    }

    /// Starts them side by side, and returns once each takes commands.
    pub fn start(&mut self, nodes: &[Node], session: &Session, signals: &Signals) -> Result<()> {
        let started = self.try_to_start(nodes, session, signals);
        started.inspect_err(|_| self.end(nodes))
    }

    fn try_to_start(&mut self, nodes: &[Node], session: &Session, signals: &Signals) -> Result<()> {
        for &node in nodes {
            // Inside the node's own folder, which no other user can have made first.
            let sysfs = Some(files::of_node(&self.folder, node).join("devices"));
            // What `rdma link add` has made there does not outlast a crash.
            let _ = sysfs.as_ref().map(std::fs::remove_dir_all);
            let settings = Settings { node: Some(node), sysfs, ..session.settings.clone() };
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = session::command(env::current_exe()?, &settings)?;
            command.args(["node-keeper", &self.shape.nics.to_string()]);
            command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
            let keeper =
                Pid::from_child(&signals.spawn(&mut command).context("cannot start a node")?);
            let socket = BufReader::new(ours);
            self.running.insert(node, Running { socket, keeper, ports: Vec::new() });
        }
        for (&node, running) in self.running.iter_mut().filter(|it| nodes.contains(it.0)) {
            running.await_step(node)?;
            running.ports = self.switches.plug_in(node, running.keeper)?;
            running.socket.get_ref().write_all(READY.as_bytes())?;
        }
        let mut starting = self.running.iter_mut().filter(|it| nodes.contains(it.0));
        starting.try_for_each(|(&node, running)| running.await_step(node))
    }

    /// Ends the node so that no other hears of it.
    pub fn crash(&mut self, node: Node) -> Result<()> {
        let ports = self.running.get(&node).into_iter().flat_map(|it| &it.ports);
        ports.into_iter().try_for_each(|port| self.switches.unplug(*port))?;
        self.end(&[node]);
        Ok(())
    }

    /// Returns once their processes have gone.
    fn end(&mut self, nodes: &[Node]) {
        let ending: Vec<_> = nodes.iter().filter_map(|node| self.running.remove(node)).collect();
        // An error of either call means that the node has ended already.
        ending.iter().for_each(|it| drop(it.socket.get_ref().shutdown(Shutdown::Write)));
        ending.iter().for_each(|it| _ = process::waitpid(Some(it.keeper), WaitOptions::empty()));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.end(&self.running.keys().copied().collect::<Vec<_>>());
    }
}

impl Running {
    fn await_step(&mut self, node: Node) -> Result<()> {
        let mut line = String::new();
        self.socket.read_line(&mut line)?;
        ensure!(!line.is_empty(), "{node} has ended while it was starting");
        ensure!(line == READY, "cannot start {node}: {}", line.trim_end());
        Ok(())
    }
}

/// For the failure of a step that makes or sets up a namespace.
fn explain_refusal(error: io::Error) -> anyhow::Error {
    let setting = |name: &str| std::fs::read_to_string(format!("/proc/sys/{name}"));
    let is = |name, value| setting(name).is_ok_and(|it| it.trim() == value);
    let advice = match Errno::from_io_error(&error) {
        Some(Errno::NOSPC) if is("user/max_user_namespaces", "0") => {
            "allow them with: sudo sysctl user.max_user_namespaces=15000"
        }
        Some(Errno::NOSPC) => {
            "a limit on their number is reached; `sysctl user` shows the max_*_namespaces to raise"
        }
        Some(Errno::PERM | Errno::ACCESS) => {
            if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
                "allow them with: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"
            } else if is("kernel/unprivileged_userns_clone", "0") {
                "allow them with: sudo sysctl kernel.unprivileged_userns_clone=1"
            } else {
                "in Docker, allow them with: --security-opt seccomp=unconfined \
                 --security-opt apparmor=unconfined --security-opt systempaths=unconfined"
            }
        }
        _ => return anyhow!("--nodes cannot set up its namespaces: {error}"),
    };
    anyhow!("--nodes needs namespaces, which are refused here ({error}); {advice}")
}
