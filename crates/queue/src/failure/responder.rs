//! Why we have refused a request of the peer.

use std::fmt;

use wire::{Grh, Mtu, Qpn};

use crate::{Access, Key, KeyError, Refusal, Rule, Status, WindowError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NakReason {
    Memory(KeyError),
    Forbidden(Access),
    NoReadResources,
    TooManyReads {
        in_flight: u8,
        depth: u8,
    },
    TooLong(u32),
    Misaligned(u64),
    /// With our path MTU.
    Malformed(Mtu),
    NoSrq(u32),
    Invalidate(Key, WindowError),
    ShortReceive {
        len: u64,
        capacity: u64,
    },
    Receive(KeyError),
    Qkey {
        theirs: u32,
        ours: u32,
    },
    ShortForDatagram {
        len: u32,
        capacity: u64,
    },
}

impl NakReason {
    pub fn refusal(&self) -> Refusal {
        match self {
            Self::Memory(_) | Self::Invalidate(..) => Refusal::Access,
            Self::Receive(_) => Refusal::Operation,
            _ => Refusal::InvalidRequest,
        }
    }

    /// How our receive fails, if that is at fault rather than the request.
    pub fn receive_status(&self) -> Option<Status> {
        match self {
            Self::ShortReceive { .. } => Some(Status::LocalLength),
            Self::Receive(_) => Some(Status::LocalProtection),
            _ => None,
        }
    }

    /// The rule that one of the two programs has broken.
    pub fn rule(&self) -> Rule {
        match self {
            Self::Memory(key_error) | Self::Receive(key_error) => key_error.rule(),
            Self::Invalidate(..) => Rule::RemoteKey,
            Self::Forbidden(_) | Self::Malformed(_) | Self::NoSrq(_) | Self::Qkey { .. } => {
                Rule::PeerSettings
            }
            Self::NoReadResources | Self::TooManyReads { .. } => Rule::ReadDepth,
            Self::TooLong(_) | Self::Misaligned(_) => Rule::ValidArguments,
            Self::ShortReceive { .. } | Self::ShortForDatagram { .. } => Rule::ReceiveSize,
        }
    }

    /// Whether the program that refuses is surely at fault.
    pub fn is_misuse(&self) -> bool {
        match self {
            Self::Memory(key_error) => !key_error.is_denied(),
            other => matches!(other, Self::Receive(_) | Self::ShortForDatagram { .. }),
        }
    }
}

/// Its text ends with an object, so that the owner of that can follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResponderError {
    pub qpn: Qpn,
    pub reason: NakReason,
}

impl ResponderError {
    pub fn advice(&self) -> &'static str {
        match &self.reason {
            NakReason::Memory(key_error) | NakReason::Receive(key_error) => key_error.advice(),
            NakReason::Forbidden(_) => "add that flag when the QP goes to INIT",
            NakReason::NoReadResources => "set it, or responder_resources, to at least 1",
            NakReason::TooManyReads { .. } => {
                "max_rd_atomic must not exceed the peer's max_dest_rd_atomic"
            }
            NakReason::TooLong(_) => "split the message",
            NakReason::Misaligned(_) => "align the word",
            NakReason::Malformed(_) => "both ends need the same path_mtu",
            NakReason::NoSrq(_) => "remote_srqn comes from ibv_get_srq_num in the target's process",
            NakReason::Invalidate(..) => {
                "only the current rkey of a type 2 window can be invalidated"
            }
            NakReason::ShortReceive { .. } => "post receives that hold the longest message",
            NakReason::Qkey { .. } => "remote_qkey must equal it",
            NakReason::ShortForDatagram { .. } => "add room for the header to each UD receive",
        }
    }
}

impl fmt::Display for ResponderError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.reason {
            NakReason::Memory(key_error) => return key_error.fmt(f),
            NakReason::Receive(key_error) => {
                return write!(f, "the receive is unusable: {key_error}");
            }
            NakReason::Forbidden(lacked) => {
                write!(f, "{lacked} is missing from the qp_access_flags of")
            }
            NakReason::NoReadResources => write!(f, "max_dest_rd_atomic is 0 on"),
            NakReason::TooManyReads { in_flight, depth } => write!(
                f,
                "{in_flight} READs and atomics are in flight, but max_dest_rd_atomic is {depth} on"
            ),
            NakReason::TooLong(len) => write!(f, "{len} bytes exceed the max_msg_sz of"),
            NakReason::Misaligned(iova) => {
                write!(f, "address {iova:#x} is no multiple of 8, as it must be for")
            }
            NakReason::Malformed(mtu) => {
                write!(f, "its packets do not fit the path MTU of {} bytes on", mtu.bytes())
            }
            NakReason::NoSrq(number) => write!(f, "there is no SRQ {number} in the XRC domain of"),
            NakReason::Invalidate(key, error) => {
                write!(f, "the window with rkey {key} {error}, so it cannot be invalidated through")
            }
            NakReason::ShortReceive { len, capacity } => {
                write!(f, "{len} bytes or more do not fit the receive of {capacity} bytes on")
            }
            NakReason::Qkey { theirs, ours } => {
                write!(f, "its Q_Key is {theirs:#x}, but {ours:#x} is that of")
            }
            NakReason::ShortForDatagram { len, capacity } => write!(
                f,
                "{len} bytes and the {}-byte GRH do not fit the receive of {capacity} bytes on",
                Grh::LEN
            ),
        }?;
        write!(f, " qp {}", self.qpn)
    }
}
