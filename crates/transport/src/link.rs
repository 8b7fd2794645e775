//! What the transport needs from a link.

use queue::{Fault, Memory, Piece, QueuePair, ReadSource, ResponderError, SendWqe, SqIndex};
use wire::Psn;

use crate::{Request, Response};

/// The payload of a fragment that is leaving.
pub trait Outbound {
    fn size(&self) -> u32;
    fn pieces(&self, visitor: impl FnMut(Piece) -> Result<(), Fault>) -> Result<(), Fault>;

    /// Checks its keys and copies nothing. A bad lkey fails a send even if that goes nowhere.
    fn check_keys(&self) -> Result<(), Fault> {
        self.pieces(|_| Ok(()))
    }
}

pub(crate) const NO_PAYLOAD: &Piece = &Piece::Bytes(&[]);

impl Outbound for Piece<'_> {
    #[inline]
    fn size(&self) -> u32 {
        match self {
            Piece::Memory(bytes) => bytes.size() as u32,
            Piece::Bytes(bytes) => bytes.len() as u32,
        }
    }

    #[inline(always)]
    fn pieces(&self, mut visitor: impl FnMut(Piece) -> Result<(), Fault>) -> Result<(), Fault> {
        visitor(*self)
    }
}

impl<M: Memory> Outbound for ReadSource<'_, M> {
    #[inline]
    fn size(&self) -> u32 {
        ReadSource::size(self)
    }

    #[inline(always)]
    fn pieces(&self, visitor: impl FnMut(Piece) -> Result<(), Fault>) -> Result<(), Fault> {
        self.visit(visitor)
    }
}

/// Part of a posted request's buffer.
pub(crate) struct Fragment<'a, M> {
    pub qp: &'a QueuePair,
    pub index: SqIndex,
    pub offset: u32,
    pub len: u32,
    pub memory: &'a M,
}

impl<M: Memory> Outbound for Fragment<'_, M> {
    #[inline]
    fn size(&self) -> u32 {
        self.len
    }

    #[inline(always)]
    fn pieces(&self, visitor: impl FnMut(Piece) -> Result<(), Fault>) -> Result<(), Fault> {
        self.qp.visit(self.index, self.offset, self.len, self.memory, visitor)
    }
}

/// Why a link sent nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsent {
    /// There is no room now. The link sees to it that the QP is asked to transmit again.
    Full,
    /// The payload could not be read.
    Fault,
    /// Nobody is at the other end, so the fragment counts as sent and dropped.
    Unreachable,
}

impl From<Fault> for Unsent {
    fn from(_: Fault) -> Self {
        Self::Fault
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortcut {
    /// The whole request must be sent as packets.
    None,
    /// As for [`Unsent::Full`].
    Later,
    Copied(u32),
    /// The rest is one packet, which tells the responder of what was copied.
    End,
}

/// How far the oldest request has come.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub offset: u32,
    /// That of its next packet.
    pub psn: Psn,
}

/// The way from one QP to its peer.
pub trait RequestLink {
    /// The most payload in one fragment, a multiple of the path MTU.
    fn fragment_limit(&self) -> u32;

    /// The most that one READ request asks for, a multiple of the path MTU.
    fn read_limit(&self) -> u32 {
        self.fragment_limit()
    }

    fn send(&mut self, request: &Request, payload: &impl Outbound) -> Result<(), Unsent>;

    /// The offset at which a shortcut can take `send` over. What is before it goes as packets.
    fn shortcut_start(&self, _send: &SendWqe) -> u32 {
        0
    }

    /// Whether it pays to hold `send` back there until [`Self::take_shortcut`] may be tried.
    fn awaits_shortcut(&self, _send: &SendWqe) -> bool {
        false
    }

    /// Carries out some of the oldest request without packets. Nothing is in flight.
    fn take_shortcut(&mut self, _qp: &QueuePair, _from: Place) -> Shortcut {
        Shortcut::None
    }
}

/// The way back. A request causes at most one response, after any acknowledgement that is owed.
/// It is only handed over when there is room for those.
pub trait ResponseLink {
    /// The most that one READ request may ask for.
    fn read_limit(&self) -> u32;

    fn respond(&mut self, response: Response, payload: &impl Outbound) -> Result<(), Fault>;

    /// Sends a NAK. A link that has room for it tells the requester why.
    fn refuse(&mut self, response: Response, _why: &ResponderError) {
        let _ = self.respond(response, NO_PAYLOAD);
    }
}
