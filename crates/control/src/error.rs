//! What can go wrong between a process and its broker.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use rustix::io::Errno;

use crate::Node;
use crate::protocol::{Refusal, Version};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{variable}={value:?} is not valid: {reason}")]
    Setting { variable: &'static str, value: String, reason: String },
    #[error(
        "device {device} is to use interface {interface}, which does not exist (there are: {known})"
    )]
    NoSuchInterface { device: String, interface: String, known: String },
    #[error(
        "cannot start a broker, because SOFTVERBS_EXE is not set; use `softverbs run` or `softverbs env`"
    )]
    NoExecutable,
    #[error(
        "this process has softverbs' libraries, but has lost its SOFTVERBS_ variables and is no descendant of a run; pass them on, or start it with `softverbs run`"
    )]
    NoSettings,
    #[error("cannot start `{} broker`: {cause}", executable.display())]
    Spawn { executable: PathBuf, cause: io::Error },
    #[error("the broker exits as soon as it starts; `softverbs broker` shows why")]
    BrokerFails,
    #[error(
        "socket @{socket} belongs to user {owner}, and not to us; set SOFTVERBS_INSTANCE to use another"
    )]
    ForeignBroker { socket: String, owner: u32 },
    #[error(
        "the running broker is {theirs} and this is {ours}; end the programs that use it, or set SOFTVERBS_INSTANCE to start another"
    )]
    Version { ours: Version, theirs: Version },
    #[error("the broker has not answered for {0:?}; is it stopped?")]
    Unresponsive(Duration),
    #[error("{0} is down; `softverbs fault start,node={0}` starts it")]
    NodeDown(Node),
    #[error("this process has changed user, and root's run that it was in has ended")]
    RunEnded,
    #[error("the connection to the broker was lost")]
    Lost,
    #[error("the broker sent an unexpected message")]
    Unexpected,
    #[error(
        "this user has more descriptors in flight than `ulimit -n` allows, counting the sockets of UDP port 4791; raise that limit"
    )]
    DescriptorsInFlight,
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("cannot talk to the broker: {0}")]
    Io(#[from] io::Error),
}

impl Error {
    /// The nearest errno, for a C caller.
    pub fn errno(&self) -> i32 {
        let errno = match self {
            Self::Setting { .. } => Errno::INVAL,
            Self::NoSuchInterface { .. } => Errno::NODEV,
            Self::NoExecutable | Self::NoSettings => Errno::NOENT,
            Self::Spawn { cause, .. } | Self::Io(cause) => {
                Errno::from_io_error(cause).unwrap_or(Errno::IO)
            }
            Self::ForeignBroker { .. } => Errno::ACCESS,
            Self::Version { .. } | Self::Unexpected => Errno::PROTO,
            Self::NodeDown(_) | Self::RunEnded => Errno::HOSTDOWN,
            Self::Unresponsive(_) => Errno::TIMEDOUT,
            Self::BrokerFails | Self::Lost => Errno::IO,
            Self::DescriptorsInFlight => Errno::TOOMANYREFS,
            Self::Refused(refusal) => refusal.errno(),
        };
        errno.raw_os_error()
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::Io(errno.into())
    }
}
