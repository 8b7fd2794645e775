//! The application's memory, reached by address as a NIC reaches it.
//!
//! We cannot pin pages, so any access may fault; here a fault is an error, not a crash. So any address
//! may be read. The `memory` crate has the safe ways to write.

mod access;
mod file_hold;
mod handover;
pub mod libc_calls;
mod maps;
mod pages;
mod recovery;
pub mod unmapping;

pub(crate) use access::forget_other_threads;
pub use access::{Access, wait_for_accesses};
pub use file_hold::FileHold;
pub use handover::copy_for_another_core;
pub(crate) use maps::program_shares_memory;
pub use maps::{Maps, SharedPages};
pub(crate) use pages::can_populate;
pub use pages::{persist, populate};
pub(crate) use recovery::{FAULTS, current_action};
pub use recovery::{after_action_change, change_mask, recover_from_faults};

use crate::arch;

/// Whether other processors see one's stores in the order in which it made them.
pub const STORES_IN_ORDER: bool = arch::STORES_IN_ORDER;

/// An access touched memory that is unmapped or protected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

fn checked(succeeded: bool) -> Result<(), Fault> {
    succeeded.then_some(()).ok_or(Fault)
}

const WORD: u64 = 8;

/// Copies `len` bytes into the application's memory. No aligned word of that is seen half written.
/// The last byte is stored last and only once, because programs poll on it.
///
/// # Safety
/// Whatever is mapped at the destination may be written.
#[inline(always)]
pub unsafe fn copy_in(to: u64, from: u64, len: usize) -> Result<(), Fault> {
    // SAFETY: the caller's promise.
    unsafe { copy(to, from, len as u64, to) }
}

/// Copies `len` bytes out of the application's memory. Each aligned word of that is read at once.
///
/// # Safety
/// Whatever is mapped at the destination may be written.
#[inline(always)]
pub unsafe fn copy_out(to: u64, from: u64, len: usize) -> Result<(), Fault> {
    // SAFETY: the caller's promise.
    unsafe { copy(to, from, len as u64, from) }
}

/// `aligned_like` is the one of the two addresses whose words must stay whole.
#[inline(always)]
unsafe fn copy(to: u64, from: u64, len: u64, aligned_like: u64) -> Result<(), Fault> {
    crate::simulation::count_copy(len);
    // SAFETY: the caller may have the destination written.
    unsafe {
        match (aligned_like | len) % WORD {
            0 => copy_piece(to, from, len),
            _ => copy_in_pieces(to, from, len, aligned_like),
        }
    }
}

#[inline(never)]
unsafe fn copy_in_pieces(to: u64, from: u64, len: u64, aligned_like: u64) -> Result<(), Fault> {
    pieces(aligned_like, len).try_for_each(|(offset, len)| {
        // SAFETY: the piece is part of the destination.
        unsafe { copy_piece(to.wrapping_add(offset), from.wrapping_add(offset), len) }
    })
}

/// Cuts a range into the offsets and lengths of whole words, and of 1, 2 or 4 aligned bytes around them.
#[inline(always)]
fn pieces(start: u64, len: u64) -> impl Iterator<Item = (u64, u64)> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let (left, alignment) =
            (len - offset, 1 << (start.wrapping_add(offset) | WORD).trailing_zeros());
        let piece = match alignment.min(1 << left.checked_ilog2()?) {
            WORD => left - left % WORD,
            short => short,
        };
        offset += piece;
        Some((offset - piece, piece))
    })
}

#[inline(always)]
unsafe fn copy_piece(to: u64, from: u64, len: u64) -> Result<(), Fault> {
    // SAFETY: the routine takes this length, and recovers from faults. The caller may have the
    // destination written.
    checked(unsafe { arch::softverbs_copy(to, from, len as usize) })
}

#[inline]
pub fn read(from: u64, into: &mut [u8]) -> Result<(), Fault> {
    // SAFETY: the destination is ours alone.
    unsafe { copy_out(into.as_mut_ptr().expose_provenance() as u64, from, into.len()) }
}

#[inline]
pub fn address_of<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}

/// Adds to the aligned word at `address`, and returns what it held.
///
/// # Safety
/// Whatever is mapped at the destination may be written.
pub unsafe fn fetch_add(address: u64, amount: u64) -> Result<u64, Fault> {
    let mut previous = 0;
    // SAFETY: the caller's promise, and the routine recovers from faults.
    checked(unsafe { arch::softverbs_fetch_add(address, amount, &mut previous) })?;
    Ok(previous)
}

/// Replaces the aligned word at `address` if it equals `expected`, and returns what it held.
///
/// # Safety
/// Whatever is mapped at the destination may be written.
pub unsafe fn compare_swap(address: u64, expected: u64, new: u64) -> Result<u64, Fault> {
    let mut previous = 0;
    // SAFETY: the caller's promise, and the routine recovers from faults.
    checked(unsafe { arch::softverbs_compare_swap(address, expected, new, &mut previous) })?;
    Ok(previous)
}

/// Asks for the cache line of `value`, to be read soon.
#[inline]
pub fn prefetch<T>(value: &T) {
    arch::prefetch(address_of(value));
}

/// Asks for sole ownership of the cache line of `value`, to be written soon.
#[inline]
pub fn prefetch_for_write<T>(value: &T) {
    arch::prefetch_for_write(address_of(value));
}

#[cfg(test)]
mod tests {
    use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

    use super::*;

    fn write(to: u64, bytes: &[u8]) -> Result<(), Fault> {
        // SAFETY: the tests pass only addresses from `three_pages`.
        unsafe { copy_in(to, address_of(bytes), bytes.len()) }
    }

    fn fetch_add(word: u64, amount: u64) -> Result<u64, Fault> {
        // SAFETY: as for `write`.
        unsafe { super::fetch_add(word, amount) }
    }

    fn compare_swap(word: u64, expected: u64, new: u64) -> Result<u64, Fault> {
        // SAFETY: as for `write`, or the address is null.
        unsafe { super::compare_swap(word, expected, new) }
    }

    fn copy_for_another_core(to: u64, from: u64, len: usize) -> Result<(), Fault> {
        // SAFETY: as for `write`, or the buffer is the test's own.
        unsafe { super::copy_for_another_core(to, from, len) }
    }

    pub const PAGE: u64 = 4096;

    /// Three pages: writable, read-only and inaccessible.
    pub fn three_pages() -> u64 {
        let (all, page) = (ProtFlags::READ | ProtFlags::WRITE, PAGE as usize);
        // SAFETY: only the fresh mapping is affected.
        unsafe {
            let start =
                mm::mmap_anonymous(std::ptr::null_mut(), 3 * page, all, MapFlags::PRIVATE).unwrap();
            mm::mprotect(start.byte_add(page), page, MprotectFlags::READ).unwrap();
            mm::mprotect(start.byte_add(2 * page), page, MprotectFlags::empty()).unwrap();
            start as u64
        }
    }

    #[test]
    fn every_length_copies_its_bytes_and_no_others() {
        let source: Vec<u8> = (0..9000u32).map(|i| (i % 251) as u8 + 1).collect();
        for len in (0..1200).chain([4095, 4096, 4097, 8999]) {
            for lead in [0, 1, 31] {
                let mut target = vec![0; lead + len + 70];
                read(address_of(&source[1..]), &mut target[lead..lead + len]).unwrap();
                assert_eq!(target[lead..lead + len], source[1..=len], "{len} bytes");
                assert!(target[..lead].iter().chain(&target[lead + len..]).all(|&byte| byte == 0));
            }
        }
    }

    #[test]
    fn no_piece_ends_inside_an_aligned_word_of_any_size() {
        for (start, len) in (0..16).flat_map(|start| (0..40).map(move |len| (start, len))) {
            let ends: Vec<_> =
                pieces(start, len).map(|(offset, len)| start + offset + len).collect();
            assert_eq!(*ends.last().unwrap_or(&start), start + len);
            for (end, size) in ends.iter().flat_map(|end| [2, 4, 8].map(|size| (end, size))) {
                let word = end - end % size;
                let is_inside = start <= word && word + size <= start + len;
                assert!(word == *end || !is_inside, "{len} bytes at {start} are cut at {end}");
            }
        }
    }

    #[test]
    fn a_copy_for_another_core_is_exact_and_may_fault() {
        recover_from_faults();
        let source: Vec<u8> = (0..5000u32).map(|i| (i % 251) as u8 + 1).collect();
        // Enough for both ways to be taken, whichever is chosen.
        for len in (4090..4300).cycle().take(5000) {
            let mut target = vec![0; 5000];
            let lead = target.as_ptr().align_offset(64);
            let to = target[lead..].as_mut_ptr().expose_provenance() as u64;
            copy_for_another_core(to, address_of(&source[8..]), len).unwrap();
            assert_eq!(target[lead..lead + len], source[8..8 + len]);
            assert!(target[lead + len..].iter().all(|&byte| byte == 0));
        }
        let start = three_pages();
        assert_eq!(copy_for_another_core(start, start + PAGE + 64, 4096), Err(Fault));
    }

    #[test]
    fn a_fault_is_an_error() {
        recover_from_faults();
        let start = three_pages();
        for len in [1, 3, 4, 7, 8, 16, 31, 200, 3000] {
            let mut buffer = vec![0; len];
            assert_eq!(write(start + PAGE - len as u64, &buffer), Ok(()));
            assert_eq!(write(start + PAGE - len as u64 + 1, &buffer), Err(Fault));
            assert_eq!(read(start + 2 * PAGE - len as u64 + 1, &mut buffer), Err(Fault));
        }
        assert_eq!(fetch_add(start + PAGE, 1), Err(Fault));
        assert_eq!(compare_swap(0, 0, 1), Err(Fault));
    }

    #[test]
    fn atomics_return_the_previous_value() {
        let word = three_pages();
        assert_eq!(fetch_add(word, 5), Ok(0));
        assert_eq!(compare_swap(word, 4, 9), Ok(5));
        assert_eq!(compare_swap(word, 5, 9), Ok(5));
        assert_eq!(fetch_add(word, 0), Ok(9));
    }
}
