//! What the application is told.

use wire::Qpn;
use wire::cm::{LookupStatus, Offer, RejectReason};

use crate::{IdKey, Membership};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub id: IdKey,
    /// For a request, whose `id` is new, the id that listened.
    pub listener: Option<IdKey>,
    pub kind: EventKind,
    /// The whole field of the message, with its padding. It is empty if the event has none.
    pub private_data: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    AddrResolved,
    AddrError(AddrFailure),
    RouteResolved,
    /// A request to connect, or without an offer to look up a UD QP.
    ConnectRequest(Option<PeerOffer>),
    /// The peer has accepted. It waits for our QP to be made ready and the connection established.
    ConnectResponse(PeerOffer),
    Established,
    /// A look-up has found the service's UD QP.
    Found {
        qpn: Qpn,
        qkey: u32,
    },
    Unreachable(UnreachableCause),
    Rejected(RejectReason),
    Disconnected {
        timed_out: bool,
    },
    TimewaitExit,
    /// It only names the membership, so an event that is never read has nothing to release.
    Joined(Membership),
    /// A name has been looked up. An error has the resolver's status.
    Addrinfo(Result<(), i32>),
    /// The application's own.
    User {
        status: i32,
        argument: u64,
    },
    DeviceRemoval,
}

/// What the peer's request or reply says of its QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerOffer {
    pub offer: Offer,
    /// Zero in a reply, which has none.
    pub retry_count: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddrFailure {
    /// The route leaves through an interface that is not one of the process's devices.
    NoDevice,
    /// The port is down, or a partition or `--local` keeps the destination away.
    NoLink,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnreachableCause {
    TimedOut,
    Lookup(LookupStatus),
}

impl Event {
    /// The id whose destruction waits for this event to be acknowledged.
    pub fn charged_to(&self) -> IdKey {
        self.listener.unwrap_or(self.id)
    }
}

impl EventKind {
    /// The name that the application knows it by.
    pub fn name(self) -> &'static str {
        match self {
            Self::AddrResolved => "ADDR_RESOLVED",
            Self::AddrError(_) => "ADDR_ERROR",
            Self::RouteResolved => "ROUTE_RESOLVED",
            Self::ConnectRequest(_) => "CONNECT_REQUEST",
            Self::ConnectResponse(_) => "CONNECT_RESPONSE",
            Self::Established | Self::Found { .. } => "ESTABLISHED",
            Self::Unreachable(_) => "UNREACHABLE",
            Self::Rejected(_) => "REJECTED",
            Self::Disconnected { .. } => "DISCONNECTED",
            Self::TimewaitExit => "TIMEWAIT_EXIT",
            Self::Joined(_) => "MULTICAST_JOIN",
            Self::Addrinfo(Ok(())) => "ADDRINFO_RESOLVED",
            Self::Addrinfo(Err(_)) => "ADDRINFO_ERROR",
            Self::User { .. } => "USER",
            Self::DeviceRemoval => "DEVICE_REMOVAL",
        }
    }
}
