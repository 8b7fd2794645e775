//! Copies within this process. A page that is unmapped or protected makes them fail.

use std::sync::atomic::AtomicU64;

use os::memory::{self, address_of};
use queue::{Address, Atomic, Fault, Piece, Span};

#[inline]
pub fn start_of(piece: Piece) -> Address {
    match piece {
        Piece::Memory(bytes) => bytes.start(),
        Piece::Bytes(bytes) => Address(address_of(bytes)),
    }
}

#[inline]
pub fn read(from: Address, into: &mut [u8]) -> Result<(), Fault> {
    memory::read(from.0, into).map_err(|_| Fault)
}

/// Fills `to`. No aligned word is seen half written, and the last byte is stored last.
#[inline(always)]
pub fn copy_in(to: Span, from: Address) -> Result<(), Fault> {
    // SAFETY: a span may be written.
    unsafe { memory::copy_in(to.start().0, from.0, to.size() as usize) }.map_err(|_| Fault)
}

#[inline]
pub fn write(to: Span, bytes: &[u8]) -> Result<(), Fault> {
    copy_in(to.part(0, bytes.len() as u64).ok_or(Fault)?, Address(address_of(bytes)))
}

/// Copies `len` bytes to `offset` in `words`, which another core is to read next.
#[inline(always)]
pub fn copy_to_ring(
    words: &[AtomicU64],
    offset: u32,
    from: Address,
    len: u32,
) -> Result<(), Fault> {
    if u64::from(offset) + u64::from(len) > size_of_val(words) as u64 {
        return Err(Fault);
    }
    let to = address_of(words) + u64::from(offset);
    // SAFETY: the destination is inside `words`, which are atomic and so may change.
    unsafe { memory::copy_for_another_core(to, from.0, len as usize) }.map_err(|_| Fault)
}

/// Returns the previous value.
pub fn atomic(word: Span, operation: Atomic) -> Result<u64, Fault> {
    let Address(at) = word.part(0, Atomic::LEN.into()).ok_or(Fault)?.start();
    // SAFETY: a span may be written, and this one holds a word.
    let previous = unsafe {
        match operation {
            Atomic::FetchAdd(amount) => memory::fetch_add(at, amount),
            Atomic::CompareSwap { expected, new } => memory::compare_swap(at, expected, new),
        }
    };
    previous.map_err(|_| Fault)
}
