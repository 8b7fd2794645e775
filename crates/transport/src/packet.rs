//! What the two ends of a connection say to each other, whatever the link's format.

use queue::{Atomic, Command, LastPacket, Remote};
use wire::Psn;
pub use wire::packet::Nak;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub psn: Psn,
    /// How many PSNs the sender counts for this fragment.
    pub packets: u32,
    pub op: RequestOp,
    /// Which of the target's SRQs an XRC request is for.
    pub srq: Option<u32>,
    /// For a READ or an atomic, how many of those are in flight with it. 0 if the link cannot tell.
    pub in_flight: u8,
    /// For the last fragment of a SEND or WRITE, how many bytes before it have gone by a shortcut.
    pub copied: u32,
}

/// A `last_packet` marks the last fragment of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestOp {
    Send {
        first: bool,
        last_packet: Option<LastPacket>,
    },
    /// The first fragment has the `target` and length of the whole message.
    Write {
        target: Option<(Remote, u32)>,
        last_packet: Option<LastPacket>,
    },
    /// Asks for `len` bytes, of the `extent` that the work request still lacks.
    Read {
        remote: Remote,
        len: u32,
        extent: u32,
    },
    Atomic {
        remote: Remote,
        atomic: Atomic,
    },
    Command {
        remote: Remote,
        command: Command,
    },
}

impl RequestOp {
    /// Whether it is answered by more than an acknowledgement.
    #[inline]
    pub(crate) fn is_rd_atomic(&self) -> bool {
        !matches!(self, Self::Send { .. } | Self::Write { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Response {
    pub psn: Psn,
    pub reply: Reply,
}

/// Every reply but `Dropped` also acknowledges all packets before its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Ack,
    /// The payload is the data of a READ.
    Data,
    /// A command has been carried out. It arrives as `Data` without any.
    Done,
    Atomic {
        previous: u64,
    },
    /// No receive was posted; `timer` is the code of the time to wait.
    RnrNak {
        timer: u8,
    },
    Nak(Nak),
    /// The request got no answer. A link that loses nothing says so, which lets its requesters
    /// run no timer until then. On a wire this is silence.
    Dropped,
}

impl Reply {
    pub(crate) fn is_positive(self) -> bool {
        matches!(self, Self::Ack | Self::Data | Self::Done | Self::Atomic { .. })
    }
}
