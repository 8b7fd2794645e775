//! Work requests, as the application posts them.

use wire::Qpn;

use crate::{Access, Binding, Error, ImmOrInv, Key, Memory, Opcode, Path, Stretch, limits};

/// A scatter/gather entry, laid out as `struct ibv_sge` so that a list needs no conversion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    pub iova: u64,
    pub len: u32,
    pub key: Key,
}

impl Sge {
    /// Where its `len` bytes from `offset` on are, if it has those.
    pub fn part(self, offset: u32, len: u32) -> Option<Remote> {
        (offset.checked_add(len)? <= self.len)
            .then(|| Remote { iova: self.iova, key: self.key }.advanced(offset))
    }

    pub fn holds(self, start: Remote, len: u32) -> bool {
        let offset = u32::try_from(start.iova.wrapping_sub(self.iova));
        offset.is_ok_and(|offset| self.part(offset, len) == Some(start))
    }

    #[inline]
    pub fn total(list: &[Self]) -> u64 {
        list.iter().map(|sge| u64::from(sge.len)).sum()
    }

    /// The memory that it names, if its key reaches that.
    pub fn stretch(&self, memory: &impl Memory) -> Option<Stretch> {
        let region = memory.region(self.key)?;
        let bytes = region.resolve(region.pd, Access::empty(), self.iova, self.len)?;
        Some(Stretch { key: self.key, bytes })
    }
}

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub iova: u64,
    pub key: Key,
}

impl Remote {
    pub fn advanced(self, bytes: u32) -> Self {
        Self { iova: self.iova.wrapping_add(bytes.into()), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    FetchAdd(u64),
    CompareSwap { expected: u64, new: u64 },
}

impl Atomic {
    pub const LEN: u32 = 8;
}

/// Which bytes a flush is for, and how far they must have come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flush {
    pub len: u32,
    /// As on the wire: `enum ibv_placement_type`, and `enum ibv_selectivity_level` from bit 4.
    pub mode: u8,
}

impl Flush {
    pub fn new(len: u64, placement: u8, level: u8) -> Result<Self, Error> {
        Error::check_range("type", placement, 1, 3)?;
        Error::check_range("level", level, 0, 1)?;
        Error::check_range("len", len, 0, limits::MAX_MESSAGE.into())?;
        Ok(Self { len: len as u32, mode: level << 4 | placement })
    }

    pub(crate) fn needs(self) -> Access {
        Access::from_bits_retain(u32::from(self.mode & 3) * Access::FLUSH_GLOBAL.bits())
    }

    pub(crate) fn is_for_whole_region(self) -> bool {
        self.mode >> 4 == 1
    }
}

/// A request with no local buffer, which the responder answers as it does an empty READ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    AtomicWrite([u8; 8]),
    Flush(Flush),
}

/// A request that sends nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Local {
    Bind(Binding),
    Invalidate(Key),
}

/// Immediate data is kept in the byte order in which it was posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send { imm_or_inv: ImmOrInv },
    Write { remote: Remote, immediate: Option<u32> },
    Read { remote: Remote },
    Atomic { remote: Remote, atomic: Atomic },
    Command { remote: Remote, command: Command },
    Local(Local),
}

/// A plain SEND, or a plain WRITE to `target`, with one buffer: all that the express lane takes.
#[derive(Clone, Copy, Debug)]
pub struct ExpressRequest {
    pub wr_id: u64,
    pub target: Option<Remote>,
    pub flags: SendFlags,
    pub sge: Sge,
}

impl ExpressRequest {
    #[inline(always)]
    pub fn new(wr_id: u64, operation: Operation, flags: SendFlags, sge: Sge) -> Option<Self> {
        let target = match operation {
            Operation::Send { imm_or_inv: ImmOrInv::None } => None,
            Operation::Write { remote, immediate: None } => Some(remote),
            _ => return None,
        };
        Some(Self { wr_id, target, flags, sge })
    }

    #[inline(always)]
    pub(crate) fn operation(self) -> Operation {
        self.target
            .map_or_else(Operation::default, |remote| Operation::Write { remote, immediate: None })
    }
}

impl Default for Operation {
    fn default() -> Self {
        Self::Send { imm_or_inv: ImmOrInv::None }
    }
}

impl Operation {
    /// Whether the responder sends more than an acknowledgement back.
    #[inline]
    pub fn is_rd_atomic(&self) -> bool {
        matches!(self, Self::Read { .. } | Self::Atomic { .. } | Self::Command { .. })
    }

    pub fn remote(&self) -> Option<Remote> {
        match *self {
            Self::Send { .. } | Self::Local(_) => None,
            Self::Write { remote, .. }
            | Self::Read { remote }
            | Self::Atomic { remote, .. }
            | Self::Command { remote, .. } => Some(remote),
        }
    }

    #[inline]
    pub fn opcode(&self) -> Opcode {
        match self {
            Self::Send { .. } => Opcode::Send,
            Self::Write { .. } => Opcode::Write,
            Self::Read { .. } => Opcode::Read,
            Self::Atomic { atomic: Atomic::FetchAdd(_), .. } => Opcode::FetchAdd,
            Self::Atomic { atomic: Atomic::CompareSwap { .. }, .. } => Opcode::CompareSwap,
            Self::Command { command: Command::AtomicWrite(_), .. } => Opcode::AtomicWrite,
            Self::Command { command: Command::Flush(_), .. } => Opcode::Flush,
            Self::Local(Local::Bind(_)) => Opcode::Bind,
            Self::Local(Local::Invalidate(_)) => Opcode::Invalidate,
        }
    }
}

bitflags::bitflags! {
    /// The values are those of `enum ibv_send_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u8 {
        const FENCE = 1;
        const SIGNALED = 1 << 1;
        const SOLICITED = 1 << 2;
        const INLINE = 1 << 3;
    }
}

/// Where a UD send goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Destination {
    pub path: Path,
    pub qpn: Qpn,
    pub qkey: u32,
    /// The number of the address handle that the path is from.
    pub ah: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SendRequest<'a> {
    pub wr_id: u64,
    pub operation: Operation,
    pub flags: SendFlags,
    pub sges: &'a [Sge],
    pub destination: Option<&'a Destination>,
    /// The number of the target's SRQ, on an XRC QP.
    pub srq: Option<u32>,
}
