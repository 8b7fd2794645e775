//! Talking to a node's agent, which is its first process, from anywhere in the cluster.
//!
//! A broker's abstract socket can be reached only from its own network namespace. The agent listens
//! on a path, which every node sees, and hands out connections to its broker.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::connection::{Buffer, Connection, Delivery, Envelope};
use crate::rendezvous::{self, lost_or_io};
use crate::timeout::Timeout;
use crate::{Error, Node, Result, Settings};

#[derive(Debug, Serialize, Deserialize)]
pub enum ToAgent {
    Broker,
    /// With a file that describes the command, and then its three streams.
    Run,
    /// For the command of this connection, or for its whole process group.
    Signal {
        number: i32,
        to_group: bool,
    },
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

    pub(crate) fn broker(&self) -> Result<Connection> {
        let (agent, down) = (&mut self.connect()?, Error::NodeDown(self.node));
        let asked = agent.send(&ToAgent::Broker, &[], Delivery::Reliable).map_err(lost_or_io);
        let reply = match asked.and_then(|()| await_message(agent)) {
            Err(Error::Lost) => return Err(down),
            reply => reply?,
        };
        match (reply.message, reply.fds.and_then(|mut fds| fds.pop())) {
            (FromAgent::Broker, Some(socket)) => Ok(Connection::new(socket)),
            (FromAgent::Failed { message, .. }, _) => Err(io::Error::other(message).into()),
            _ => Err(Error::Unexpected),
        }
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

/// A connection to the broker of the calling process's node, for [`FromAgent::Broker`].
pub struct BrokerConnection(Connection);

impl BrokerConnection {
    pub fn open(settings: &Settings) -> Result<Self> {
        rendezvous::meet(settings, Duration::ZERO).map(Self)
    }
}

impl AsFd for BrokerConnection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
