//! An `rdma_cm_id`: its addresses, options and state.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;

use wire::cm::{CommId, Ece, Path, PortSpace, TimeCode};
use wire::{Gid, Mtu, Qpn};

use crate::{ChannelKey, Error, Event, EventKind, Mark, Result};

/// Names an id within its process. Keys are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct IdKey(pub u64);

/// Linux's states, less those of resolutions in progress: ours finish within the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdState {
    Idle,
    AddrBound,
    AddrResolved,
    RouteResolved,
    Listen,
    Connect,
    Disconnect,
    DeviceRemoval,
}

impl fmt::Display for IdState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Idle => "IDLE",
            Self::AddrBound => "ADDR_BOUND",
            Self::AddrResolved => "ADDR_RESOLVED",
            Self::RouteResolved => "ROUTE_RESOLVED",
            Self::Listen => "LISTEN",
            Self::Connect => "CONNECT",
            Self::Disconnect => "DISCONNECT",
            Self::DeviceRemoval => "DEVICE_REMOVAL",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpType {
    Rc,
    Ud,
}

/// Where an address is: a device, which is the caller's own value, and one of its GIDs.
#[derive(Clone, Debug)]
pub struct Port<D> {
    pub device: D,
    pub guid: u64,
    pub gid: Gid,
    /// Lowered to the route's, once the peer is known to be another host.
    pub interface_mtu: u32,
    pub hop_limit: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub path: Path,
    pub mtu: Mtu,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub traffic_class: u8,
    pub reuse_address: bool,
    /// Whether a wildcard covers only its own family. `None` leaves that to the host's default.
    pub only_family: Option<bool>,
    pub ack_timeout: Option<TimeCode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdOption {
    TrafficClass(u8),
    ReuseAddress(bool),
    OnlyFamily(bool),
    AckTimeout(TimeCode),
}

/// One joining of a multicast group. It lives in its id, and uses that id's port and GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Membership {
    pub group: Gid,
    pub send_only: bool,
    /// The application's own value, which comes back with the event.
    pub context: usize,
    /// Tells it from another joining of the same group.
    pub(crate) since: Mark,
}

#[derive(Debug)]
pub struct Id<D> {
    pub space: PortSpace,
    pub qp_type: QpType,
    pub state: IdState,
    pub options: Options,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    /// `None` until the id has an address other than a wildcard.
    pub port: Option<Port<D>>,
    pub peer_gid: Option<Gid>,
    pub route: Option<Route>,
    /// The QP with which it has connected or accepted.
    pub qpn: Option<Qpn>,
    /// What the application offers its peer.
    pub ece: Ece,
    /// Oldest first.
    pub memberships: Vec<Membership>,
    pub(crate) channel: ChannelKey,
    pub(crate) connection: Option<CommId>,
    /// How many more requests may wait unread.
    pub(crate) backlog_room: u32,
    /// Requests from this host that wait for such room, oldest first.
    pub(crate) overflow: VecDeque<Event>,
    /// Whether the resolver is at work for the id.
    pub(crate) looking_up: bool,
    /// The id of a request has no events until it is accepted.
    pub(crate) muted: bool,
}

impl<D> Id<D> {
    pub(crate) fn new(channel: ChannelKey, space: PortSpace, qp_type: QpType) -> Self {
        Self {
            space,
            qp_type,
            state: IdState::Idle,
            options: Options::default(),
            local: None,
            peer: None,
            port: None,
            peer_gid: None,
            route: None,
            ece: Ece::default(),
            memberships: Vec::new(),
            channel,
            connection: None,
            backlog_room: 0,
            overflow: VecDeque::new(),
            looking_up: false,
            muted: false,
            qpn: None,
        }
    }

    /// Refuses `action` unless the id is in one of `states`.
    pub fn require(&self, action: &'static str, states: &[IdState]) -> Result<()> {
        if states.contains(&self.state) { Ok(()) } else { Err(self.refuse(action)) }
    }

    pub(crate) fn refuse(&self, action: &'static str) -> Error {
        Error::IdState { action, state: self.state }
    }

    pub(crate) fn set_option(&mut self, option: IdOption) -> Result<()> {
        match option {
            IdOption::TrafficClass(class) => self.options.traffic_class = class,
            IdOption::ReuseAddress(true) if self.state == IdState::Listen => {
                return Err(self.refuse("set REUSEADDR on"));
            }
            IdOption::ReuseAddress(false) if self.state != IdState::Idle => {
                return Err(self.refuse("clear REUSEADDR on"));
            }
            IdOption::ReuseAddress(reuse) => self.options.reuse_address = reuse,
            IdOption::OnlyFamily(only) => {
                self.require("set AFONLY on", &[IdState::Idle, IdState::AddrBound])?;
                self.options.only_family = Some(only);
            }
            IdOption::AckTimeout(_) if self.qp_type != QpType::Rc => {
                return Err(Error::NoAckTimeout);
            }
            IdOption::AckTimeout(timeout) => self.options.ack_timeout = Some(timeout),
        }
        Ok(())
    }

    /// Takes in what the id's connection reports, and says whether the application hears of it.
    pub(crate) fn admit(&mut self, event: EventKind) -> bool {
        let heard = match (self.state, event) {
            (IdState::Connect, EventKind::Disconnected { .. }) => {
                self.state = IdState::Disconnect;
                true
            }
            (state, EventKind::TimewaitExit) => state == IdState::Disconnect,
            (state, _) => state == IdState::Connect,
        };
        heard && !self.muted
    }
}
