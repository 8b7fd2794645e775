//! A rig whose neighbour is Linux's own RDMA stack, in an emulated guest.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use super::network::Network;
use super::{HOST, Process, Rig, Start, repository};

/// The first boot also installs QEMU and downloads a kernel.
const BOOT_DEADLINE: Duration = Duration::from_secs(600);

pub struct Linux {
    pub rig: Rig,
    guest: Guest,
}

struct Guest {
    name: String,
}

impl Guest {
    fn kernel_peer(&self, line: &str) -> Command {
        let mut command = Command::new(repository().join("tests/kernel-peer/kernel-peer"));
        command.env("KERNEL_PEER_NAME", &self.name).args(shlex::split(line).unwrap());
        command
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.kernel_peer("log").finish();
        self.kernel_peer("down").finish();
    }
}

impl Linux {
    pub fn boot() -> Self {
        let guest = Guest { name: format!("softverbs-test-{}", std::process::id()) };
        // A probe patches the kernel's code, which the emulator gets wrong with a second CPU.
        guest.kernel_peer("up --cpus 1").start().finish_within(BOOT_DEADLINE).success();
        let network = Network::hold(&mut guest.kernel_peer("host"), "");
        Self { rig: Rig::in_networks(HOST, network, None), guest }
    }

    /// A command for the guest's root user, on Linux's stack.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.guest.kernel_peer(&format!("guest {line}"));
        command.current_dir(self.rig.folder.path());
        command
    }

    /// The same, with one of the host's libraries preloaded.
    pub fn preloaded(&self, library: &Path, line: &str) -> Command {
        self.command(&format!("env LD_PRELOAD=/run/host{} {line}", library.display()))
    }

    /// Runs a script in the guest that must succeed, and returns its output.
    pub fn shell(&self, script: &str) -> String {
        self.command("sh -ec").arg(script).finish().success().stdout
    }

    /// Starts a server in the guest, and returns once it listens.
    pub fn serve(&self, line: &str) -> Process {
        let mut server = self.preloaded(&self.rig.listening_shim(), line).start();
        server.wait_for_output("[listening]");
        server
    }
}
