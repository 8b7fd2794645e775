//! The numbers that name QPs, packets and packet sizes.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};

use serde::{Deserialize, Serialize};

const MASK_24: u32 = 0xff_ffff;

/// A queue pair number: a [`Slot`] in the top 10 of its 24 bits, and an index below.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Qpn(u32);

impl Qpn {
    const INDEX_BITS: u32 = 14;
    /// How many numbers a slot has.
    pub const PER_SLOT: usize = 1 << Self::INDEX_BITS;
    /// Stands for every QP that is attached to a multicast group.
    pub const MULTICAST: Self = Self(MASK_24);

    /// Keeps the low 24 bits, as a packet header would.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    pub const fn in_slot(slot: Slot, index: usize) -> Self {
        Self((slot.0 as u32) << Self::INDEX_BITS | (index % Self::PER_SLOT) as u32)
    }

    pub const fn get(self) -> u32 {
        self.0
    }

    pub const fn slot(self) -> Slot {
        Slot((self.0 >> Self::INDEX_BITS) as u16)
    }

    pub const fn index(self) -> usize {
        self.0 as usize % Self::PER_SLOT
    }
}

impl fmt::Display for Qpn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The range of QP numbers that one process leases. Slot 0 holds QP 1 and is never leased.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u16")]
pub struct Slot(u16);

impl Slot {
    pub const COUNT: usize = 1 << (24 - Qpn::INDEX_BITS);

    pub const fn new(index: usize) -> Option<Self> {
        if index < Self::COUNT { Some(Self(index as u16)) } else { None }
    }

    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

impl TryFrom<u16> for Slot {
    type Error = &'static str;

    fn try_from(index: u16) -> Result<Self, Self::Error> {
        Self::new(index.into()).ok_or("slot out of range")
    }
}

/// A packet sequence number, which wraps at 24 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    /// Half the number space: the most packets that may be outstanding.
    pub const WINDOW: u32 = 1 << 23;

    /// Keeps the low 24 bits, as Linux does.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    pub const fn get(self) -> u32 {
        self.0
    }

    pub const fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }

    /// Whether `self` lies in the half of the number space behind `other`.
    pub fn precedes(self, other: Self) -> bool {
        self - other >= Self::WINDOW
    }
}

impl Add<u32> for Psn {
    type Output = Self;

    fn add(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }
}

impl AddAssign<u32> for Psn {
    fn add_assign(&mut self, packets: u32) {
        *self = *self + packets;
    }
}

/// The number of packets from `earlier` forward to `self`.
impl Sub for Psn {
    type Output = u32;

    fn sub(self, earlier: Self) -> u32 {
        Self::new(self.0.wrapping_sub(earlier.0)).0
    }
}

/// The most payload in one packet. The discriminants are the codes of verbs and of the CM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mtu {
    #[default]
    Bytes256 = 1,
    Bytes512,
    Bytes1024,
    Bytes2048,
    Bytes4096,
}

impl Mtu {
    const ALL: [Self; 5] =
        [Self::Bytes256, Self::Bytes512, Self::Bytes1024, Self::Bytes2048, Self::Bytes4096];
    /// What Linux sets aside for the IP, UDP and RoCE headers.
    const HEADERS: u32 = 96;

    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.get(code.wrapping_sub(1) as usize).copied()
    }

    /// The largest MTU whose packets fit an interface with this IP MTU.
    pub fn for_interface(ip_mtu: u32) -> Option<Self> {
        Self::ALL.into_iter().rfind(|mtu| mtu.bytes() + Self::HEADERS <= ip_mtu)
    }

    pub const fn code(self) -> u8 {
        self as u8
    }

    pub const fn bytes(self) -> u32 {
        128 << self as u32
    }

    /// How many packets, and so PSNs, `len` bytes take. An empty message takes one.
    pub const fn packets(self, len: u32) -> u32 {
        (len.saturating_sub(1) >> (7 + self as u32)) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psns_wrap_at_24_bits() {
        let last = Psn::new(0xff_ffff);
        assert_eq!(last + 2, Psn::new(1));
        assert_eq!(Psn::new(1) - last, 2);
        assert_eq!(Psn::new(0).previous(), last);
        assert!(last.precedes(Psn::new(1)));
        assert!(!Psn::new(1).precedes(last));
        assert!(!last.precedes(last));
    }

    #[test]
    fn a_qpn_names_its_slot_and_index() {
        let qpn = Qpn::in_slot(Slot::new(1023).unwrap(), 5);
        assert_eq!((qpn.get(), qpn.slot().index(), qpn.index()), (0xff_c005, 1023, 5));
        assert_eq!(Slot::new(1024), None);
    }

    #[test]
    fn the_mtu_leaves_room_for_headers() {
        let bytes = |ip_mtu| Mtu::for_interface(ip_mtu).map(Mtu::bytes);
        assert_eq!(
            [351, 352, 1500, 4191, 4192].map(bytes),
            [None, Some(256), Some(1024), Some(2048), Some(4096)]
        );
        assert_eq!([0, 1, 1024, 1025].map(|len| Mtu::Bytes1024.packets(len)), [1, 1, 1, 2]);
    }
}
