//! The small values that CM messages are made of.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ParseError;
use super::codec::{Bits, plain_bits};
use crate::Slot;

/// What one end calls a connection. Ours have the process's [`Slot`] in their top bits, so a
/// message finds its process without a table.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct CommId(pub u32);

impl CommId {
    /// Stands for an end that has yet to speak.
    pub const UNKNOWN: Self = Self(0);
    const SERIAL_BITS: u32 = u32::BITS - Slot::COUNT.ilog2();

    /// Keeps the low bits of `serial`.
    pub const fn in_slot(slot: Slot, serial: u32) -> Self {
        Self((slot.index() as u32) << Self::SERIAL_BITS | serial & ((1 << Self::SERIAL_BITS) - 1))
    }

    pub fn slot(self) -> Slot {
        Slot::new((self.0 >> Self::SERIAL_BITS) as usize).expect("only a slot's bits are left")
    }
}

/// A time of 4.096 µs × 2^code, in five bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TimeCode(u8);

impl TimeCode {
    /// Larger codes become the largest.
    pub const fn new(code: u8) -> Self {
        Self(if code < 31 { code } else { 31 })
    }

    pub const fn get(self) -> u8 {
        self.0
    }

    /// Rounded as Linux's CM rounds it: to a power of two of milliseconds.
    pub const fn duration(self) -> Duration {
        Duration::from_millis(1 << self.0.saturating_sub(8))
    }
}

/// The message that a REJ or an MRA answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Subject {
    #[default]
    Req,
    Rep,
    Other,
}

impl Bits for Subject {
    fn to_bits(self) -> u64 {
        self as u64
    }

    fn from_bits(value: u64) -> Result<Self, ParseError> {
        let subject = [Self::Req, Self::Rep, Self::Other].get(value as usize).copied();
        subject.ok_or(ParseError::Field { field: "subject", value })
    }
}

/// Why a connection is rejected (§12.6.7.2). A peer may send any number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RejectReason(pub u16);

impl RejectReason {
    pub const TIMEOUT: Self = Self(4);
    pub const INVALID_SERVICE: Self = Self(8);
    pub const STALE_CONNECTION: Self = Self(10);
    pub const INVALID_GID: Self = Self(12);
    pub const CONSUMER: Self = Self(28);
    pub const VENDOR_OPTION: Self = Self(35);
}

/// How a SIDR request ended (§12.11.2.1). A peer may send any number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LookupStatus(pub u8);

impl LookupStatus {
    pub const SUCCESS: Self = Self(0);
    pub const UNSUPPORTED: Self = Self(1);
    pub const REJECTED: Self = Self(2);
}

plain_bits! {
    CommId: |id| id.0, |bits| CommId(bits as u32);
    TimeCode: |code| code.0, |bits| TimeCode::new(bits as u8);
    RejectReason: |reason| reason.0, |bits| RejectReason(bits as u16);
    LookupStatus: |status| status.0, |bits| LookupStatus(bits as u8);
}

/// The application's bytes in a message. No length travels with them, only the padding.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PrivateData<const N: usize>(pub [u8; N]);

impl<const N: usize> PrivateData<N> {
    /// `None` if there are more than `N` bytes.
    pub fn padded(bytes: &[u8]) -> Option<Self> {
        let mut data = Self::default();
        data.0.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(data)
    }
}

impl<const N: usize> Default for PrivateData<N> {
    fn default() -> Self {
        Self([0; N])
    }
}

impl<const N: usize> fmt::Debug for PrivateData<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let used = self.0.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        write!(f, "b\"{}\"", self.0[..used].escape_ascii())
    }
}
