//! Talking to a node's agent, which is its first process, from anywhere in the cluster.
//!
//! A broker's abstract socket can be reached only from its own network namespace, and by its own user.
//! So an agent, or a run that root has started, also hands out connections to it on a socket that has a
//! path: the entrance.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::connection::{Buffer, Connection, Delivery, Envelope};
use crate::protocol::ToBroker;
use crate::rendezvous::{self, lost_or_io};
use crate::timeout::Timeout;
use crate::{Error, Node, Result, Settings};

#[derive(Debug, Serialize, Deserialize)]
pub enum ToAgent {
    /// With a file that describes the command, and then its three streams.
    Run,
    /// For the command of this connection, or for its whole process group.
    Signal { number: i32, to_group: bool },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromAgent {
    /// With a connection whose versions have been compared.
    Broker,
    Failed {
        errno: i32,
        message: String,
    },
    /// With the status that `wait` gave.
    Ended(i32),
}

/// Where a node's agent listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Agent {
    pub cluster: PathBuf,
    pub node: Node,
}

impl Agent {
    pub fn listen(&self) -> io::Result<OwnedFd> {
        os::unix::listen_in(&self.cluster, &self.node.to_string())
    }

    pub fn connect(&self) -> Result<Connection> {
        connect_in(&self.cluster, &self.node.to_string())?.ok_or(Error::NodeDown(self.node))
    }
}

/// The name of the entrance's socket.
pub fn entrance(node: Option<Node>) -> String {
    node.map_or("broker".into(), |node| format!("broker-{node}"))
}

/// Gets a connection to the broker from the entrance in `folder`.
pub(crate) fn enter(folder: &Path, node: Option<Node>) -> Result<Connection> {
    let gone = || node.map_or(Error::RunEnded, Error::NodeDown);
    let entrance = connect_in(folder, &entrance(node))?.ok_or_else(gone)?;
    let reply = match await_message(&entrance) {
        Err(Error::Lost) => return Err(gone()),
        reply => reply?,
    };
    match (reply.message, reply.fds.ok_or(Errno::MFILE)?.pop()) {
        (FromAgent::Broker, Some(socket)) => Ok(Connection::new(socket)),
        (FromAgent::Failed { message, .. }, _) => Err(io::Error::other(message).into()),
        _ => Err(Error::Unexpected),
    }
}

/// `None` if nobody listens on the socket `name` of this folder.
pub fn connect_in(folder: &Path, name: &str) -> io::Result<Option<Connection>> {
    Ok(os::unix::connect_in(folder, name)?.map(Connection::new))
}

/// Waits for some seconds at most.
pub fn await_message<T: DeserializeOwned>(connection: &Connection) -> Result<Envelope<T>> {
    rendezvous::next_message(connection, &mut Buffer::default(), &mut Timeout::new())
}

/// A connection to the broker of the calling process's host, for [`FromAgent::Broker`].
pub struct BrokerConnection(Connection);

impl BrokerConnection {
    /// It has the rights of `user`, who is in the run of `settings`.
    pub fn open(settings: &Settings, user: u32) -> Result<Self> {
        let mut connection = rendezvous::meet(settings, Duration::ZERO)?;
        if user != rustix::process::geteuid().as_raw() {
            let run = settings.run.ok_or(Error::RunEnded)?;
            let message = ToBroker::OnBehalfOf { uid: user, run };
            connection.send(&message, &[], Delivery::Reliable).map_err(lost_or_io)?;
        }
        Ok(Self(connection))
    }
}

impl AsFd for BrokerConnection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
