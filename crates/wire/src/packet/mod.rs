//! RoCEv2 packets: what follows the UDP header.
//!
//! A packet is a base transport header, the extension headers that its opcode calls for, a payload
//! padded to four bytes, and the invariant CRC.

mod decode;
mod encode;
mod icrc;

pub use decode::{Malformed, decode};
pub use icrc::Carrier;

use crate::{Psn, Qpn};

/// The UDP port to which all RoCEv2 packets go.
pub const PORT: u16 = 4791;
/// The only partition. Its limited members clear the top bit.
pub const DEFAULT_PKEY: u16 = 0xffff;
/// The most that a packet adds to its payload: an XRC atomic's headers, padding and the CRC.
pub const MAX_OVERHEAD: usize = BTH_LEN + 4 + 28 + 3 + ICRC_LEN;

const BTH_LEN: usize = 12;
const ICRC_LEN: usize = 4;

/// Opcodes are a service in the top three bits, and an operation below.
mod opcode {
    pub const RC: u8 = 0x00;
    pub const UC: u8 = 0x20;
    pub const UD: u8 = 0x60;
    pub const XRC: u8 = 0xa0;
    pub const SERVICE: u8 = 0xe0;

    /// First, middle, last, last with immediate, only, and only with immediate follow each other.
    pub const SEND: u8 = 0;
    pub const WRITE: u8 = 6;
    pub const ONLY: u8 = 4;
    pub const ONLY_WITH_IMMEDIATE: u8 = 5;
    pub const READ: u8 = 12;
    /// First, middle, last and only.
    pub const READ_RESPONSE: u8 = 13;
    pub const ACK: u8 = 17;
    pub const ATOMIC_ACK: u8 = 18;
    pub const COMPARE_SWAP: u8 = 19;
    pub const FETCH_ADD: u8 = 20;
    pub const SEND_LAST_INVALIDATE: u8 = 22;
    pub const SEND_ONLY_INVALIDATE: u8 = 23;
    pub const FLUSH: u8 = 28;
    pub const ATOMIC_WRITE: u8 = 29;

    pub const CNP: u8 = 0x81;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub destination: Qpn,
    pub psn: Psn,
    pub pkey: u16,
    pub solicited: bool,
    pub ack_request: bool,
    /// Makes an RC packet an XRC one. A request names the SRQ that it is for, and a response has 0.
    pub srq: Option<u32>,
    pub body: Body,
}

impl Header {
    pub fn new(destination: Qpn, psn: Psn, body: Body) -> Self {
        let pkey = DEFAULT_PKEY;
        Self { destination, psn, pkey, solicited: false, ack_request: false, srq: None, body }
    }

    pub fn is_in_default_partition(&self) -> bool {
        self.pkey | 0x8000 == DEFAULT_PKEY
    }
}

/// `reliable` tells RC from UC. An `end` marks the last packet of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Send {
        reliable: bool,
        first: bool,
        end: Option<ImmOrInv>,
    },
    /// Only the first packet has a `target`.
    Write {
        reliable: bool,
        target: Option<Target>,
        end: Option<ImmOrInv>,
    },
    Read(Target),
    CompareSwap {
        address: u64,
        rkey: u32,
        compare: u64,
        swap: u64,
    },
    FetchAdd {
        address: u64,
        rkey: u32,
        add: u64,
    },
    /// These two are answered as an empty READ is.
    AtomicWrite {
        address: u64,
        rkey: u32,
        bytes: [u8; 8],
    },
    Flush {
        target: Target,
        /// Selectivity in bits 4 and 5, and placement below.
        mode: u8,
    },
    /// An RC request with this opcode, which we do not carry out.
    Unsupported(u8),
    /// A middle packet has no `ack` on the wire, and gets the default one here.
    ReadResponse {
        first: bool,
        last: bool,
        ack: Ack,
    },
    Ack(Ack),
    AtomicAck {
        ack: Ack,
        previous: u64,
    },
    Datagram {
        qkey: u32,
        source: Qpn,
        end: ImmOrInv,
    },
    /// A congestion notification packet: the QP that gets it should slow down.
    Cnp,
}

impl Body {
    pub fn is_response(&self) -> bool {
        matches!(self, Self::ReadResponse { .. } | Self::Ack(_) | Self::AtomicAck { .. })
    }
}

/// What the last packet of a message carries besides data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ImmOrInv {
    #[default]
    None,
    /// In the byte order of the wire, as verbs has it.
    Immediate(u32),
    /// An rkey of the responder. Only a SEND of a connected QP can carry one.
    Invalidate(u32),
}

impl ImmOrInv {
    #[inline]
    pub fn is_some(self) -> bool {
        self != Self::None
    }
}

impl From<Option<u32>> for ImmOrInv {
    #[inline]
    fn from(immediate: Option<u32>) -> Self {
        immediate.map_or(Self::None, Self::Immediate)
    }
}

/// The RDMA extended header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub address: u64,
    pub rkey: u32,
    pub len: u32,
}

/// The acknowledge extended header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ack {
    pub syndrome: Syndrome,
    /// How many messages the responder has finished, in 24 bits.
    pub msn: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    Ack { credits: u8 },
    RnrNak { timer: u8 },
    Nak(Nak),
}

impl Default for Syndrome {
    /// An acknowledgement that does not count the responder's receives.
    fn default() -> Self {
        Self::Ack { credits: 0x1f }
    }
}

/// The discriminants are the codes on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    Sequence,
    InvalidRequest,
    Access,
    Operation,
}

impl Nak {
    pub fn from_code(code: u8) -> Option<Self> {
        [Self::Sequence, Self::InvalidRequest, Self::Access, Self::Operation]
            .get(usize::from(code))
            .copied()
    }
}
