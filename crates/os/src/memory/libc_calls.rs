//! Bringing the calls that the C library makes to its own `munmap` and the like to [`intercept`].
//!
//! `free`, `realloc`, `malloc_trim` and a thread's exit give memory back through direct calls, which
//! no preloaded symbol sees. So each such call instruction is aimed at a stub that jumps to us, and
//! we call the function. The functions themselves stay untouched, because UCX, Open MPI and libfabric
//! overwrite their first instructions with hooks of their own.
//!
//! Each stub lies the same multiple of [`arch::CALL_STEP`] away from its function. Aiming a call
//! there changes so little of the instruction that a thread which is running it sees the old
//! target or the new.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{io, mem, ptr};

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::unmapping::{SBRK, intercept};
use crate::arch;
use crate::fork::PerProcess;

/// A function ignores the registers that it does not need.
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> isize;

struct Hook {
    name: &'static CStr,
    number: c_long,
    returns_int: bool,
    replacement: Function,
}

const HOOKS: [Hook; 6] = [
    Hook { name: c"mmap", number: libc::SYS_mmap, returns_int: false, replacement: call::<0> },
    Hook { name: c"munmap", number: libc::SYS_munmap, returns_int: true, replacement: call::<1> },
    Hook { name: c"mremap", number: libc::SYS_mremap, returns_int: false, replacement: call::<2> },
    Hook { name: c"madvise", number: libc::SYS_madvise, returns_int: true, replacement: call::<3> },
    Hook { name: c"brk", number: libc::SYS_brk, returns_int: true, replacement: call::<4> },
    Hook { name: c"sbrk", number: SBRK, returns_int: false, replacement: call::<5> },
];

/// The address of each hook's function in libc.
static ORIGINALS: [AtomicUsize; HOOKS.len()] = [const { AtomicUsize::new(0) }; _];

unsafe extern "C" fn call<const HOOK: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> isize {
    let Hook { number, returns_int, .. } = HOOKS[HOOK];
    intercept(number, [a, b, c, d, e, f], |[a, b, c, d, e, f]| {
        let original = ORIGINALS[HOOK].load(Acquire);
        // SAFETY: libc meant to call this function with these arguments.
        let result = unsafe { mem::transmute::<usize, Function>(original)(a, b, c, d, e, f) };
        if returns_int { result as c_int as isize } else { result }
    })
}

/// Only the first call does anything. After an error, some of libc's calls go unnoticed.
pub fn redirect() -> io::Result<()> {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    static ONE_AT_A_TIME: PerProcess<Mutex<()>> = PerProcess::new();

    if IS_DONE.load(Acquire) {
        return Ok(());
    }
    // These take the loader's lock, whose holder may be a constructor that is on its way here.
    let functions = find_functions().ok_or_else(|| io::Error::other("libc.so.6 is not loaded"))?;
    let code = code_around(functions[0]).ok_or_else(|| io::Error::other("libc has no code"))?;
    let _alone = ONE_AT_A_TIME.get().lock();
    let outcome = if IS_DONE.load(Acquire) { Ok(()) } else { redirect_calls(code, functions) };
    IS_DONE.store(true, Release);
    outcome
}

fn redirect_calls(code: Range<usize>, functions: [usize; HOOKS.len()]) -> io::Result<()> {
    ORIGINALS
        .iter()
        .zip(functions)
        .for_each(|(original, address)| original.store(address, Release));
    let steps = place_stubs(&functions)?;
    // SAFETY: libc's code is readable and is never unloaded. The slice is not used once we write.
    let bytes = unsafe { std::slice::from_raw_parts(code.start as *const u8, code.len()) };
    let calls = arch::direct_calls(bytes, code.start).filter(|(_, to)| functions.contains(to));
    let calls: Vec<_> = calls.map(|(instruction, _)| instruction).collect();
    let executable = MprotectFlags::READ | MprotectFlags::EXEC;
    for instruction in calls {
        let (start, len) = whole_pages(instruction..instruction + arch::CALL_LEN);
        // SAFETY: the pages stay executable throughout, and the new target leads to the old.
        unsafe {
            mm::mprotect(start, len, executable | MprotectFlags::WRITE)?;
            arch::move_call_target(instruction, steps);
            mm::mprotect(start, len, executable)?;
        }
    }
    Ok(())
}

fn find_functions() -> Option<[usize; HOOKS.len()]> {
    // SAFETY: the name is a C string, and nothing is loaded.
    let libc = unsafe { libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    // SAFETY: the handle is not null, and the names are C strings.
    let find = || HOOKS.map(|hook| unsafe { libc::dlsym(libc, hook.name.as_ptr()) }.addr());
    (!libc.is_null()).then(find).filter(|functions| !functions.contains(&0))
}

/// The segment that holds `address`, in a shared library that is never unloaded.
///
/// `dl_iterate_phdr` would be simpler, but its lock stays taken in a child that is forked meanwhile.
fn code_around(address: usize) -> Option<Range<usize>> {
    let mut library = mem::MaybeUninit::uninit();
    // SAFETY: the call only writes its result, which is read only if it has succeeded.
    let base = unsafe {
        let found = libc::dladdr(address as *const c_void, library.as_mut_ptr()) != 0;
        found.then(|| library.assume_init().dli_fbase)?
    };
    // SAFETY: a library's mapping begins with its ELF header and its program headers.
    let headers: &[libc::Elf64_Phdr] = unsafe {
        let elf = &*base.cast::<libc::Elf64_Ehdr>();
        std::slice::from_raw_parts(base.byte_add(elf.e_phoff as usize).cast(), elf.e_phnum.into())
    };
    let mut segments = headers.iter().filter(|it| it.p_type == libc::PT_LOAD).map(|it| {
        let start = base.addr() + it.p_vaddr as usize;
        start..start + it.p_filesz as usize
    });
    segments.find(|segment| segment.contains(&address))
}

/// Maps a stub for each function, and returns how many steps away from the functions they lie.
fn place_stubs(functions: &[usize; HOOKS.len()]) -> io::Result<i8> {
    let (lowest, highest) = (functions.iter().min(), functions.iter().max());
    let (start, len) = whole_pages(*lowest.unwrap_or(&0)..highest.unwrap_or(&0) + arch::JUMP_LEN);
    for steps in (1..=arch::MOST_CALL_STEPS).flat_map(|steps| [steps, -steps]) {
        let distance = isize::from(steps) * arch::CALL_STEP;
        let (wanted, writable) =
            (start.wrapping_byte_offset(distance), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: without MAP_FIXED the address is only a wish, so nothing is replaced.
        let stubs = unsafe { mm::mmap_anonymous(wanted, len, writable, MapFlags::PRIVATE)? };
        if stubs != wanted {
            // SAFETY: nothing else knows of the new mapping.
            unsafe { mm::munmap(stubs, len)? };
            continue;
        }
        for (function, hook) in functions.iter().zip(HOOKS) {
            let stub = stubs.with_addr(function.wrapping_add_signed(distance));
            // SAFETY: the stub is inside the new mapping, and shorter than any of the functions.
            unsafe {
                stub.cast::<[u8; arch::JUMP_LEN]>().write(arch::jump_to(hook.replacement as usize))
            };
        }
        // SAFETY: only the new mapping is affected.
        unsafe { mm::mprotect(stubs, len, MprotectFlags::READ | MprotectFlags::EXEC)? };
        return Ok(steps);
    }
    Err(io::Error::other("no address near libc is free"))
}

fn whole_pages(bytes: Range<usize>) -> (*mut c_void, usize) {
    let start = bytes.start - bytes.start % rustix::param::page_size();
    (ptr::with_exposed_provenance_mut(start), bytes.end - start)
}
