//! arm64.

use std::arch::{asm, global_asm};

pub use super::softverbs_copy as softverbs_copy_uncached;

global_asm!(
    ".pushsection .text.softverbs_access,\"ax\",@progbits",
    ".p2align 6",
    ".globl softverbs_copy, softverbs_fetch_add, softverbs_compare_swap, softverbs_faulted",
    ".hidden softverbs_copy, softverbs_fetch_add, softverbs_compare_swap, softverbs_faulted",
    ".type softverbs_copy, @function",
    // The last word, or all of something shorter, is stored behind a barrier.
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
    "4: ldr x3, [x1]",
    "dmb ishst",
    "str x3, [x0]",
    "b 9f",
    "6: dmb ishst",
    "tbnz x2, 2, 8f",
    "tbnz x2, 1, 7f",
    "ldrb w3, [x1]",
    "strb w3, [x0]",
    "b 9f",
    "7: ldrh w3, [x1]",
    "strh w3, [x0]",
    "b 9f",
    "8: ldr w3, [x1]",
    "str w3, [x0]",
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

/// Makes a client request. Without valgrind it does nothing, and returns 0.
pub fn ask_valgrind(request: u64, first: u64, second: u64) -> u64 {
    let (arguments, mut result) = ([request, first, second, 0, 0, 0], 0u64);
    // SAFETY: the rotations add up to none. Valgrind knows the sequence, and reads the arguments.
    unsafe {
        asm!("ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61", "orr x10, x10, x10",
            in("x4") arguments.as_ptr(), inout("x3") result, options(nostack));
    }
    result
}

pub const CALL_LEN: usize = 4;
pub const JUMP_LEN: usize = 16;
/// A call reaches 128 MiB either way.
pub const MOST_CALL_STEPS: i8 = 7;

/// The low 26 bits of `b` and `bl` are the distance in instructions.
const DISTANCE: u32 = (1 << 26) - 1;

/// The address and the target of each direct call or jump in `code`, which is at `start`.
pub fn direct_calls(code: &[u8], start: usize) -> impl Iterator<Item = (usize, usize)> {
    const BRANCH: u32 = 0b00101;

    let words = code.as_chunks::<CALL_LEN>().0.iter().map(|word| u32::from_le_bytes(*word));
    words.enumerate().filter(|(_, word)| word >> 26 & 0x1f == BRANCH).map(move |(index, word)| {
        let (address, distance) = (start + CALL_LEN * index, (word << 6) as i32 >> 4);
        (address, address.wrapping_add_signed(distance as isize))
    })
}

/// # Safety
/// There is a writable direct call at `instruction`, and code that stands for its target `steps` away.
pub unsafe fn move_call_target(instruction: usize, steps: i8) {
    let word = std::ptr::with_exposed_provenance_mut::<u32>(instruction);
    let further = (isize::from(steps) * super::CALL_STEP / CALL_LEN as isize) as u32;
    // SAFETY: the caller's promise. The architecture lets a running `b` or `bl` become another, and
    // Linux lets programs clean the two caches.
    unsafe {
        let old = word.read();
        word.write_volatile(old & !DISTANCE | old.wrapping_add(further) & DISTANCE);
        asm!("dc cvau, {0}", "dsb ish", "ic ivau, {0}", "dsb ish", "isb", in(reg) word, options(nostack, preserves_flags));
    }
}

/// `ldr x16, 8` and `br x16`, followed by the address.
pub fn jump_to(target: usize) -> [u8; JUMP_LEN] {
    (0xd61f_0200_5800_0050 | (target as u128) << 64).to_le_bytes()
}
