//! Why a call is refused.

use wire::Gid;

use crate::{ConnectionState, IdState};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the id has been destroyed, by itself or with its channel")]
    NoSuchId,
    #[error("the event channel has been destroyed")]
    NoSuchChannel,
    #[error("the id's device has been removed, so it can only be destroyed")]
    DeviceRemoved,
    #[error("cannot {action} an id in state {state}")]
    IdState { action: &'static str, state: IdState },
    #[error("cannot {action} a connection in state {state}")]
    ConnectionState { action: &'static str, state: ConnectionState },
    #[error("the connection is already established")]
    AlreadyEstablished,
    #[error("{len} bytes of private data are more than the {limit} that this message holds")]
    PrivateData { len: usize, limit: usize },
    #[error("an interface MTU of {0} is too small for RoCE")]
    Mtu(u32),
    #[error("only an RC id has an ACK timeout")]
    NoAckTimeout,
    #[error("the id of a request has no events until it is accepted")]
    NotAccepted,
    #[error("the id is still looking up its last address")]
    LookingUp,
    #[error("only a UD id that is bound to a device can join a multicast group")]
    CannotJoin,
    #[error("{} is not a multicast address of the id's address family", .0.ip())]
    NotAGroup(Gid),
    #[error("the id has not joined {}", .0.ip())]
    NotJoined(Gid),
}
