//! Why a call failed.

mod cm;
mod misuse;
mod multicast;

use std::io;

use control::Limit;
use control::records::Label;
use queue::{ErrorKind, KeyError, QpState};
use rustix::io::Errno;
use wire::Gid;

pub use self::cm::Refusal;
pub use self::multicast::MulticastError;
use crate::Kind;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Queue(#[from] queue::Error),
    #[error(transparent)]
    Control(Box<control::Error>),
    #[error(transparent)]
    Cm(#[from] Refusal),
    #[error(transparent)]
    Multicast(#[from] MulticastError),
    #[error(transparent)]
    System(#[from] io::Error),
    #[error("{0} is null")]
    Null(&'static str),
    #[error("{name} is {value}, which is not valid")]
    Invalid { name: &'static str, value: i64 },
    #[error("{0} is not supported")]
    Unsupported(&'static str),
    #[error("the {0} belongs to another context")]
    OtherContext(Kind),
    #[error("the object belongs to the parent process; fork or daemonize before making it")]
    Inherited,
    #[error("the {0} has been destroyed already")]
    Destroyed(&'static str),
    #[error("the event has been acknowledged already")]
    Acknowledged,
    #[error("the id was read from an event after rdma_ack_cm_event had freed that; copy it first")]
    IdOfAcknowledged,
    #[error("it is still used by {}; destroy {} first", list(.users), if .users.len() == 1 { "that" } else { "those" })]
    Busy { users: Vec<Label> },
    #[error("{0} must come first")]
    NotStarted(&'static str),
    #[error("the QP is in {0}; move it to RTS before posting sends")]
    BuiltBeforeRts(QpState),
    #[error("the domain must {}be a parent domain", if *.wanted { "" } else { "not " })]
    ParentDomain { wanted: bool },
    #[error("ibv_bind_mw binds windows of type 1, and work requests those of type 2")]
    WindowType,
    #[error("a QP can only use a basic SRQ; an XRC request names its SRQ by number")]
    XrcSrq,
    #[error("the file has a domain already, and oflags has O_EXCL")]
    XrcdExists,
    #[error("the file has no domain in this process, and oflags lacks O_CREAT")]
    NoXrcd,
    #[error("{0}")]
    Advice(Box<KeyError>),
    #[error("only a region of the program's own memory can be changed")]
    NotHostMemory,
    #[error("a region of device memory must be IBV_ACCESS_ZERO_BASED, and not on demand")]
    DeviceMemoryAccess,
    #[error("{len} bytes of device memory are wanted, but only {left} are left")]
    NoDeviceMemory { len: u64, left: u64 },
    #[error("{len} bytes at offset {offset} are not all inside its {size} bytes")]
    OutsideDeviceMemory { offset: u64, len: u64, size: u64 },
    #[error("the {len} bytes at addr are not all inside the buffer of {size}")]
    OutsideBuffer { len: u64, size: u64 },
    #[error("offset {offset} and length {len} must be multiples of 4")]
    UnalignedCopy { offset: u64, len: u64 },
    /// The application is feeling for a limit that no query tells.
    #[error(transparent)]
    Probe(queue::Error),
    #[error("this process has reached the limit of {most} of kind {kind}")]
    TooMany { kind: Kind, most: u32 },
    #[error("device {} is gone", control::Name::from(&**.0))]
    DeviceGone(String),
    #[error("the context has had DEVICE_FATAL: destroy its objects, and open the device again")]
    DeviceFailed,
    #[error("{len} bytes at {start:#x} are not all mapped for {}", if *.write { "writing" } else { "reading" })]
    Inaccessible { start: u64, len: u64, write: bool },
    #[error("a Q_Key with its top bit set needs CAP_NET_RAW")]
    ControlledQkey,
    #[error("RoCE needs a GID: set is_global, and pick an index from `softverbs gids`")]
    NoGid,
    #[error("GID index {0} is empty; `softverbs gids` lists those in use")]
    EmptyGid(u32),
    #[error("GID {0} is not in the table of this device")]
    NotOurGid(Gid),
    #[error("source GID {source_gid} cannot reach GID {destination}; {advice}")]
    GidMismatch { source_gid: Gid, destination: Gid, advice: String },
    #[error("GID index {index} ({source_gid}) cannot reach {destination}: {cause}; {advice}")]
    NoRoute { index: u8, source_gid: Gid, destination: Gid, cause: io::Error, advice: String },
    #[error("GID {0} is not an address of this host, and --local keeps other hosts out")]
    NotLocal(Gid),
    #[error("this process has too many open descriptors to reach its peer")]
    PeerNotLinked,
    #[error("a fault was injected")]
    Injected(i32),
    #[error("it needs {value}, but the {set_by} {}={most} allows no more", .limit.name())]
    OverLimit { limit: Limit, value: u64, most: u64, set_by: &'static str },
    #[error("softverbs has a bug: see the panic message above")]
    Panic,
}

impl Error {
    pub fn invalid(name: &'static str, value: impl TryInto<i64>) -> Self {
        Self::Invalid { name, value: value.try_into().unwrap_or(i64::MAX) }
    }

    pub fn errno(&self) -> i32 {
        let errno = match self {
            Self::Control(error) => return error.errno(),
            Self::Injected(errno) => return *errno,
            Self::OverLimit { limit, .. } if limit.is_a_supply() => Errno::NOMEM,
            Self::OverLimit { .. } => Errno::INVAL,
            Self::Cm(refusal) => refusal.errno(),
            Self::Multicast(error) => error.errno(),
            Self::System(error) => Errno::from_io_error(error).unwrap_or(Errno::IO),
            Self::Queue(error) | Self::Probe(error) => match error.kind() {
                ErrorKind::Invalid => Errno::INVAL,
                ErrorKind::NoRoom => Errno::NOMEM,
                ErrorKind::BadAddress => Errno::FAULT,
            },
            Self::Null(_)
            | Self::Invalid { .. }
            | Self::OtherContext(_)
            | Self::Destroyed(_)
            | Self::Acknowledged
            | Self::IdOfAcknowledged
            | Self::NotStarted(_)
            | Self::BuiltBeforeRts(_)
            | Self::ParentDomain { .. }
            | Self::WindowType
            | Self::XrcSrq
            | Self::XrcdExists
            | Self::NotHostMemory
            | Self::DeviceMemoryAccess
            | Self::OutsideBuffer { .. }
            | Self::UnalignedCopy { .. }
            | Self::NoGid
            | Self::NotOurGid(_)
            | Self::GidMismatch { .. } => Errno::INVAL,
            Self::Unsupported(_) => Errno::OPNOTSUPP,
            Self::Inherited | Self::DeviceGone(_) | Self::DeviceFailed | Self::Panic => Errno::IO,
            Self::Busy { .. } => Errno::BUSY,
            Self::NoXrcd => Errno::AGAIN,
            Self::TooMany { .. } | Self::NoDeviceMemory { .. } => Errno::NOMEM,
            Self::Inaccessible { .. } | Self::Advice(_) | Self::OutsideDeviceMemory { .. } => {
                Errno::FAULT
            }
            Self::ControlledQkey => Errno::PERM,
            Self::EmptyGid(_) => Errno::NODATA,
            Self::NotLocal(_) | Self::NoRoute { .. } => Errno::NETUNREACH,
            Self::PeerNotLinked => Errno::MFILE,
        };
        errno.raw_os_error()
    }

    /// Whether correct programs meet this error, so that it deserves no message.
    pub(crate) fn is_routine(&self) -> bool {
        match self {
            Self::Unsupported(_) | Self::Probe(_) => true,
            // Open MPI, for one, posts until a queue is full.
            Self::Queue(queue::Error::QueueFull { .. }) => true,
            Self::Cm(refusal) => refusal.is_routine(),
            _ => false,
        }
    }
}

fn list(users: &[Label]) -> String {
    const MOST: usize = 8;
    let names: Vec<_> = users.iter().take(MOST).map(Label::to_string).collect();
    match users.len() {
        0 => "an object that another thread is making or destroying".into(),
        1..=MOST => names.join(", "),
        all => format!("{} and {} more", names.join(", "), all - MOST),
    }
}

impl From<control::Error> for Error {
    fn from(error: control::Error) -> Self {
        Self::Control(Box::new(error))
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::System(errno.into())
    }
}
