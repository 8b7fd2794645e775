//! The record that a process keeps of each of its objects and GID references.
//!
//! The process writes them to a [`RecordFile`], which the broker holds too. So anybody can take a
//! [`Snapshot`] without the process's help, even once it is dead. A record is a copy of all that
//! it says, and refers to nothing in the process's memory.

mod cell;
mod counter_cell;
mod owed_ack;
mod record_file;
mod snapshot;

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use wire::cm::PortSpace;

pub use self::counter_cell::{CounterCell, add_counters};
pub use self::owed_ack::{OwedAck, owed_acks};
pub use self::record_file::{Entry, RecordFile, announce};
pub use self::snapshot::Snapshot;
use crate::{GidEntry, Name};

/// The types of object, which are spelled as `rdma res` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    Context,
    Pd,
    Mr,
    Cq,
    Qp,
    Srq,
    Ah,
    Channel,
    CmId,
    CmChannel,
    Mw,
    Dm,
    Td,
    Xrcd,
}

impl Kind {
    pub const ALL: [Self; 14] = {
        use Kind::*;
        [Context, Pd, Mr, Cq, Qp, Srq, Ah, Channel, CmId, CmChannel, Mw, Dm, Td, Xrcd]
    };

    /// Those that `rdma res` counts, in its order.
    pub const TRACKED_BY_LINUX: [Self; 7] =
        [Self::Pd, Self::Cq, Self::Qp, Self::CmId, Self::Mr, Self::Context, Self::Srq];

    pub fn name(self) -> &'static str {
        match self {
            Self::Context => "ctx",
            Self::Pd => "pd",
            Self::Mr => "mr",
            Self::Cq => "cq",
            Self::Qp => "qp",
            Self::Srq => "srq",
            Self::Ah => "ah",
            Self::Channel => "comp_channel",
            Self::CmId => "cm_id",
            Self::CmChannel => "cm_channel",
            Self::Mw => "mw",
            Self::Dm => "dm",
            Self::Td => "td",
            Self::Xrcd => "xrcd",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Names an object within its process. A QP goes by its QPN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Label {
    pub kind: Kind,
    pub id: u64,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.id)
    }
}

/// Stands for a device's name, which a record file holds only once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DeviceKey(u32);

/// Stands for the path of a program or library, in the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ModuleKey(u32);

/// For whom an object was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    #[default]
    Application,
    /// librdmacm made it for itself, so it is never the application's leak.
    Library,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    pub label: Label,
    pub origin: Origin,
    /// An event channel has none, nor has a CM id before it has an address.
    pub device: Option<DeviceKey>,
    /// The id of its context. The connection manager's objects have none.
    pub context: Option<u32>,
    pub detail: Detail,
    /// Objects that it keeps busy, besides those in its detail.
    pub also_uses: Vec<Label>,
}

impl Object {
    /// The objects that cannot be destroyed before this one.
    pub fn uses(&self) -> impl Iterator<Item = Label> {
        let used = match &self.detail {
            Detail::Mr { pd, .. } | Detail::Srq { pd, .. } | Detail::Ah { pd, .. } => {
                vec![(Kind::Pd, Some(*pd))]
            }
            Detail::Cq { channel, .. } => vec![(Kind::Channel, *channel)],
            Detail::Qp(qp) => vec![
                (Kind::Pd, Some(qp.pd)),
                (Kind::Cq, Some(qp.send_cq)),
                (Kind::Cq, Some(qp.recv_cq)),
                (Kind::Srq, qp.srq),
            ],
            _ => Vec::new(),
        };
        let used = used.into_iter().filter_map(|(kind, id)| Some(Label { kind, id: id?.into() }));
        used.chain(self.also_uses.iter().copied())
    }
}

/// What only some kinds of object have. Other objects are given by their ids.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detail {
    #[default]
    None,
    Mr {
        pd: u32,
        key: u32,
        start: u64,
        len: u64,
    },
    Cq {
        entries: u32,
        channel: Option<u32>,
    },
    Qp(QpDetail),
    Srq {
        pd: u32,
        depth: u32,
    },
    Ah {
        pd: u32,
        destination: wire::Gid,
    },
    CmId(CmIdDetail),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpDetail {
    /// 0 for what an XRC QP lacks.
    pub pd: u32,
    pub send_cq: u32,
    pub recv_cq: u32,
    pub srq: Option<u32>,
    pub qp_type: String,
    pub state: String,
    pub send_depth: u32,
    pub recv_depth: u32,
    /// The PSNs as the application set them, since the data path keeps no record.
    pub sq_psn: u32,
    pub rq_psn: u32,
    pub peer: Option<Peer>,
}

/// The other end of a connected QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub qpn: u32,
    pub gid: wire::Gid,
    pub by_packets: bool,
    /// Whether it is on another host.
    pub is_remote: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CmIdDetail {
    pub state: String,
    pub space: PortSpace,
    /// That of its QP, once it has begun to connect.
    pub qpn: Option<u32>,
    pub qp_type: String,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
}

/// A reference to an entry of a GID table, which keeps its slot from being reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub device: DeviceKey,
    pub entry: GidEntry,
    pub holder: Label,
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let GidEntry { index, gid, .. } = self.entry;
        write!(f, "{}'s reference to GID index {index} ({})", self.holder, gid.ip())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Record {
    Device(Name),
    Object(Object),
    Hold(Hold),
    /// Where an object was created: an address in each of some modules.
    Trace(Label, Vec<(ModuleKey, u32)>),
    /// The start of a module's path, and the record that has the rest.
    Module(Vec<u8>, Option<ModuleKey>),
}

/// The label, and what helps a programmer to recognise the object.
impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.label.fmt(f)?;
        match &self.detail {
            Detail::None => Ok(()),
            Detail::Mr { start, len, .. } => write!(f, " ({len} bytes at {start:#x})"),
            Detail::Cq { entries, .. } => write!(f, " ({entries} entries)"),
            Detail::Srq { depth, .. } => write!(f, " ({depth} receives)"),
            Detail::Ah { destination, .. } => write!(f, " (to {})", destination.ip()),
            Detail::Qp(QpDetail { qp_type, state, .. })
            | Detail::CmId(CmIdDetail { qp_type, state, .. }) => {
                write!(f, " ({}, in {})", Name::from(&**qp_type), Name::from(&**state))
            }
        }
    }
}
