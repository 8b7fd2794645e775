//! What a QP reports: completions and asynchronous events.

use std::fmt;

use wire::Qpn;
use wire::packet::ImmOrInv;

macro_rules! statuses {
    ($($variant:ident = $code:literal $name:literal,)+) => {
        /// The values are those of `enum ibv_wc_status`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum Status { $($variant = $code),+ }

        impl Status {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Its name in C, without `IBV_WC_`.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }
        }
    };
}

statuses! {
    Success = 0 "SUCCESS",
    LocalLength = 1 "LOC_LEN_ERR",
    LocalQpOperation = 2 "LOC_QP_OP_ERR",
    LocalProtection = 4 "LOC_PROT_ERR",
    Flushed = 5 "WR_FLUSH_ERR",
    WindowBind = 6 "MW_BIND_ERR",
    BadResponse = 7 "BAD_RESP_ERR",
    LocalAccess = 8 "LOC_ACCESS_ERR",
    RemoteInvalidRequest = 9 "REM_INV_REQ_ERR",
    RemoteAccess = 10 "REM_ACCESS_ERR",
    RemoteOperation = 11 "REM_OP_ERR",
    RetryExceeded = 12 "RETRY_EXC_ERR",
    RnrRetryExceeded = 13 "RNR_RETRY_EXC_ERR",
    RemoteAbort = 16 "REM_ABORT_ERR",
    Fatal = 19 "FATAL_ERR",
    ResponseTimeout = 20 "RESP_TIMEOUT_ERR",
    General = 21 "GENERAL_ERR",
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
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
    Bind = 5,
    Invalidate = 6,
    Flush = 8,
    AtomicWrite = 9,
    Receive = 128,
    ReceiveWriteImmediate = 129,
}

impl Opcode {
    #[inline]
    pub fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::ReceiveWriteImmediate)
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Send => "SEND",
            Self::Write => "WRITE",
            Self::Read => "READ",
            Self::CompareSwap => "CMP_AND_SWP",
            Self::FetchAdd => "FETCH_AND_ADD",
            Self::Bind => "BIND_MW",
            Self::Invalidate => "LOCAL_INV",
            Self::Flush => "FLUSH",
            Self::AtomicWrite => "ATOMIC_WRITE",
            Self::Receive | Self::ReceiveWriteImmediate => "RECV",
        })
    }
}

/// Who sent a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub qpn: Qpn,
    pub network: Network,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    Ipv4,
    Ipv6,
    Infiniband { lid: u16, has_grh: bool },
}

impl Origin {
    pub fn over_ip(qpn: Qpn, is_ipv4: bool) -> Self {
        Self { qpn, network: if is_ipv4 { Network::Ipv4 } else { Network::Ipv6 } }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub wr_id: u64,
    pub qpn: Qpn,
    pub status: Status,
    pub opcode: Opcode,
    pub len: u32,
    pub imm_or_inv: ImmOrInv,
    pub origin: Option<Origin>,
}

impl Completion {
    /// A completion with no data.
    pub(crate) fn bare(wr_id: u64, qpn: Qpn, status: Status, opcode: Opcode) -> Self {
        Self { wr_id, qpn, status, opcode, len: 0, imm_or_inv: ImmOrInv::None, origin: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Send,
    Receive,
}

/// A completion on its way to a CQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cqe {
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
    SendQueueDrained,
    LastReceiveReached,
}
