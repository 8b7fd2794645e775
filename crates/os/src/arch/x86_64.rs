//! x86-64.

use std::arch::{asm, global_asm};

global_asm!(
    ".pushsection .text.softverbs_access,\"ax\",@progbits",
    ".p2align 6",
    ".globl softverbs_copy, softverbs_fetch_add, softverbs_compare_swap, softverbs_faulted",
    ".hidden softverbs_copy, softverbs_fetch_add, softverbs_compare_swap, softverbs_faulted",
    ".type softverbs_copy, @function",
    "softverbs_copy:",
    "cmp rdx, 8",
    "ja 5f",
    "jb 2f",
    "mov rax, [rsi]",
    "mov [rdi], rax",
    "mov eax, 1",
    "ret",
    "2: cmp edx, 2",
    "ja 4f",
    "je 3f",
    "test edx, edx",
    "jz 9f",
    "movzx eax, byte ptr [rsi]",
    "mov [rdi], al",
    "jmp 9f",
    "3: movzx eax, word ptr [rsi]",
    "mov [rdi], ax",
    "jmp 9f",
    "4: mov eax, [rsi]",
    "mov [rdi], eax",
    "jmp 9f",
    // The last 16 bytes are stored last. They may overlap the rest by one whole word.
    "5: movups xmm1, [rsi + rdx - 16]",
    "lea r8, [rdi + rdx - 16]",
    "cmp rdx, 16",
    "je 8f",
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
    "shr rcx, 3",
    "rep movsq",
    "8: movups [r8], xmm1",
    "9: mov eax, 1",
    "ret",
    ".size softverbs_copy, . - softverbs_copy",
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
    "jnz 2b",
    "sfence",
    "mov eax, 1",
    "ret",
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
    /// `to` and `len` are multiples of 64, and `len` is not 0.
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

/// Makes a client request. Without valgrind it does nothing, and returns 0.
pub fn ask_valgrind(request: u64, first: u64, second: u64) -> u64 {
    let (arguments, mut result) = ([request, first, second, 0, 0, 0], 0u64);
    // SAFETY: the rotations add up to none. Valgrind knows the sequence, and reads the arguments.
    unsafe {
        asm!("rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") arguments.as_ptr(), inout("rdx") result, options(nostack));
    }
    result
}

pub const CALL_LEN: usize = 5;
pub const JUMP_LEN: usize = 14;
/// A call reaches 2 GiB either way.
pub const MOST_CALL_STEPS: i8 = 126;

/// The address and the target of all that looks like a direct call or jump in `code`, which is at
/// `start`. Other bytes may look like one, but with odds of 1 in 2^39 for any given target.
pub fn direct_calls(code: &[u8], start: usize) -> impl Iterator<Item = (usize, usize)> {
    const CALL: u8 = 0xe8;
    const JUMP: u8 = 0xe9;

    memchr::memchr2_iter(CALL, JUMP, code).filter_map(move |at| {
        let distance = i32::from_le_bytes(*code[at + 1..].first_chunk()?);
        Some((start + at, (start + at + CALL_LEN).wrapping_add_signed(distance as isize)))
    })
}

/// # Safety
/// There is a writable direct call at `instruction`, and code that stands for its target `steps` away.
pub unsafe fn move_call_target(instruction: usize, steps: i8) {
    let top_byte = std::ptr::with_exposed_provenance_mut::<i8>(instruction + CALL_LEN - 1);
    // SAFETY: the caller's promise.
    unsafe { top_byte.write_volatile(top_byte.read().wrapping_add(steps)) }
}

/// `jmp [rip]`, followed by the address.
pub fn jump_to(target: usize) -> [u8; JUMP_LEN] {
    let mut code = [0; JUMP_LEN];
    code[..2].copy_from_slice(&[0xff, 0x25]);
    code[6..].copy_from_slice(&target.to_le_bytes());
    code
}
