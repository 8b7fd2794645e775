//! The per-user stand-in for the kernel.
//!
//! One thread serves every process of a user and a network namespace, and never waits for any of
//! them. It holds nothing that its clients could not tell a successor.

#![forbid(unsafe_code)]

mod clients;
mod cm_router;
mod counters;
mod faults;
mod group;
mod multicast;
mod on_exit_messages;
mod other_users;
mod peers;
mod ports;
mod qp1;
mod requests;
mod runs;
mod server;
mod slots;
mod tables;

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use control::Settings;
use rustix::process::{Resource, Rlimit};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a broker already listens on @{0}")]
    AlreadyRunning(String),
    #[error("cannot read the network interfaces: {0}")]
    Interfaces(io::Error),
    #[error("the broker failed: {0}")]
    Io(#[from] io::Error),
}

/// Serves until shortly after the last client has left.
///
/// A client that starts the broker passes it the listening socket as its standard input.
pub fn serve(settings: &Settings) -> Result<()> {
    // Each client costs several descriptors, and those in flight count against the limit too.
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    server::Broker::new(settings, listener(settings)?)?.run()
}

fn listener(settings: &Settings) -> Result<OwnedFd> {
    let name = settings.broker_socket();
    if os::unix::is_bound_to(io::stdin(), &name) {
        return Ok(io::stdin().as_fd().try_clone_to_owned()?);
    }
    os::unix::listen(&name)?.ok_or(Error::AlreadyRunning(name))
}
