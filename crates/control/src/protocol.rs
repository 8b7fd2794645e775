//! The messages between a process and the broker.
//!
//! Each side first sends its [`Version`]. After that the process sends [`ToBroker`] and the broker
//! [`FromBroker`].

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use wire::Slot;
use wire::cm::Datagram;

use crate::stats::Totals;
use crate::{
    ActiveFaults, CmAction, Effect, FaultSpec, Finding, Host, Injection, LinkChoice, MemberKey,
    Moment, MulticastGroup, Owner, PortClaim, PortHolder, Profile, Reception, RunId, Scope,
};

/// The most descriptors in a `PeerInfo`.
pub const MAX_PEER_INFO_FDS: usize = 4;

/// The one message whose encoding never changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    /// Goes up with every change to these messages or to the memory that peers share.
    pub protocol: u32,
    pub release: String,
}

impl Version {
    pub fn ours() -> Self {
        Self { protocol: 10, release: env!("CARGO_PKG_VERSION").to_owned() }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "softverbs {} (protocol {})", self.release, self.protocol)
    }
}

/// Matches a reply to its call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallId(pub u64);

/// Who a process is. Its descriptors are those of the peer info, its record file, then a pidfd if
/// the kernel gave one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub peer_info: Vec<u8>,
    pub peer_info_fds: usize,
    pub reach: Reach,
    pub owner: Owner,
    pub run: Option<RunId>,
    pub outer_runs: Vec<RunId>,
    /// What it has heard of its run's faults, from earlier brokers.
    pub faults: ActiveFaults,
}

/// Where a process's CM messages may go and come from, as its settings say.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Reach {
    pub link: LinkChoice,
    pub local: bool,
    /// Whether an interface that gets an address later becomes one of its devices.
    pub default_devices: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToBroker {
    Call(CallId, Call),
    /// The first message of a process whose earlier broker has gone. It has the descriptors of
    /// the identity, and `host` is the last that the process saw.
    Resume {
        slot: Slot,
        identity: Identity,
        host: Host,
    },
    /// Its descriptors are an `InFlightFds`, which has the earlier broker's sockets on the RoCEv2 port.
    InFlightSockets,
    /// The process has told this broker all that it held under the earlier one.
    Resumed,
    /// The descriptors of an introduction did not arrive, so the pair may be introduced again.
    Forget(Slot),
    Cm(Vec<CmAction>),
    /// The first message of `softverbs run`. Its descriptor is a pidfd, if the kernel gave one.
    Monitor {
        run: RunId,
        owner: Owner,
        /// Whether it wants the run's findings, and the record file of each process that ends.
        audit: bool,
        /// What earlier brokers have told it in [`FromBroker::Counted`].
        counted: Totals,
    },
    /// The first message of a connection that root is about to pass to a process of its run.
    OnBehalfOf {
        uid: u32,
        run: RunId,
    },
    FaultTaken(Moment),
    /// Like [`Call::Report`], for one who cannot wait.
    Mention(Finding),
    /// Its descriptors are a request for statistics, for the broker to pass to that process.
    StatsSnapshot(MemberKey),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    Host,
    PortStatus,
    Attach(Identity),
    /// Asks for the socket that gets the packets for our slot.
    OpenWire,
    Introduce {
        slot: Slot,
        shared_len: u64,
    },
    /// With up to `spares` more of the same, each for [`PortHolder::of_spare`].
    Claim {
        holder: PortHolder,
        claim: PortClaim,
        spares: u8,
    },
    /// The next change to any group then brings [`FromBroker::GroupsChanged`].
    Members(MulticastGroup),
    /// The next process or run in the order of their keys. Each reply has room for one's files.
    MemberAfter(MemberKey),
    /// With its seed. The reply comes once the fault has been taken.
    Inject(Scope, FaultSpec, u64),
    /// For the monitor of the process's run.
    Report(Vec<Finding>),
    /// The reply follows all that there is to tell of the run's processes that have ended.
    FlushEvents,
    /// Processes that have ended count too, unless the scope is a single one.
    Counters(Scope),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromBroker {
    Reply(CallId, Result<Reply, Refusal>),
    Host(Host),
    /// Its descriptors are the socket for the process's packets, then, for the broker's own user, an
    /// `InFlightFds` that keeps every process's socket open.
    Wire,
    /// Its descriptors are the socket, the shared memory, then those of the peer info.
    Peer {
        slot: Slot,
        first: bool,
        peer_info: Vec<u8>,
    },
    Cm {
        datagram: Box<Datagram>,
        listener: Option<PortHolder>,
    },
    /// In place of [`Self::Peer`], for a process of another user. Only packets reach it.
    PeerOfOtherUser(Slot),
    PeerLeft(Slot),
    Survivors(Vec<Slot>),
    GroupsChanged,
    Fault(Injection),
    /// Its descriptors are a request for statistics.
    StatsSnapshot,
    Findings(Vec<Finding>),
    /// A process of an audited run has ended or detached. Its descriptor is the record file.
    Departed(Owner),
    /// The counters of all the run's processes that have ended or detached so far.
    Counted(Totals),
    /// The broker is about to close the connection. This answers every call that is under way.
    Dismissed(Refusal),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Host(Host),
    PortStatus(PortStatus),
    /// Its one descriptor holds the slot's name.
    Attached {
        slot: Slot,
        host: Host,
        faults: ActiveFaults,
        /// The process's place in its run, from 1.
        ordinal: u32,
    },
    Member(Option<Profile>),
    Injected(Effect),
    Done,
    Counters(Totals),
    Introduced(bool),
    WireOpened,
    Claimed {
        holder: PortHolder,
        claim: PortClaim,
        spares: Vec<PortClaim>,
    },
    Members(MulticastGroup, Vec<(Slot, Reception)>),
}

/// The state of the RoCEv2 port, unless somebody else has it.
#[derive(Debug, Serialize, Deserialize)]
pub enum PortStatus {
    Free,
    Open { discards: BTreeMap<Discard, u64> },
}

/// Why the broker dropped a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Discard {
    Truncated,
    Icrc,
    Malformed,
    Pkey,
    UnknownQp,
    Qkey,
    NotCm,
    Address,
    Overload,
}

impl fmt::Display for Discard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Truncated => "truncated",
            Self::Icrc => "with a wrong ICRC",
            Self::Malformed => "with an unknown opcode or a wrong length",
            Self::Pkey => "with a wrong P_Key",
            Self::UnknownQp => "for an unknown QP",
            Self::Qkey => "with a wrong Q_Key",
            Self::NotCm => "with no CM message inside",
            Self::Address => "with a false address",
            Self::Overload => "for a listener that is not reading",
        })
    }
}

/// Why the broker did not do what a call asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("all {} slots are leased: too many processes use RDMA at once", Slot::COUNT - 1)]
    NoSlot,
    #[error("UDP port 4791 is taken, by the kernel's rdma_rxe or by another program")]
    PortTaken,
    #[error(
        "UDP port 4791 is taken by softverbs, for another user, another SOFTVERBS_INSTANCE or a stopped process whose broker was killed"
    )]
    PortLocked,
    #[error(
        "the sockets on UDP port 4791, or this user's other descriptors in flight, do not fit the broker's limit of {limit} descriptors; raise `ulimit -Hn`"
    )]
    Descriptors { limit: u64 },
    #[error("port {port} is already bound on {holder}")]
    PortInUse { port: u16, holder: IpAddr },
    #[error("port {port} is already bound on {holder}, and a wildcard shares its port with nobody")]
    WildcardConflict { port: u16, holder: IpAddr },
    #[error("the run has {} faults already; `softverbs fault clear` ends them", ActiveFaults::MOST)]
    TooManyFaults,
    #[error("shared memory does not fit the `ulimit -f` that the broker was started with")]
    FileSize,
    #[error("every ephemeral port is in use")]
    NoPort,
    #[error("the broker ran out of a resource: {}", std::io::Error::from_raw_os_error(*.0))]
    System(i32),
}

impl Refusal {
    pub(crate) fn errno(&self) -> Errno {
        match self {
            Self::PortTaken | Self::PortLocked => Errno::ADDRINUSE,
            Self::Descriptors { .. } => Errno::MFILE,
            Self::NoSlot => Errno::USERS,
            Self::FileSize => Errno::FBIG,
            Self::TooManyFaults => Errno::NOSPC,
            Self::PortInUse { .. } => Errno::ADDRINUSE,
            Self::WildcardConflict { .. } | Self::NoPort => Errno::ADDRNOTAVAIL,
            Self::System(errno @ 1..4096) => Errno::from_raw_os_error(*errno),
            Self::System(_) => Errno::IO,
        }
    }
}

impl From<std::io::Error> for Refusal {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::FileTooLarge => Self::FileSize,
            _ => Self::System(error.raw_os_error().unwrap_or_default()),
        }
    }
}
