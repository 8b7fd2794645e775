//! arm64.

use std::arch::{asm, global_asm};

pub use super::softverbs_copy as softverbs_copy_uncached;

global_asm!(
    ".pushsection .text.softverbs_access,\"ax\",@progbits",
    ".p2align 6",
    ".globl softverbs_copy, softverbs_fetch_add, softverbs_compare_swap, softverbs_faulted",
    ".hidden softverbs_copy, softverbs_fetch_add, softverbs_compare_swap, softverbs_faulted",
    ".type softverbs_copy, @function",
    // The last word, or the last byte of something shorter, is stored behind a barrier.
    "softverbs_copy:",
    "cbz x2, 9f",
    "cmp x2, 8",
    "b.lo 6f",
    "2: cmp x2, 40",
    "b.lo 3f",
    "ldp q0, q1, [x1], 32",
    "stp q0, q1, [x0], 32",
    "sub x2, x2, 32",
    "b 2b",
    "3: cmp x2, 16",
    "b.lo 4f",
    "ldr x3, [x1], 8",
    "str x3, [x0], 8",
    "sub x2, x2, 8",
    "b 3b",
    "4: cmp x2, 8",
    "b.eq 5f",
    "ldrb w3, [x1], 1",
    "strb w3, [x0], 1",
    "sub x2, x2, 1",
    "b 4b",
    "5: ldr x3, [x1]",
    "dmb ishst",
    "str x3, [x0]",
    "b 9f",
    "6: ldrb w3, [x1], 1",
    "subs x2, x2, 1",
    "b.eq 7f",
    "strb w3, [x0], 1",
    "b 6b",
    "7: dmb ishst",
    "strb w3, [x0]",
    "9: mov w0, 1",
    "ret",
    ".size softverbs_copy, . - softverbs_copy",
    "softverbs_fetch_add:",
    "2: ldaxr x3, [x0]",
    "add x4, x3, x1",
    "stlxr w5, x4, [x0]",
    "cbnz w5, 2b",
    "str x3, [x2]",
    "mov w0, 1",
    "ret",
    // It always stores, so that memory which cannot be written faults whatever it holds.
    "softverbs_compare_swap:",
    "2: ldaxr x4, [x0]",
    "cmp x4, x1",
    "csel x6, x2, x4, eq",
    "stlxr w5, x6, [x0]",
    "cbnz w5, 2b",
    "str x4, [x3]",
    "mov w0, 1",
    "ret",
    "softverbs_faulted:",
    "mov w0, 0",
    "ret",
    ".popsection",
);

pub const STORES_IN_ORDER: bool = false;

pub fn program_counter(context: &mut libc::mcontext_t) -> &mut u64 {
    &mut context.pc
}

#[inline(always)]
pub fn this_thread() -> usize {
    let pointer;
    // SAFETY: the ABI keeps the address of a thread's control block in this register.
    unsafe {
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags))
    };
    pointer
}

/// The counter's own rate may be anything from a few megahertz to a gigahertz.
#[inline(always)]
pub fn ticks() -> u64 {
    const PER_SECOND: u64 = 3_000_000_000;

    let (count, rate): (u64, u64);
    // SAFETY: Linux lets programs read both registers.
    unsafe {
        asm!("mrs {}, cntvct_el0", "mrs {}, cntfrq_el0", out(reg) count, out(reg) rate, options(nomem, nostack, preserves_flags))
    };
    count.wrapping_mul(PER_SECOND.div_ceil(rate.max(1)))
}

#[inline]
pub fn prefetch(address: u64) {
    // SAFETY: a prefetch never faults and changes nothing.
    unsafe {
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly))
    }
}

#[inline]
pub fn prefetch_for_write(address: u64) {
    // SAFETY: a prefetch never faults and changes nothing.
    unsafe {
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly))
    }
}
