//! A network namespace that lasts as long as its handle.

use std::fs;
use std::process::{Command, Stdio};

use super::{PATH, Process, Start};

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
        unshare.args(["--net", "sh", "-ec", &format!("{setup}\n echo ready; read -r _")]);
        let mut holder = unshare.env("PATH", PATH).start_with_input(Stdio::piped());
        holder.wait_for_output("ready");
        Self { holder }
    }

    /// A command that runs its further arguments inside the namespace.
    pub fn enter(&self) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["--net", "--target", &self.holder.pid().to_string()]);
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
