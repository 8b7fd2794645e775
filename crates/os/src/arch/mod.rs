//! What differs between processors.
//!
//! The routines that may fault use no stack, so recovery only has to jump to their end.

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("softverbs has fault-recovering copy routines for x86-64 and arm64 only");

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod native;

pub use native::{
    CALL_LEN, JUMP_LEN, MOST_CALL_STEPS, STORES_IN_ORDER, ask_valgrind, direct_calls, jump_to,
    move_call_target, prefetch, prefetch_for_write, softverbs_copy_uncached, this_thread, ticks,
};

/// The unit by which [`move_call_target`] moves a call's target: the last byte of an x86-64 call.
pub const CALL_STEP: isize = 1 << 24;

unsafe extern "C" {
    /// `len` is 1, 2, 4 or a multiple of 8. Each 8 bytes, or the fewer, are loaded and stored at once.
    pub fn softverbs_copy(to: u64, from: u64, len: usize) -> bool;
    pub fn softverbs_fetch_add(address: u64, amount: u64, previous: &mut u64) -> bool;
    pub fn softverbs_compare_swap(address: u64, expected: u64, new: u64, old: &mut u64) -> bool;
    fn softverbs_faulted() -> bool;
}

/// If the interrupted code is one of the routines, makes it return false.
pub fn resume_as_failed(context: &mut libc::mcontext_t) -> bool {
    let [start, end] = [softverbs_copy as *const (), softverbs_faulted as *const ()];
    let counter = native::program_counter(context);
    let ours = (start.addr()..end.addr()).contains(&(*counter as usize));
    if ours {
        *counter = end.addr() as _;
    }
    ours
}
