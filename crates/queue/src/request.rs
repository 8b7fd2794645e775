//! Work requests, as the application posts them.

use wire::Qpn;

use crate::{Key, Opcode, Path};

/// A scatter/gather entry, laid out as `struct ibv_sge` so that a list needs no conversion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    pub iova: u64,
    pub len: u32,
    pub key: Key,
}

impl Sge {
    #[inline]
    pub(crate) fn total(list: &[Self]) -> u64 {
        list.iter().map(|sge| u64::from(sge.len)).sum()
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

/// Immediate data is kept in the byte order in which it was posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send { immediate: Option<u32> },
    Write { remote: Remote, immediate: Option<u32> },
    Read { remote: Remote },
    Atomic { remote: Remote, atomic: Atomic },
}

impl Default for Operation {
    fn default() -> Self {
        Self::Send { immediate: None }
    }
}

impl Operation {
    /// Whether the responder sends data back.
    pub fn fetches(&self) -> bool {
        matches!(self, Self::Read { .. } | Self::Atomic { .. })
    }

    pub fn opcode(&self) -> Opcode {
        match self {
            Self::Send { .. } => Opcode::Send,
            Self::Write { .. } => Opcode::Write,
            Self::Read { .. } => Opcode::Read,
            Self::Atomic { atomic: Atomic::FetchAdd(_), .. } => Opcode::FetchAdd,
            Self::Atomic { atomic: Atomic::CompareSwap { .. }, .. } => Opcode::CompareSwap,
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
}

#[derive(Clone, Copy, Debug)]
pub struct SendRequest<'a> {
    pub wr_id: u64,
    pub operation: Operation,
    pub flags: SendFlags,
    pub sges: &'a [Sge],
    pub destination: Option<&'a Destination>,
}
