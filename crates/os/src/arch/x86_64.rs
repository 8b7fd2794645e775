//! x86-64.

use std::arch::{asm, global_asm};

global_asm!(
    ".pushsection .text.softverbs_access,\"ax\",@progbits",
    ".p2align 6",
    ".globl softverbs_copy, softverbs_fetch_add, softverbs_compare_swap, softverbs_faulted",
    ".hidden softverbs_copy, softverbs_fetch_add, softverbs_compare_swap, softverbs_faulted",
    ".type softverbs_copy, @function",
    // Each size class stores a head, unless the tail covers everything, and then its tail.
    "softverbs_copy:",
    "cmp rdx, 16",
    "ja 5f",
    "cmp edx, 8",
    "jb 2f",
    "mov rcx, [rsi + rdx - 8]",
    "je 21f",
    "mov rax, [rsi]",
    "mov [rdi], rax",
    "21: mov [rdi + rdx - 8], rcx",
    "mov eax, 1",
    "ret",
    "2: cmp edx, 4",
    "jb 3f",
    "mov ecx, [rsi + rdx - 4]",
    "je 22f",
    "mov eax, [rsi]",
    "mov [rdi], eax",
    "22: mov [rdi + rdx - 4], ecx",
    "jmp 9f",
    "3: cmp edx, 2",
    "jb 4f",
    "movzx eax, word ptr [rsi]",
    "mov [rdi], ax",
    "je 9f",
    "4: test edx, edx",
    "jz 9f",
    "movzx eax, byte ptr [rsi + rdx - 1]",
    "mov [rdi + rdx - 1], al",
    "jmp 9f",
    "5: movups xmm1, [rsi + rdx - 16]",
    "lea r8, [rdi + rdx - 16]",
    "cmp rdx, 512",
    "ja 7f",
    "6: movups xmm0, [rsi]",
    "movups [rdi], xmm0",
    "add rsi, 16",
    "add rdi, 16",
    "cmp rdi, r8",
    "jb 6b",
    "jmp 8f",
    // A string copy stores in any order, but before the stores that follow it.
    "7: lea rcx, [rdx - 16]",
    "rep movsb",
    "8: movups [r8], xmm1",
    "9: mov eax, 1",
    "ret",
    ".size softverbs_copy, . - softverbs_copy",
    // Whole lines go past the caches, and the rest as usual.
    ".globl softverbs_copy_uncached",
    ".hidden softverbs_copy_uncached",
    "softverbs_copy_uncached:",
    "2: movups xmm0, [rsi]",
    "movups xmm1, [rsi + 16]",
    "movups xmm2, [rsi + 32]",
    "movups xmm3, [rsi + 48]",
    "movntps [rdi], xmm0",
    "movntps [rdi + 16], xmm1",
    "movntps [rdi + 32], xmm2",
    "movntps [rdi + 48], xmm3",
    "add rsi, 64",
    "add rdi, 64",
    "sub rdx, 64",
    "cmp rdx, 64",
    "jae 2b",
    "sfence",
    "jmp softverbs_copy",
    "softverbs_fetch_add:",
    "lock xadd [rdi], rsi",
    "mov [rdx], rsi",
    "mov eax, 1",
    "ret",
    "softverbs_compare_swap:",
    "mov rax, rsi",
    "lock cmpxchg [rdi], rdx",
    "mov [rcx], rax",
    "mov eax, 1",
    "ret",
    "softverbs_faulted:",
    "xor eax, eax",
    "ret",
    ".popsection",
);

pub const STORES_IN_ORDER: bool = true;

unsafe extern "C" {
    /// `to` is aligned to 64 bytes, and `len` is at least 64.
    pub fn softverbs_copy_uncached(to: u64, from: u64, len: usize) -> bool;
}

pub fn program_counter(context: &mut libc::mcontext_t) -> &mut i64 {
    &mut context.gregs[libc::REG_RIP as usize]
}

#[inline(always)]
pub fn this_thread() -> usize {
    let pointer;
    // SAFETY: the ABI keeps the address of a thread's control block in its first word.
    unsafe {
        asm!("mov {}, fs:0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags))
    };
    pointer
}

#[inline(always)]
pub fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[inline]
pub fn prefetch(address: u64) {
    // SAFETY: a prefetch never faults and changes nothing.
    unsafe { asm!("prefetcht0 [{}]", in(reg) address, options(nostack, preserves_flags, readonly)) }
}

#[inline]
pub fn prefetch_for_write(address: u64) {
    // SAFETY: a prefetch never faults and changes nothing.
    unsafe { asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly)) }
}
