//! Why one of our own requests has failed.

use std::fmt;
use std::time::Duration;

use wire::{Mtu, Psn};

use crate::{Key, KeyError, QpType, Refusal, Rule, Status, WindowError, limits};

/// What a requester knows when it gives up waiting. Its link may know more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AckTimeout {
    pub tries: u8,
    pub timeout: Duration,
    pub answered_before: bool,
    /// The PSN that we sent, and the one that the peer has asked for instead.
    pub psns: Option<(Psn, Psn)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Opcode(QpType),
    TooLong(u64),
    AtomicLength(u32),
    LongerThanMtu {
        len: u32,
        mtu: Mtu,
    },
    Buffer(KeyError),
    Window(Key, WindowError),
    BadResponse,
    /// The peer knows why. `NoReceive` stands for the last of all the retries.
    Refused(Refusal),
    AckTimeout(AckTimeout),
    Injected(Status),
}

impl Cause {
    pub fn status(&self) -> Status {
        match *self {
            Self::Opcode(_) => Status::LocalQpOperation,
            Self::TooLong(_) | Self::AtomicLength(_) | Self::LongerThanMtu { .. } => {
                Status::LocalLength
            }
            Self::Buffer(_) => Status::LocalProtection,
            Self::Window(..) => Status::WindowBind,
            Self::BadResponse => Status::BadResponse,
            Self::Refused(Refusal::NoReceive) => Status::RnrRetryExceeded,
            Self::Refused(Refusal::InvalidRequest) => Status::RemoteInvalidRequest,
            Self::Refused(Refusal::Access) => Status::RemoteAccess,
            Self::Refused(Refusal::Operation) => Status::RemoteOperation,
            Self::AckTimeout(_) => Status::RetryExceeded,
            Self::Injected(status) => status,
        }
    }

    /// The rule that the program has surely broken, as far as its own end can tell.
    pub fn rule(&self) -> Option<Rule> {
        match self {
            Self::Refused(Refusal::InvalidRequest) => Some(Rule::PeerSettings),
            Self::Refused(Refusal::Access) => Some(Rule::RemoteKey),
            Self::Refused(_) | Self::BadResponse | Self::AckTimeout(_) | Self::Injected(_) => None,
            Self::Opcode(_) | Self::TooLong(_) | Self::AtomicLength(_) | Self::Window(..) => {
                Some(Rule::ValidArguments)
            }
            Self::LongerThanMtu { .. } => Some(Rule::PathMtu),
            Self::Buffer(key_error) => Some(key_error.rule()),
        }
    }
}

/// The cause, and after a semicolon the likely fix.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Opcode(qp_type) => write!(f, "a {qp_type} QP cannot do that; use an RC QP"),
            Self::TooLong(len) => {
                write!(f, "{len} bytes exceed max_msg_sz, {}; split them", limits::MAX_MESSAGE)
            }
            Self::AtomicLength(len) => write!(f, "its buffer has {len} bytes; it must have 8"),
            Self::LongerThanMtu { len, mtu } => write!(
                f,
                "{len} bytes exceed the port's MTU of {}; a datagram is a single packet",
                mtu.bytes()
            ),
            Self::Buffer(key_error) => write!(f, "{key_error}; {}", key_error.advice()),
            Self::Window(key, error) => write!(f, "the window with rkey {key} {error}"),
            Self::BadResponse => f.write_str(
                "the peer's answer does not fit the request; both ends need the same path_mtu",
            ),
            Self::Refused(Refusal::NoReceive) => f.write_str(
                "the peer had no receive posted, and rnr_retry is used up; post receives before \
                 the peer can send, or set rnr_retry to 7 to wait for them",
            ),
            Self::Refused(Refusal::InvalidRequest) => f.write_str(
                "the peer refused it; check the peer's qp_access_flags and max_dest_rd_atomic, the \
                 length of its receive, the alignment of an atomic, and both ends' path_mtu",
            ),
            Self::Refused(Refusal::Access) => f.write_str(
                "the peer refused it; check the rkey, the range and the region's access flags",
            ),
            Self::Refused(Refusal::Operation) => f.write_str(
                "the peer could not use its receive; check that buffer's lkey and access flags",
            ),
            Self::AckTimeout(AckTimeout { psns: Some((ours, theirs)), .. }) => write!(
                f,
                "it has PSN {}, but the peer expects {}; sq_psn must equal the peer's rq_psn",
                ours.get(),
                theirs.get()
            ),
            Self::AckTimeout(AckTimeout { tries, timeout, answered_before: true, .. }) => write!(
                f,
                "the peer has stopped answering ({tries} x {timeout:.1?}); its QP is in ERR or \
                 destroyed, its process is gone, or the network is down"
            ),
            Self::AckTimeout(AckTimeout { tries, timeout, .. }) => write!(
                f,
                "the peer has never answered ({tries} x {timeout:.1?}); check that its QP is in \
                 RTR, that both ends have the other's QPN and GID, and that UDP port 4791 is open"
            ),
            Self::Injected(_) => f.write_str("a fault was injected"),
        }
    }
}
