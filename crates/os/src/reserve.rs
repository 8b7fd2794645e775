//! Memory that is held back for when `malloc` fails, since Rust would then end the process.
//!
//! It lets each call that has begun come to its end, with an error and its message. Neither the
//! program nor the order in which threads run can take it away, as they could a block from `malloc`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

/// The length of each pool's blocks. They take up no memory until they are used.
const BLOCK_LENS: [usize; 12] =
    [256, 256, 256, 256, 256, 256, 256, 256, 2048, 2048, 8192, 128 << 10];
const LONGEST_POOL: usize = 512 << 10;
/// Where each pool begins, and where the last ends.
const STARTS: [usize; BLOCK_LENS.len() + 1] = {
    let (mut starts, mut pool) = ([0; _], 0);
    while pool < BLOCK_LENS.len() {
        starts[pool + 1] = starts[pool] + block_count(pool) * BLOCK_LENS[pool];
        pool += 1;
    }
    starts
};
/// More than the small allocations of any one create.
const HEADROOM: Layout = Layout::new::<[u8; 48 << 10]>();

const fn block_count(pool: usize) -> usize {
    if 64 * BLOCK_LENS[pool] <= LONGEST_POOL { 64 } else { LONGEST_POOL / BLOCK_LENS[pool] }
}

#[repr(C, align(256))]
struct Reserve {
    bytes: UnsafeCell<[u8; STARTS[BLOCK_LENS.len()]]>,
    /// A bit for each block.
    taken: [AtomicU64; BLOCK_LENS.len()],
}

// SAFETY: only the thread that has set a block's bit gets its bytes.
unsafe impl Sync for Reserve {}

static RESERVE: Reserve = Reserve::new();
/// It stays set, since `malloc` can go on failing for one thread while it has room for another.
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

impl Reserve {
    const fn new() -> Self {
        Self { bytes: UnsafeCell::new([0; _]), taken: [const { AtomicU64::new(0) }; _] }
    }

    fn take(&self, layout: Layout) -> Option<*mut u8> {
        let fits = |pool: &usize| {
            layout.size() <= BLOCK_LENS[*pool] && layout.align() <= align_of::<Self>()
        };
        (0..BLOCK_LENS.len()).filter(fits).find_map(|pool| {
            let set_lowest_zero = |bits: u64| {
                ((bits.trailing_ones() as usize) < block_count(pool)).then(|| bits | (bits + 1))
            };
            let block = self.taken[pool]
                .fetch_update(Acquire, Relaxed, set_lowest_zero)
                .ok()?
                .trailing_ones();
            Some(
                self.bytes
                    .get()
                    .cast::<u8>()
                    .wrapping_add(STARTS[pool] + block as usize * BLOCK_LENS[pool]),
            )
        })
    }

    #[inline]
    fn offset_of(&self, block: *mut u8) -> Option<usize> {
        Some(block.addr().wrapping_sub(self.bytes.get().addr()))
            .filter(|it| *it < size_of_val(&self.bytes))
    }

    #[cold]
    fn give_back(&self, offset: usize) {
        let pool = STARTS.partition_point(|start| *start <= offset) - 1;
        self.taken[pool].fetch_and(!(1 << ((offset - STARTS[pool]) / BLOCK_LENS[pool])), Release);
    }
}

/// Whether there is enough memory for one more object. It costs nothing until `malloc` has failed.
pub fn has_headroom() -> bool {
    if !HAS_FAILED.load(Relaxed) {
        return true;
    }
    // SAFETY: the layout is not empty.
    let trial = std::hint::black_box(unsafe { System.alloc(HEADROOM) });
    let has_room = !trial.is_null();
    if has_room {
        // SAFETY: it has just been allocated with this layout.
        unsafe { System.dealloc(trial, HEADROOM) };
    }
    has_room
}

#[cold]
fn zeros_from_reserve(layout: Layout) -> *mut u8 {
    HAS_FAILED.store(true, Relaxed);
    // SAFETY: the block is ours, and at least that long.
    RESERVE
        .take(layout)
        .inspect(|block| unsafe { block.write_bytes(0, layout.size()) })
        .unwrap_or(null_mut())
}

/// The program's `malloc`, and the reserve where that fails.
pub struct Malloc;

// SAFETY: each block is the system's or the reserve's, and goes back to where it came from.
unsafe impl GlobalAlloc for Malloc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = unsafe { System.alloc(layout) };
        if block.is_null() { zeros_from_reserve(layout) } else { block }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = unsafe { System.alloc_zeroed(layout) };
        if block.is_null() { zeros_from_reserve(layout) } else { block }
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, len: usize) -> *mut u8 {
        if RESERVE.offset_of(old).is_none() {
            // SAFETY: the caller's promise, and the block is the system's.
            let new = unsafe { System.realloc(old, layout, len) };
            if !new.is_null() {
                return new;
            }
        }
        // SAFETY: the caller promises that this layout is valid, and that `old` has the other.
        unsafe {
            let new = self.alloc(Layout::from_size_align_unchecked(len, layout.align()));
            if !new.is_null() {
                new.copy_from_nonoverlapping(old, len.min(layout.size()));
                self.dealloc(old, layout);
            }
            new
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match RESERVE.offset_of(block) {
            Some(offset) => RESERVE.give_back(offset),
            // SAFETY: the caller's promise, and the block is the system's.
            None => unsafe { System.dealloc(block, layout) },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_lie_apart_and_each_can_be_taken_again() {
        static RESERVE: Reserve = Reserve::new();
        let take = |len| RESERVE.offset_of(RESERVE.take(Layout::array::<u8>(len).unwrap())?);

        assert_eq!(take((128 << 10) + 1), None);
        let long: Vec<_> = std::iter::from_fn(|| take(2048)).collect();
        let short: Vec<_> = std::iter::from_fn(|| take(256)).collect();
        assert_eq!((long.len(), short.len()), (3 * 64 + 4, 8 * 64));
        assert!(
            long.is_sorted_by(|a, b| a + 2048 <= *b) && short.is_sorted_by(|a, b| a + 256 <= *b)
        );
        assert_eq!(short[short.len() - 1] + 256, long[0]);
        for offset in short.into_iter().chain(long) {
            RESERVE.give_back(offset);
            assert_eq!((take(1), take(1)), (Some(offset), None));
        }
    }
}
