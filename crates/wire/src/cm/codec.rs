//! One list of a message's fields, in order and with their widths, both reads and writes it.

use super::{MAD_LEN, ParseError};
use crate::{Mtu, Psn, Qpn};

pub trait Layout {
    fn fields(&mut self, codec: &mut impl Codec);
}

/// A value that fits a field of at most 64 bits.
pub trait Bits: Copy {
    fn to_bits(self) -> u64;
    fn from_bits(bits: u64) -> Result<Self, ParseError>;
}

/// Walks over big-endian fields. Widths are in bits.
pub trait Codec {
    fn field<T: Bits>(&mut self, width: usize, value: &mut T);
    /// Starts on a byte boundary.
    fn bytes(&mut self, value: &mut [u8]);
    /// Written as zeros, and not read.
    fn skip(&mut self, width: usize);
    /// A field with only one valid value.
    fn required(&mut self, name: &'static str, width: usize, value: u64);

    /// A field that we always write the same way, and do not read.
    fn filler(&mut self, width: usize, mut value: u64) {
        self.field(width, &mut value);
    }
}

pub struct Reader<'a> {
    mad: &'a [u8; MAD_LEN],
    at: usize,
    error: Option<ParseError>,
}

impl<'a> Reader<'a> {
    pub fn new(mad: &'a [u8; MAD_LEN]) -> Self {
        Self { mad, at: 0, error: None }
    }

    pub fn read<T: Layout>(&mut self, mut blank: T) -> Result<T, ParseError> {
        blank.fields(self);
        self.error.map_or(Ok(blank), Err)
    }

    fn take(&mut self, width: usize) -> u64 {
        let end = self.at + width;
        let bytes = &self.mad[self.at / 8..end.div_ceil(8)];
        let window = bytes.iter().fold(0, |window, &byte| window << 8 | u128::from(byte));
        self.at = end;
        (window >> (end.next_multiple_of(8) - end)) as u64 & mask(width)
    }
}

impl Codec for Reader<'_> {
    fn field<T: Bits>(&mut self, width: usize, value: &mut T) {
        match T::from_bits(self.take(width)) {
            Ok(read) => *value = read,
            Err(error) => self.error = self.error.or(Some(error)),
        }
    }

    fn bytes(&mut self, value: &mut [u8]) {
        value.copy_from_slice(&self.mad[self.at / 8..][..value.len()]);
        self.at += 8 * value.len();
    }

    fn skip(&mut self, width: usize) {
        self.at += width;
    }

    fn required(&mut self, name: &'static str, width: usize, expected: u64) {
        let value = self.take(width);
        if value != expected {
            self.error = self.error.or(Some(ParseError::Field { field: name, value }));
        }
    }
}

pub struct Writer {
    mad: [u8; MAD_LEN],
    at: usize,
}

impl Writer {
    pub fn new() -> Self {
        Self { mad: [0; MAD_LEN], at: 0 }
    }

    pub fn finish(self) -> [u8; MAD_LEN] {
        debug_assert_eq!(self.at, 8 * MAD_LEN, "a layout must cover its whole message");
        self.mad
    }
}

impl Codec for Writer {
    fn field<T: Bits>(&mut self, width: usize, value: &mut T) {
        let end = self.at + width;
        let window = u128::from(value.to_bits() & mask(width)) << (end.next_multiple_of(8) - end);
        let bytes = self.mad[self.at / 8..end.div_ceil(8)].iter_mut().rev();
        bytes.zip(window.to_le_bytes()).for_each(|(byte, bits)| *byte |= bits);
        self.at = end;
    }

    fn bytes(&mut self, value: &mut [u8]) {
        self.mad[self.at / 8..][..value.len()].copy_from_slice(value);
        self.at += 8 * value.len();
    }

    fn skip(&mut self, width: usize) {
        self.at += width;
    }

    fn required(&mut self, _: &'static str, width: usize, value: u64) {
        self.filler(width, value);
    }
}

fn mask(width: usize) -> u64 {
    u64::MAX >> (64 - width)
}

/// Implements [`Bits`] for types of which every bit pattern is a value.
macro_rules! plain_bits {
    ($($type:ty: |$value:ident| $to:expr, |$bits:ident| $from:expr;)+) => {$(
        impl $crate::cm::codec::Bits for $type {
            fn to_bits(self) -> u64 {
                let $value = self;
                u64::from($to)
            }

            fn from_bits($bits: u64) -> Result<Self, $crate::cm::ParseError> {
                Ok($from)
            }
        }
    )+};
}
pub(super) use plain_bits;

plain_bits! {
    bool: |flag| flag, |bits| bits != 0;
    u8: |number| number, |bits| bits as u8;
    u16: |number| number, |bits| bits as u16;
    u32: |number| number, |bits| bits as u32;
    u64: |number| number, |bits| bits;
    Qpn: |qpn| qpn.get(), |bits| Qpn::new(bits as u32);
    Psn: |psn| psn.get(), |bits| Psn::new(bits as u32);
}

impl Bits for Mtu {
    fn to_bits(self) -> u64 {
        self.code().into()
    }

    fn from_bits(value: u64) -> Result<Self, ParseError> {
        Self::from_code(value as u32).ok_or(ParseError::Field { field: "path MTU", value })
    }
}
