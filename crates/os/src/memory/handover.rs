//! Copying into memory that another core is to read next.
//!
//! Through the caches is quickest if the two cores share one. If they are on different dies it can
//! be five times as slow as through memory. Threads and virtual processors move, so we keep timing both.

use std::cell::Cell;

use super::{Fault, checked, copy_out};
use crate::arch;

/// Below this, the fence after the stores costs more than they can save.
const SHORTEST: usize = 4096;
/// In so many copies, the first is timed through the caches and the second past them.
const PERIOD: u32 = 256;
const MOST_VOTES: i8 = 2;

#[derive(Clone, Copy)]
struct Timings {
    copies: u32,
    cached_ticks_per_kib: u64,
    /// Positive for going past the caches.
    votes: i8,
}

thread_local! {
    static TIMINGS: Cell<Timings> =
        const { Cell::new(Timings { copies: 0, cached_ticks_per_kib: 0, votes: 0 }) };
}

/// Unlike [`copy_out`], it stores in any order.
///
/// # Safety
/// Whatever is mapped at the destination may be written.
#[inline(always)]
pub unsafe fn copy_for_another_core(to: u64, from: u64, len: usize) -> Result<(), Fault> {
    let is_long = len >= SHORTEST && to.is_multiple_of(64) && from.is_multiple_of(8);
    // SAFETY: the caller's promise.
    unsafe { if is_long { copy_long(to, from, len) } else { copy_out(to, from, len) } }
}

#[inline(never)]
unsafe fn copy_long(to: u64, from: u64, len: usize) -> Result<(), Fault> {
    let mut known = TIMINGS.get();
    let turn = known.copies % PERIOD;
    let started = if turn <= 1 { arch::ticks() } else { 0 };
    // SAFETY: the caller may have the destination written.
    let copied = unsafe {
        match turn == 1 || turn > 1 && known.votes > 0 {
            true => copy_past_caches(to, from, len),
            false => copy_out(to, from, len),
        }
    };
    let cost = || arch::ticks().wrapping_sub(started) / (len as u64 >> 10);
    match turn {
        0 => known.cached_ticks_per_kib = cost(),
        // The reader pays too, so it must be clearly better.
        1 if known.cached_ticks_per_kib / 2 > cost() => {
            known.votes = MOST_VOTES.min(known.votes + 1)
        }
        1 => known.votes = (known.votes - 1).max(1 - MOST_VOTES),
        _ => {}
    }
    TIMINGS.set(Timings { copies: known.copies.wrapping_add(1), ..known });
    copied
}

unsafe fn copy_past_caches(to: u64, from: u64, len: usize) -> Result<(), Fault> {
    let lines = len - len % 64;
    crate::simulation::count_copy(lines as u64);
    // SAFETY: `to` is aligned to a line and there is at least one. The routine recovers from faults.
    checked(unsafe { arch::softverbs_copy_uncached(to, from, lines) })?;
    // SAFETY: this is the rest of the destination.
    unsafe { copy_out(to + lines as u64, from + lines as u64, len - lines) }
}
