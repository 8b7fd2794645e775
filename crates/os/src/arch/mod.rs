//! What differs between processors.
//!
//! The routines that may fault use no stack, so recovery only has to jump to their end.

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("softverbs has fault-recovering copy routines for x86-64 and arm64 only");

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod native;

pub use native::{
    STORES_IN_ORDER, prefetch, prefetch_for_write, softverbs_copy_uncached, this_thread, ticks,
};

unsafe extern "C" {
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
