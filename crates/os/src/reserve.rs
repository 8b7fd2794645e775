//! Memory that is held back for when `malloc` fails, since Rust would then end the process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{MapFlags, ProtFlags};

/// `malloc` asks the kernel for 128 KiB more than it needs.
const LEN: usize = 512 << 10;

/// A mapping that is never touched, so it counts against the process's limits and uses no memory.
/// Unlike a block from `malloc`, it makes room in every thread's arena.
static RESERVE: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

/// Returns whether the reserve is there. This costs nothing while it is.
pub fn replenish() -> bool {
    if !RESERVE.load(Relaxed).is_null() {
        return true;
    }
    let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
    // SAFETY: the kernel picks an unused address.
    let mapped = unsafe { rustix::mm::mmap_anonymous(null_mut(), LEN, rights, flags) };
    mapped.map(put_in_place).is_ok()
}

fn put_in_place(reserve: *mut c_void) {
    let earlier = RESERVE.swap(reserve, Relaxed);
    if !earlier.is_null() {
        // SAFETY: the swap has given us the only pointer to that mapping.
        let _ = unsafe { rustix::mm::munmap(earlier, LEN) };
    }
}

fn with_reserve(allocate: impl Fn() -> *mut u8) -> *mut u8 {
    let block = allocate();
    if !block.is_null() {
        return block;
    }
    put_in_place(null_mut());
    allocate()
}

/// The program's `malloc`, which is tried once more after giving up the reserve.
pub struct Malloc;

// SAFETY: each call is passed on as it is, and one that fails changes nothing.
unsafe impl GlobalAlloc for Malloc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        with_reserve(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        with_reserve(|| unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, len: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        with_reserve(|| unsafe { System.realloc(block, layout, len) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}
