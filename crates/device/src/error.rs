//! Why a call failed.

use std::io;

use queue::ErrorKind;
use rustix::io::Errno;
use wire::Gid;

use crate::Kind;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Queue(#[from] queue::Error),
    #[error(transparent)]
    Control(Box<control::Error>),
    #[error(transparent)]
    Cm(#[from] crate::cm::Refusal),
    #[error(transparent)]
    Multicast(#[from] crate::engine::multicast::MulticastError),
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
    #[error("the object belongs to the parent process")]
    Inherited,
    #[error("the {kind} is still used by {users} other object(s)")]
    Busy { kind: Kind, users: usize },
    #[error("this process has reached the limit of {} of kind {}", crate::limit(*.0), .0)]
    TooMany(Kind),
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
            Self::Cm(refusal) => refusal.errno(),
            Self::Multicast(error) => error.errno(),
            Self::System(error) => Errno::from_io_error(error).unwrap_or(Errno::IO),
            Self::Queue(error) => match error.kind() {
                ErrorKind::Invalid => Errno::INVAL,
                ErrorKind::NoRoom => Errno::NOMEM,
                ErrorKind::BadAddress => Errno::FAULT,
                ErrorKind::Unsupported => Errno::OPNOTSUPP,
            },
            Self::Null(_)
            | Self::Invalid { .. }
            | Self::OtherContext(_)
            | Self::NoGid
            | Self::NotOurGid(_)
            | Self::GidMismatch { .. } => Errno::INVAL,
            Self::Unsupported(_) => Errno::OPNOTSUPP,
            Self::Inherited | Self::DeviceGone(_) | Self::DeviceFailed | Self::Panic => Errno::IO,
            Self::Busy { .. } => Errno::BUSY,
            Self::TooMany(_) => Errno::NOMEM,
            Self::Inaccessible { .. } => Errno::FAULT,
            Self::ControlledQkey => Errno::PERM,
            Self::EmptyGid(_) => Errno::NODATA,
            Self::NotLocal(_) | Self::NoRoute { .. } => Errno::NETUNREACH,
            Self::PeerNotLinked => Errno::MFILE,
        };
        errno.raw_os_error()
    }

    /// Whether correct programs meet this error, so that it deserves no message.
    pub fn is_routine(&self) -> bool {
        matches!(self, Self::Unsupported(_) | Self::Queue(queue::Error::QueueFull { .. }))
            || matches!(self, Self::Cm(refusal) if refusal.is_routine())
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
