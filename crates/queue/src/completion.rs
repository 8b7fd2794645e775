//! What a QP reports: completions and asynchronous events.

use wire::Qpn;

/// The values are those of `enum ibv_wc_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    Success = 0,
    LocalLength = 1,
    LocalQpOperation = 2,
    LocalProtection = 4,
    Flushed = 5,
    BadResponse = 7,
    LocalAccess = 8,
    RemoteInvalidRequest = 9,
    RemoteAccess = 10,
    RemoteOperation = 11,
    RetryExceeded = 12,
    RnrRetryExceeded = 13,
}

/// The values are those of `enum ibv_wc_opcode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Opcode {
    Send = 0,
    Write = 1,
    Read = 2,
    CompareSwap = 3,
    FetchAdd = 4,
    Receive = 128,
    ReceiveWriteImmediate = 129,
}

/// Who sent a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub qpn: Qpn,
    pub over_ipv4: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub wr_id: u64,
    pub qpn: Qpn,
    pub status: Status,
    pub opcode: Opcode,
    pub len: u32,
    pub immediate: Option<u32>,
    pub origin: Option<Origin>,
}

impl Completion {
    /// A completion with no data.
    pub(crate) fn bare(wr_id: u64, qpn: Qpn, status: Status, opcode: Opcode) -> Self {
        Self { wr_id, qpn, status, opcode, len: 0, immediate: None, origin: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Send,
    Receive,
}

/// A completion on its way to a CQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub completion: Completion,
    pub side: Side,
    pub solicited: bool,
    /// The queue slots that polling it frees: its own, and those of unsignaled requests before it.
    pub frees: u32,
}

/// An asynchronous event of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    Fatal,
    InvalidRequest,
    AccessViolation,
    CommunicationEstablished,
    LastReceiveReached,
}
