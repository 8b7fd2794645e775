//! Whether the kernel lets sibling processes copy each other's memory, and if not, why.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use os::memory::address_of;
use os::thread::Tid;
use rustix::process::Signal;

use super::Finding;

/// One of the two siblings. The copier prints why it was refused, or nothing.
#[derive(Subcommand)]
pub enum CopyProbe {
    Target,
    Copier { pid: u32, address: u64 },
}

impl CopyProbe {
    pub fn play(self) -> Result<()> {
        let word = AtomicU64::new(0);
        match self {
            Self::Target => {
                println!("{}", address_of(&word));
                io::stdin().read_to_end(&mut Vec::new())?;
            }
            Self::Copier { pid, address } => {
                // Ptrace rules never keep a process from its own memory, but a filter does.
                if let Err(error) = Tid::current().try_copies(address_of(&word)) {
                    print!("{}: {error}", blocked_call());
                } else if let Err(error) = Tid(pid).try_copies(address) {
                    print!("{}: {error}", ptrace_rule());
                }
            }
        }
        Ok(())
    }
}

pub fn examine() -> Result<Finding> {
    let probe = |role| -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["copy-probe", role]).stdin(Stdio::piped()).stdout(Stdio::piped());
        Ok(command)
    };
    let mut target = probe("target")?.spawn()?;
    let mut address = String::new();
    BufReader::new(target.stdout.take().context("the probe has no output")?)
        .read_line(&mut address)?;
    let copier = probe("copier")?.arg(target.id().to_string()).arg(address.trim()).output()?;
    target.wait()?;

    ensure!(
        copier.status.signal() != Some(Signal::SYS.as_raw()),
        "a seccomp filter kills whoever calls process_vm_readv; have it return an error instead"
    );
    ensure!(copier.status.success(), "the probe failed ({})", copier.status);
    Ok(match String::from_utf8(copier.stdout)?.as_str() {
        "" => Finding::Fine("allowed between processes of one pid namespace".into()),
        cause => Finding::Note(format!(
            "refused by {cause}. WRITE and READ go through the rings, which is slower"
        )),
    })
}

fn blocked_call() -> &'static str {
    use rustix::thread::{SecureComputingMode, secure_computing_mode};

    match secure_computing_mode() {
        Ok(SecureComputingMode::Disabled) => "the kernel, which lacks process_vm_readv",
        _ => "a seccomp filter",
    }
}

fn ptrace_rule() -> String {
    match os::yama::scope() {
        None | Some(0) => "a security module's ptrace rules".into(),
        Some(1) => {
            "Yama, except within one run (kernel.yama.ptrace_scope is 1; 0 allows all)".into()
        }
        Some(scope) => format!("Yama (kernel.yama.ptrace_scope is {scope}; 0 allows them)"),
    }
}
