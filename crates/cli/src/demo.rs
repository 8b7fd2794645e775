//! `softverbs demo`: runs the `demo` crate's two halves as a run would.

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Subcommand;
use control::Settings;

use crate::session::{self, NO_DEVICES, Session};

const TIME_PER_MEASUREMENT: Duration = Duration::from_millis(300);

/// One of the demo's processes. Its standard input is a socket to the other.
#[derive(Subcommand)]
pub enum Peer {
    Client { milliseconds: u64 },
    Server,
}

impl Peer {
    pub fn play(self) -> Result<()> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        match self {
            Self::Client { milliseconds } => {
                ::demo::client(socket, Duration::from_millis(milliseconds))
            }
            Self::Server => ::demo::server(socket),
        }
    }
}

pub fn show(settings: Settings) -> Result<()> {
    let session = Session::start(settings)?;
    let settings = &session.settings;
    ensure!(!session::host(settings)?.devices(settings)?.is_empty(), NO_DEVICES);
    let report = measure(&session, TIME_PER_MEASUREMENT)?;
    let next = "Any RDMA program runs the same way: softverbs run -- ibv_devinfo";
    Ok(writeln!(io::stdout(), "{report}\n{next}")?)
}

/// Returns the client's report. The processes explain their own failures on standard error.
pub fn measure(session: &Session, each: Duration) -> Result<String> {
    let start = |arguments: &[&str], socket: UnixStream| -> Result<Child> {
        let mut command = session.command(std::env::current_exe()?)?;
        command.arg("demo-peer").args(arguments);
        let child = command.stdin(OwnedFd::from(socket)).stdout(Stdio::piped()).spawn();
        child.context("cannot start a process")
    };
    let (client_socket, server_socket) = UnixStream::pair()?;
    let mut server = start(&["server"], server_socket)?;
    let client = start(&["client", &each.as_millis().to_string()], client_socket)?;
    let (client, server) = (client.wait_with_output()?, server.wait()?);
    if !client.status.success() || !server.success() {
        bail!("the transfer failed (client: {}; server: {server})", client.status);
    }
    Ok(String::from_utf8(client.stdout)?)
}
