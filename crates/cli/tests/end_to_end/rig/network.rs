//! A network namespace that lasts as long as its handle.

use std::fs;
use std::process::{Command, Stdio};

use super::{PATH, Process, Start, wait_until};

pub struct Network {
    /// Waits in the namespace until its input closes, which it does even if the test is killed.
    holder: Process,
}

impl Network {
    pub fn new(setup: &str) -> Self {
        let mut unshare = Command::new("unshare");
        if !rustix::process::geteuid().is_root() {
            unshare.arg("--map-root-user");
        }
        Self::hold(unshare.arg("--net"), setup)
    }

    /// Keeps the namespace in which `prefix` runs its further arguments.
    pub fn hold(prefix: &mut Command, setup: &str) -> Self {
        prefix.args(["sh", "-ec", &format!("{setup}\n echo ready; read -r _")]);
        let mut holder = prefix.env("PATH", PATH).start_with_input(Stdio::piped());
        holder.wait_for_output("ready");
        Self { holder }
    }

    /// Makes host 1 of 10.99.0.0/24 and fd99::/64, with this one as host 2. Each end is `eth0`.
    pub fn add_neighbour(&self) -> Self {
        let neighbour = Self::hold(self.enter().args(["unshare", "--net"]), "ip link set lo up");
        let pid = neighbour.holder.pid();
        self.shell(&format!("ip link add eth0 type veth peer name eth0 netns {pid}"));
        let hosts = [(&neighbour, 1), (self, 2)];
        for (network, host) in hosts {
            network.shell(&format!(
                "echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad
                 ip address add 10.99.0.{host}/24 dev eth0
                 ip address add fd99::{host}/64 dev eth0 nodad
                 ip link set eth0 up"
            ));
        }
        for (network, _) in hosts {
            // The kernel adds this address last, once it has noticed the carrier.
            let link_local =
                || network.shell("ip -6 -brief address show eth0 scope link -tentative");
            wait_until("the veth is up", || !link_local().is_empty());
        }
        neighbour
    }

    /// Runs a script that must succeed, and returns its output.
    pub fn shell(&self, script: &str) -> String {
        self.enter().env("PATH", PATH).args(["sh", "-ec", script]).finish().success().stdout
    }

    pub fn path(&self) -> String {
        format!("/proc/{}/ns/net", self.holder.pid())
    }

    /// A command that runs its further arguments inside the namespace.
    pub fn enter(&self) -> Command {
        // Under nohup or in a background job, the tests inherit signals that are ignored.
        let mut nsenter = Command::new("env");
        nsenter.args([
            "--default-signal",
            "nsenter",
            "--net",
            "--target",
            &self.holder.pid().to_string(),
        ]);
        if !rustix::process::geteuid().is_root() {
            nsenter.args(["--user", "--preserve-credentials"]);
        }
        nsenter
    }

    pub fn processes(&self) -> Vec<(i32, String)> {
        let namespace_of = |pid: i32| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
        let ours = namespace_of(self.holder.pid()).expect("the namespace's holder is gone");
        let names = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().file_name());
        names
            .filter_map(|name| name.to_str()?.parse().ok())
            .filter(|&pid| pid != self.holder.pid() && namespace_of(pid).as_ref() == Some(&ours))
            .filter_map(|pid| {
                let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
                Some((pid, words.trim_end_matches('\0').replace('\0', " ")))
            })
            .collect()
    }
}
