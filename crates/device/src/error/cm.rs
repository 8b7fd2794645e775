//! Why the connection manager refuses a call.

use std::io;
use std::net::{IpAddr, SocketAddr};

use queue::QpState;
use rustix::io::Errno;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    State(#[from] cm::Error),
    #[error("{0} is not an address of this host")]
    NotLocal(IpAddr),
    #[error("{0} is not an address of this host, and --local keeps other hosts out")]
    NoLink(IpAddr),
    #[error("the port that has {0} is down")]
    PortDown(IpAddr),
    #[error("an injected partition cuts off {0}")]
    Partitioned(IpAddr),
    #[error("{address} is on {interface}, which is not one of this process's devices")]
    NoDevice { address: IpAddr, interface: Box<str> },
    #[error("the link-local address {0} needs a scope id")]
    NoScope(IpAddr),
    #[error("the source is not of the same address family as {}", .0.ip())]
    MixedFamilies(SocketAddr),
    #[error("port {0} needs CAP_NET_BIND_SERVICE")]
    PrivilegedPort(u16),
    #[error("there is no route to {destination}: {cause}")]
    NoRoute { destination: IpAddr, cause: io::Error },
    #[error("no packet can be sent to {peer}: {cause}")]
    NoWire { peer: IpAddr, cause: Box<crate::Error> },
    #[error("the id has no QP, so the parameters must name one")]
    NoQp,
    #[error("the id already has {0}")]
    AlreadyHas(&'static str),
    #[error("{name} is {depth}, but the device allows {most}")]
    TooDeep { name: &'static str, depth: u8, most: u8 },
    #[error("the id has no device yet: bind it to an address, or resolve one")]
    Unbound,
    #[error("the id has not begun to connect")]
    NotConnected,
    #[error("there are no attributes for {0} at this stage of the connection")]
    NoAttributes(QpState),
    #[error("the id is {}synchronous", if *.0 { "already " } else { "not " })]
    Synchronous(bool),
    #[error("there is no option {name} at level {level}")]
    NoOption { level: i32, name: i32 },
    #[error("the peer answered with the ECE options of vendor {0:#x}, which we did not offer")]
    ForeignEce(u32),
    #[error("no look-up by rdma_resolve_addrinfo has succeeded for the id")]
    NoAddrinfo,
    #[error("the next event is not a request; it is in the listener's `event`")]
    NotARequest,
}

impl Refusal {
    pub fn errno(&self) -> Errno {
        match self {
            Self::State(cm::Error::AlreadyEstablished) => Errno::ISCONN,
            Self::NotLocal(_) | Self::State(cm::Error::NotJoined(_)) => Errno::ADDRNOTAVAIL,
            Self::State(cm::Error::DeviceRemoved) => Errno::NXIO,
            Self::NoLink(_) => Errno::HOSTUNREACH,
            Self::NoDevice { .. } => Errno::NODEV,
            Self::PrivilegedPort(_) => Errno::ACCESS,
            Self::NoRoute { cause, .. } => Errno::from_io_error(cause).unwrap_or(Errno::NETUNREACH),
            Self::NoWire { cause, .. } => Errno::from_raw_os_error(cause.errno()),
            Self::NoAddrinfo => Errno::NOENT,
            Self::NoOption { .. } => Errno::NOSYS,
            _ => Errno::INVAL,
        }
    }

    /// Programs notify and disconnect whatever state they are in. libfabric binds to every address
    /// to find the devices, and a link-local one makes none.
    pub fn is_routine(&self) -> bool {
        match self {
            Self::State(cm::Error::AlreadyEstablished) | Self::NotConnected => true,
            Self::NoDevice { address: IpAddr::V6(address), .. } => address.is_unicast_link_local(),
            _ => false,
        }
    }
}

impl From<cm::Error> for crate::Error {
    fn from(error: cm::Error) -> Self {
        Self::Cm(error.into())
    }
}
